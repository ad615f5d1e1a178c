//! Files that the user names for output, which may be streams that this process has already.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;

use cinderbox_sandbox::{Error, Result};
use rustix::stdio;

use crate::output;

/// A file for JSON about a command. It is created first, so that a bad path is refused before anything has run.
pub struct Record {
    file: File,
    action: String,
}

impl Record {
    pub fn create(kind: &str, path: &Path) -> Result<Self> {
        let action = format!("write the {kind} {}", path.display());
        let file = inherited_stream(path).unwrap_or_else(|| File::create(path));
        Ok(Self { file: file.map_err(|error| Error::io(&action, &error))?, action })
    }

    pub fn write(mut self, value: &impl serde::Serialize) -> Result<()> {
        self.file.write_all((output::json(value) + "\n").as_bytes()).map_err(|error| Error::io(&self.action, &error))
    }
}

/// The stream that `path` stands for: `-`, a name like `/dev/fd/3`, or the very file that standard output or error
/// goes to. To open that anew would empty a log that the caller appends to, and fails for a socket.
pub fn inherited_stream(path: &Path) -> Option<io::Result<File>> {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    let named = rustix::fs::stat(path).map(identity);
    let number = ["/dev/fd", "/proc/self/fd"].iter().find_map(|folder| path.strip_prefix(folder).ok());
    let stream = match number.and_then(|number| number.to_str()?.parse::<RawFd>().ok()) {
        _ if path == Path::new("-") => stdio::stdout(),
        // SAFETY: its name was just found, so it is open, and no other thread closes what this process inherited.
        Some(number) if named.is_ok() => unsafe { BorrowedFd::borrow_raw(number) },
        _ => {
            let is_named = |stream: &BorrowedFd<'_>| named.is_ok() && rustix::fs::fstat(stream).map(identity) == named;
            [stdio::stdout(), stdio::stderr()].into_iter().find(is_named)?
        }
    };
    Some(stream.try_clone_to_owned().map(File::from))
}
