//! Copies files in and out, each copy on a thread of its own, because a file system may block.
//!
//! The threads are no part of the workload, so files can be fetched from a guest that is at its limit of memory or
//! processes. Nor does a freeze stop them: the original of a snapshot finishes its copy. In a restored guest the
//! connection is reset, which ends the copy like any other cut, with whole files only.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};

use cinderbox_protocol::tree::{self, Destination, Source, Trust};
use cinderbox_protocol::{Bytes, Failure, FileAction, Reply, frame};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SendFlags;

use crate::connection::Parts;
use crate::error::{Context, Error, Result};
use crate::files::{self, Host};
use crate::launch::{Account, scheduling};

/// Bounds the agent's memory. Each transfer takes about 200 KiB.
const MAX_TRANSFERS: usize = 32;
/// Single operations are counted apart, since most are brief and the watches among them are idle.
const MAX_OPERATIONS: usize = 128;
const STACK_SIZE: usize = 128 << 10;

static TRANSFERS: AtomicUsize = AtomicUsize::new(0);
static OPERATIONS: AtomicUsize = AtomicUsize::new(0);

pub enum TransferKind {
    Receive { destination: Bytes, name: Option<Bytes>, owner: Option<String> },
    Replace { destination: Bytes, owner: Option<String> },
    Send { source: Bytes },
    Operate { user: Option<String>, path: Bytes, action: FileAction },
}

/// A thread that waits for its connection. Until it has that, the event loop can still report a failure.
pub struct Transfer(SyncSender<Parts>);

impl Transfer {
    #[cold]
    #[inline(never)]
    pub fn prepare(kind: TransferKind) -> Result<Self> {
        let slot = match kind {
            TransferKind::Operate { .. } => Slot::take(&OPERATIONS, MAX_OPERATIONS, "operations on files"),
            _ => Slot::take(&TRANSFERS, MAX_TRANSFERS, "copies"),
        }?;
        let (sender, receiver) = mpsc::sync_channel::<Parts>(1);
        let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
            let _slot = slot;
            let _ = scheduling::become_ordinary();
            if let Ok(connection) = receiver.recv() {
                // If the connection fails, there is nobody to tell.
                let _ = kind.serve(&connection);
            }
        });
        thread.map(|_| Self(sender)).or_cannot("start a thread for the copy")
    }

    pub fn begin(self, connection: Parts) {
        let _ = self.0.send(connection);
    }
}

impl TransferKind {
    fn serve(&self, Parts { socket, unread, unsent }: &Parts) -> io::Result<()> {
        rustix::io::ioctl_fionbio(socket, false)?;
        let (mut input, mut output) = (BufReader::new(unread.as_slice().chain(Socket(socket))), Socket(socket));
        output.write_all(unsent)?;
        if let Err(error) = self.run(socket, &mut input, &mut output) {
            frame::write_message(&mut output, &Reply::from(error))?;
        }
        // To close a socket with unread input may reset it and lose the reply.
        while input.read(&mut [0; 8192])? > 0 {}
        Ok(())
    }

    fn run(&self, socket: &OwnedFd, input: &mut BufReader<impl Read>, mut output: &mut dyn Write) -> Result<()> {
        let mut confirm = || frame::write_message(&mut output, &Reply::Done).or_cannot("answer the host");
        match self {
            Self::Receive { destination, name, owner } => {
                let Account { uid, gid, .. } = Account::look_up(owner.as_deref().unwrap_or_default())?;
                confirm()?;
                let name = name.as_ref().map(|name| name.as_slice());
                let destination = Destination { path: path(destination), name, trust: Trust::Full { uid, gid } };
                tree::receive(input, &destination).map_err(explain)?;
                confirm()
            }
            Self::Replace { destination, owner } => {
                let (Account { uid, gid, .. }, path) =
                    (Account::look_up(owner.as_deref().unwrap_or_default())?, path(destination));
                make_empty_folder(path)
                    .and_then(|()| Ok(rustix::fs::chown(path, Some(uid), Some(gid))?))
                    .or_cannot(format_args!("replace {}", path.display()))?;
                confirm()?;
                tree::receive(input, &Destination { path, name: None, trust: Trust::Full { uid, gid } })
                    .map_err(explain)?;
                confirm()
            }
            Self::Send { source } => {
                let source = Source::open(path(source)).map_err(explain)?;
                confirm()?;
                // The tree itself tells the host of a failure.
                let _ = source.send_heeding(output, &mut || unwanted(socket, input));
                Ok(())
            }
            Self::Operate { user, path, action } => {
                let host = Host { socket: socket.as_fd(), input, output: BufWriter::new(output) };
                files::serve(user.as_deref().unwrap_or_default(), path, action, host)
            }
        }
    }
}

/// What the host has said of the tree that it is being sent, without waiting for it to say anything.
fn unwanted(socket: &OwnedFd, input: &mut BufReader<impl Read>) -> Option<u64> {
    let is_ready =
        || rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    let mut payload = Vec::new();
    (!input.buffer().is_empty() || is_ready()).then(|| frame::read(input, tree::MAX_CHUNK, &mut payload))?.ok()?;
    if let Ok(tree::Item::Unwanted(number)) = frame::decode(&payload) { Some(number) } else { None }
}

/// A folder that is there stays, since a snapshot's processes may work in it.
fn make_empty_folder(path: &Path) -> io::Result<()> {
    if !path.symlink_metadata().is_ok_and(|about| about.is_dir()) {
        let _ = fs::remove_file(path);
        fs::create_dir(path)?;
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }?;
    }
    Ok(rustix::fs::chmod(path, 0o755.into())?)
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn explain(error: tree::Error) -> Error {
    let is_missing = matches!(&error, tree::Error::File { cause, .. } if cause.kind() == io::ErrorKind::NotFound);
    Error::new(if is_missing { Failure::NotFound } else { Failure::Other }, error.to_string())
}

/// One of a limited number of threads.
struct Slot(&'static AtomicUsize);

impl Slot {
    fn take(count: &'static AtomicUsize, limit: usize, what: &str) -> Result<Self> {
        let (running, slot) = (count.fetch_add(1, Ordering::Relaxed), Self(count));
        if running >= limit {
            return Err(Error::other(format!("{limit} {what} are running already")));
        }
        Ok(slot)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

struct Socket<'a>(&'a OwnedFd);

impl Read for Socket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self.0, buffer)?)
    }
}

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
