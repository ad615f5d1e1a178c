//! A sandbox's folder. Its supervisor holds the lock in it, so life is never judged by a process id.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{Manifest, STATE_FILE};

use super::wire::{Record, Status, Stopped};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::{Store, entries, ignore_missing, open_lock, scratch, sealed, staging};

const LOCK: &str = "lock";
const RECORD: &str = "record";
const STATUS: &str = "status";
const STOPPED: &str = "stopped";
const SOCKET: &str = "socket";

#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn of(store: &Store, name: &str) -> Self {
        Self(store.root().join("sandboxes").join(name))
    }

    pub fn record(&self) -> io::Result<Record> {
        sealed::decode(&fs::read(self.0.join(RECORD))?)
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        self.write(RECORD, &sealed::encode(record), false).on("write to", &self.0)
    }

    pub fn replace_record(&self, record: &Record) -> Result<()> {
        self.write(RECORD, &sealed::encode(record), true).on("write to", &self.0)
    }

    /// Notes the guest's latest save, whose layers are in the folder. It `is_durable` if the sandbox is to stop.
    pub fn write_state(&self, manifest: &Manifest, is_durable: bool) -> Result<()> {
        let bytes = manifest.to_bytes();
        // The machine's state comes from a monitor, which could make it too long to read back.
        Manifest::from_bytes(&bytes)?;
        self.write(STATE_FILE, &bytes, is_durable).on("write to", &self.0)
    }

    /// After a loss of power the folder has the old state or the new one, with its layers.
    pub fn replace_stopped_state(&self, manifest: &Manifest) -> Result<()> {
        sync_tree(&self.0)?;
        self.write_state(manifest, true)?;
        self.sync()
    }

    pub fn is_stopped(&self) -> bool {
        self.0.join(STOPPED).exists()
    }

    pub fn stopped(&self) -> Result<Option<Stopped>> {
        let path = self.0.join(STOPPED);
        match fs::read(&path).and_then(|bytes| sealed::decode(&bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some).on("read", &path),
        }
    }

    /// Everything else in the folder reaches the disk first, so a sandbox that is stopped is so after a loss of power.
    pub fn mark_stopped(&self, stopped: &Stopped) -> Result<()> {
        sync_tree(&self.0)?;
        // The folder may be the first in the store.
        self.0.ancestors().skip(1).take(2).try_for_each(|folder| staging::sync(folder).on("write to", folder))?;
        self.write(STOPPED, &sealed::encode(stopped), true).on("write to", &self.0)?;
        self.sync()
    }

    /// The error for whatever needs the guest of a stopped sandbox.
    pub fn was_stopped(&self) -> Error {
        let name = self.0.file_name().unwrap_or_default().display();
        Error::new(
            ErrorKind::Stopped,
            format!("the sandbox {name} is stopped"),
            format!("run `cinderbox start {name}`"),
        )
    }

    pub fn unmark_stopped(&self) -> Result<()> {
        fs::remove_file(self.0.join(STOPPED)).on("write to", &self.0)
    }

    pub fn sync(&self) -> Result<()> {
        staging::sync(&self.0).on("write to", &self.0)
    }

    pub fn last_status(&self) -> Status {
        fs::read(self.0.join(STATUS)).ok().and_then(|bytes| minicbor::decode(&bytes).ok()).unwrap_or_default()
    }

    pub fn write_status(&self, status: &Status) -> io::Result<()> {
        self.write(STATUS, &encode(status), false)
    }

    /// On a full disk it keeps only why the sandbox ended, in the room that the earlier status has.
    pub fn write_last_status(&self, status: &Status) -> io::Result<()> {
        self.write_status(status).or_else(|_| {
            let brief = Status { ending: status.ending.as_ref().map(Error::abridged), ..Status::default() };
            File::options().write(true).open(self.0.join(STATUS))?.write_all(&encode(&brief))
        })
    }

    /// Takes the lock and opens the socket, for a supervisor, unless someone has the lock.
    pub fn occupy(&self) -> Result<Option<(File, UnixListener)>> {
        let Some(lock) = self.lock()? else { return Ok(None) };
        let listener =
            ignore_missing(fs::remove_file(self.0.join(SOCKET))).and_then(|()| self.with_socket(UnixListener::bind));
        Ok(Some((lock, listener.on("write to", &self.0)?)))
    }

    /// Keeps a sandbox that has no supervisor from being started, changed or removed by others, if it can.
    pub fn lock(&self) -> Result<Option<File>> {
        let lock = open_lock(&self.0.join(LOCK)).on("write to", &self.0)?;
        Ok(lock.try_lock().is_ok().then_some(lock))
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        self.with_socket(UnixStream::connect)
    }

    pub fn is_occupied(&self) -> bool {
        File::open(self.0.join(LOCK))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
    }

    /// Removes the folder unless its lock is held, and says whether it is gone. With the lock, `may_go` has the last word.
    pub fn remove_if_free(&self, store: &Store, may_go: impl FnOnce() -> bool) -> Result<bool> {
        let path = self.0.join(LOCK);
        let lock = match open_lock(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            other => other.on("open", &path)?,
        };
        if lock.try_lock().is_err() {
            return Ok(false);
        }
        // Someone else may have removed it meanwhile, and the name may be a new sandbox's.
        let locked = lock.metadata().on("inspect", &path)?.ino();
        if fs::metadata(&path).is_ok_and(|named| named.ino() == locked) {
            if !may_go() {
                return Ok(false);
            }
            staging::discard(store, &self.0)?;
        }
        Ok(true)
    }

    /// A socket's path has room for 107 bytes, which a store's may exceed.
    fn with_socket<T>(&self, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.0)?;
        open(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
    }

    /// A file that `is_durable` is whole after a loss of power, be it the old one or the new.
    fn write(&self, name: &str, bytes: &[u8], is_durable: bool) -> io::Result<()> {
        let draft = self.0.join(format!("{name}.draft"));
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        if is_durable {
            file.sync_all()?;
        }
        fs::rename(draft, self.0.join(name))
    }
}

/// All but the scratch files, which are about to go.
fn sync_tree(folder: &Path) -> Result<()> {
    let scratch_files = scratch::list(folder)?;
    for path in entries(folder)?.iter().filter(|path| !scratch_files.contains(path)) {
        if path.is_dir() {
            sync_tree(path)?;
        } else if path.is_file() {
            ignore_missing(staging::sync(path)).on("write", path)?;
        }
    }
    staging::sync(folder).on("write to", folder)
}

fn encode(status: &Status) -> Vec<u8> {
    minicbor::to_vec(status).expect("a Vec accepts every write")
}
