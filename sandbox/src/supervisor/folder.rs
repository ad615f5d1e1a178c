//! A sandbox's folder. Its supervisor holds the lock in it, so life is never judged by a process id.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use super::wire::{Record, Status};
use crate::base::{Context, Error, Result};
use crate::store::{Store, open_lock, sealed, staging};

const LOCK: &str = "lock";
const RECORD: &str = "record";
const STATUS: &str = "status";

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
        self.write(RECORD, &sealed::encode(record)).on("write to", &self.0)
    }

    pub fn last_status(&self) -> Status {
        fs::read(self.0.join(STATUS)).ok().and_then(|bytes| minicbor::decode(&bytes).ok()).unwrap_or_default()
    }

    pub fn write_status(&self, status: &Status) -> io::Result<()> {
        self.write(STATUS, &encode(status))
    }

    /// On a full disk it keeps only why the sandbox ended, in the room that the earlier status has.
    pub fn write_last_status(&self, status: &Status) -> io::Result<()> {
        self.write_status(status).or_else(|_| {
            let brief = Status { ending: status.ending.as_ref().map(Error::abridged), ..Status::default() };
            File::options().write(true).open(self.0.join(STATUS))?.write_all(&encode(&brief))
        })
    }

    /// Takes the lock and opens the socket, for a supervisor.
    pub fn occupy(&self) -> io::Result<(File, UnixListener)> {
        let lock = open_lock(&self.0.join(LOCK))?;
        lock.lock()?;
        Ok((lock, self.with_socket(UnixListener::bind)?))
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        self.with_socket(UnixStream::connect)
    }

    pub fn is_occupied(&self) -> bool {
        File::open(self.0.join(LOCK))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
    }

    /// Removes the folder unless its lock is held, and says whether it is gone.
    pub fn remove_if_free(&self, store: &Store) -> Result<bool> {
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
            staging::discard(store, &self.0)?;
        }
        Ok(true)
    }

    /// A socket's path has room for 107 bytes, which a store's may exceed.
    fn with_socket<T>(&self, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.0)?;
        open(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = self.0.join("draft");
        fs::write(&draft, bytes)?;
        fs::rename(draft, self.0.join(name))
    }
}

fn encode(status: &Status) -> Vec<u8> {
    minicbor::to_vec(status).expect("a Vec accepts every write")
}
