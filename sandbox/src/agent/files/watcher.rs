//! The changes in a folder of the guest.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use cinderbox_protocol::{FileEventKind, Reply, Request};

use super::FileInfo;
use crate::agent::{Connection, Frame};
use crate::base::{Result, path_from_bytes};

/// Watches a folder until it is dropped. Forks and snapshots do not inherit it. It fails if some 16,000 events
/// pile up in the guest. An event loop can wait for its descriptor to become readable.
#[derive(Debug)]
pub struct Watcher(pub(super) Connection);

/// One change that a [`Watcher`] has seen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileEvent {
    /// Relative to the watched folder, which is `.` itself.
    pub name: PathBuf,
    /// What happened to the entry.
    pub kind: FileEventKind,
    /// The entry a moment later, if it was still there.
    pub info: Option<FileInfo>,
}

impl Watcher {
    /// All that has happened up to this call, and has not been returned yet.
    pub fn events(&mut self) -> Result<Vec<FileEvent>> {
        self.0.send(&[Request::CatchUp])?;
        self.0.list(event)
    }

    /// The next event, if one has arrived. It never blocks.
    pub fn try_next(&mut self) -> Result<Option<FileEvent>> {
        match self.0.try_frame()? {
            Some(Frame::Reply(reply @ Reply::Changed { .. })) => Ok(event(reply)),
            Some(other) => Err(self.0.error_for(other)),
            None => Ok(None),
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn event(reply: Reply) -> Option<FileEvent> {
    let Reply::Changed { name, kind, facts } = reply else { return None };
    Some(FileEvent { name: path_from_bytes(&name).into(), kind, info: facts.map(|facts| FileInfo::new(*facts)) })
}
