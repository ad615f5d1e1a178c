//! Single operations on a sandbox's files. The agent does them, so they work in any image.

mod contents;
mod watcher;

use std::collections::BTreeMap;
use std::fmt;
use std::io::{Read, Take};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cinderbox_protocol::{Failure, FileAction, FileFacts, Reply, Request};

use super::{Connection, Frame, Transport};
use crate::base::{Error, Result, path_from_bytes, to_bytes};
pub use contents::{FileReader, FileWriter};
pub use watcher::{FileEvent, Watcher};

const MAX_PATH: usize = 4096;

/// The files of a sandbox, from [`Sandbox::files`](crate::Sandbox::files).
///
/// Every call has root's rights. A relative path, or one that begins with `~`, starts at the user's home, and `..`
/// cancels the name before it. Missing parents are created, and what is created or written belongs to the user.
///
/// The error kinds `NotFound` and `Exists` always speak of a file, and `Limit` of a full disk. All results are the
/// guest's word: check a name before you print it or use it on the host.
#[derive(Clone)]
pub struct Files {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) user: Option<String>,
}

/// An entry of a folder. For a symlink, all but `path` and `link_target` describe what it leads to, if that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// The absolute path in the guest.
    pub path: PathBuf,
    /// Its type.
    pub kind: FileKind,
    /// In bytes.
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    /// A name, or else a number.
    pub owner: String,
    /// A name, or else a number.
    pub group: String,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// Present if the entry is a symlink.
    pub link_target: Option<PathBuf>,
    /// The absolute path at which a symlink ends, if that exists. An agent of the first release does not tell.
    #[doc(hidden)]
    pub resolved_target: Option<PathBuf>,
    /// Its extended attributes under `user.e2b.`, without that prefix.
    #[doc(hidden)]
    pub metadata: BTreeMap<String, String>,
}

/// The type of a [`FileInfo`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Folder,
    /// A device, a FIFO, a socket, or a symlink that leads nowhere.
    Other,
}

impl Files {
    /// Describes one entry.
    pub fn info(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        expect_info(&mut self.ask(path, FileAction::Describe)?)
    }

    /// The entries of a folder down to `depth`, where 1 means its own. They are sorted by name, each folder before
    /// its contents. Symlinks in it are not entered. More than about 90,000 entries are an error.
    pub fn list(&self, path: impl AsRef<Path>, depth: u32) -> Result<Vec<FileInfo>> {
        self.ask(path, FileAction::List { depth })?.list(|reply| match reply {
            Reply::File(facts) => Some(FileInfo::new(facts)),
            _ => None,
        })
    }

    /// Opens a regular file for reading.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        self.confirmed(path, FileAction::Read).map(FileReader::new)
    }

    /// Opens at most `len` bytes of a regular file, from `offset` on. There are none past its end.
    pub fn open_range(&self, path: impl AsRef<Path>, offset: u64, len: u64) -> Result<Take<FileReader>> {
        let mut connection = self.ask(&path, FileAction::ReadRange { offset, len })?;
        let reader = match connection.frame()? {
            Frame::Reply(Reply::Done) => FileReader::new(connection),
            // An older agent can only begin at the beginning.
            Frame::Reply(Reply::Failed { kind: Failure::Unsupported, .. }) => self.open(path)?.skipping(offset),
            other => return Err(connection.error_for(other)),
        };
        Ok(reader.take(len))
    }

    /// Begins to write a regular file. One that is there keeps its mode and links, and to overwrite it takes room
    /// for the new contents twice.
    pub fn create(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        self.confirmed(path, FileAction::Write).map(FileWriter)
    }

    /// Like [`create`](Self::create), and `metadata` takes the place of the file's own.
    #[doc(hidden)]
    pub fn create_with_metadata(
        &self,
        path: impl AsRef<Path>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<FileWriter> {
        let mut connection = self.ask(&path, FileAction::WriteWithMetadata(metadata.clone()))?;
        match connection.frame()? {
            Frame::Reply(Reply::Done) => Ok(FileWriter(connection)),
            // An older agent shows no metadata, so there is none to clear.
            Frame::Reply(Reply::Failed { kind: Failure::Unsupported, .. }) if metadata.is_empty() => self.create(path),
            other => Err(connection.error_for(other)),
        }
    }

    /// Creates a folder. One that is there already is an error of the kind `Exists`.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        expect_info(&mut self.ask(path, FileAction::MakeFolder)?)
    }

    /// Moves an entry within its file system, in place of any file at `to`.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<FileInfo> {
        expect_info(&mut self.ask(from, FileAction::Move { to: to_bytes(checked(to.as_ref())?) })?)
    }

    /// Removes a file, a symlink, or a folder with all that it holds.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.confirmed(path, FileAction::Remove).map(drop)
    }

    /// Watches the entries of a folder, and if `recursive` those of all folders below it, new ones too.
    pub fn watch(&self, path: impl AsRef<Path>, recursive: bool) -> Result<Watcher> {
        self.confirmed(path, FileAction::Watch { recursive }).map(Watcher)
    }

    fn confirmed(&self, path: impl AsRef<Path>, action: FileAction) -> Result<Connection> {
        let mut connection = self.ask(path, action)?;
        connection.expect_done().map(|()| connection)
    }

    fn ask(&self, path: impl AsRef<Path>, action: FileAction) -> Result<Connection> {
        let request = Request::Files { user: self.user.clone(), path: to_bytes(checked(path.as_ref())?), action };
        Connection::request(&self.transport, request)
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Files").field("user", &self.user).finish_non_exhaustive()
    }
}

fn checked(path: &Path) -> Result<&Path> {
    match path.as_os_str().len() {
        ..MAX_PATH => Ok(path),
        len => Err(Error::invalid(format!("a path of {len} bytes is too long"), format!("keep it under {MAX_PATH}"))),
    }
}

fn expect_info(connection: &mut Connection) -> Result<FileInfo> {
    match connection.frame()? {
        Frame::Reply(Reply::File(facts)) => Ok(FileInfo::new(facts)),
        other => Err(connection.error_for(other)),
    }
}

impl FileInfo {
    fn new(facts: FileFacts) -> Self {
        let kind = match facts.mode & libc::S_IFMT {
            libc::S_IFREG => FileKind::File,
            libc::S_IFDIR => FileKind::Folder,
            _ => FileKind::Other,
        };
        let (epoch, time) = (SystemTime::UNIX_EPOCH, facts.modified);
        let seconds = Duration::from_secs(time.seconds.unsigned_abs());
        let whole = if time.seconds < 0 { epoch.checked_sub(seconds) } else { epoch.checked_add(seconds) };
        let modified = whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.nanoseconds.into())));
        Self {
            path: path_from_bytes(&facts.path).into(),
            kind,
            size: facts.size,
            mode: facts.mode & 0o7777,
            owner: facts.owner,
            group: facts.group,
            modified: modified.unwrap_or(epoch),
            link_target: facts.link_target.as_ref().map(|target| path_from_bytes(target).into()),
            resolved_target: facts.resolved_target.as_ref().map(|target| path_from_bytes(target).into()),
            metadata: facts.metadata.unwrap_or_default(),
        }
    }
}
