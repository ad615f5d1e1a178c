//! Single files of the guest's copy. All calls together have one deadline.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::stream::in_time;
use super::{GUEST_PATH, TIMEOUTS, as_path};
use crate::agent::{FileInfo, Files, Transport};
use crate::base::{Error, ErrorKind, Result};

pub struct GuestFiles {
    files: Files,
    deadline: Option<Instant>,
}

impl GuestFiles {
    /// What is created belongs to `owner`.
    pub fn new(transport: &Arc<dyn Transport>, owner: Option<&str>) -> Self {
        let deadline = Instant::now().checked_add(transport.timeout().saturating_mul(TIMEOUTS));
        Self { files: Files { transport: Arc::clone(transport), user: owner.map(String::from) }, deadline }
    }

    /// For one more call, with an absolute path.
    pub fn agent(&self) -> Result<&Files> {
        in_time(self.deadline).map(|()| &self.files)
    }

    /// A regular file, or its beginning if it has more than `limit` bytes. That is then longer than `limit` too.
    pub fn read(&self, path: &[u8], limit: usize) -> Result<Option<Vec<u8>>> {
        let Some(mut file) = if_there(self.agent()?.open(in_guest(path)))? else { return Ok(None) };
        let (mut contents, mut buffer) = (Vec::new(), [0; 16 << 10]);
        while contents.len() <= limit {
            in_time(self.deadline)?;
            match file.read(&mut buffer) {
                Ok(0) => break,
                Ok(len) => contents.extend(&buffer[..len]),
                Err(error) => return Err(error.downcast().unwrap_or_else(|error| Error::io("read a file", &error))),
            }
        }
        Ok(Some(contents))
    }

    /// The paths in a folder down to `depth`, unless there is no such folder or they are too many.
    pub fn list(&self, path: &[u8], depth: u32) -> Result<Option<Vec<Vec<u8>>>> {
        let inside = |entry: &FileInfo| Some(entry.path.strip_prefix(GUEST_PATH).ok()?.as_os_str().as_bytes().to_vec());
        let entries = if_there(self.agent()?.list(in_guest(path), depth))?;
        Ok(entries.map(|entries| entries.iter().filter_map(inside).collect()))
    }

    pub fn remove(&self, path: &[u8]) -> Result<()> {
        self.agent()?.remove(in_guest(path))
    }
}

pub fn in_guest(path: &[u8]) -> PathBuf {
    Path::new(GUEST_PATH).join(as_path(path))
}

/// `None` if the agent found nothing, or something of another type.
pub fn if_there<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => Ok(None),
        outcome => outcome.map(Some),
    }
}
