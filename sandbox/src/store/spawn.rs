//! Starts the monitor, the relay and other processes of our own.
//!
//! None is a fork, which would leave the caller's memory, secrets included, within reach of a guest that breaks out.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::Store;
use super::embedded::Embedded;

impl Embedded {
    /// Starts the store's copy, or one in memory where the store is full or forbids programs.
    pub fn start(&self, store: Option<&Store>) -> io::Result<(Child, UnixStream)> {
        if let Some(store) = store
            && let Ok(path) = self.stored(store)
            && let Ok(started) = detached(&path, self.name)
        {
            return Ok(started);
        }
        let copy = self.in_memory()?;
        detached(format!("/proc/self/fd/{}", copy.as_raw_fd()).as_ref(), self.name)
    }
}

/// Starts `program` with a socket as its standard input, no other stream and no environment. It has a process group
/// of its own, so that a terminal's signals do not reach it.
pub fn detached(program: &Path, name: &str) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(program);
    command.arg0(name).env_clear().process_group(0);
    command.stdin(OwnedFd::from(theirs)).stdout(nowhere()?).stderr(nowhere()?);
    Ok((command.spawn()?, ours))
}

/// A bare container may have no `/dev/null`. A pipe that nobody reads does as well.
fn nowhere() -> io::Result<Stdio> {
    File::options().write(true).open("/dev/null").map(Stdio::from).or_else(|_| Ok(io::pipe()?.1.into()))
}
