//! One output of a run: its place on the host, and its copy out of a guest that may be hostile.

use std::fs;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::tree::{self, Destination, Draft, Item, MAX_CHUNK, Trust, abridge};
use cinderbox_protocol::{Failure, Reply, Request};
use rustix::fs::{Mode, OFlags};

use super::{MAX_PATH, check_paths, last_name};
use crate::agent::{Connection, Copied, Frame, Transport, copy};
use crate::base::{Error, ErrorKind, Result, path_from_bytes, to_bytes};
use crate::types::Transfer;

/// As in Linux.
const MAX_SYMLINKS: usize = 40;
/// A copy may take so many of the guest's timeouts, and longer by its size, at 10 MB a second.
const TIMEOUTS: u32 = 20;
const TIME_PER_BYTE: Duration = Duration::from_nanos(100);

pub struct Output {
    pub transfer: Transfer,
    /// The destination. Its parents exist and are no symlinks, so no other output can put one in their place.
    path: PathBuf,
    /// The destination is written as a folder.
    goes_inside: bool,
    /// When the run began, by the clock of the destination's file system.
    began: (i64, i64),
}

impl Output {
    /// Creates the destination's parents, and refuses one that cannot be written to.
    pub fn prepare(transfer: &Transfer) -> Result<Self> {
        check_paths(transfer)?;
        let destination = &transfer.destination;
        let action = format!("write the output {}", abridge(destination));
        let cannot = |error: io::Error| Error::io(&action, &error);
        let name = last_name(destination);
        let folder = destination.parent().filter(|_| name.is_some()).unwrap_or(destination);
        let folder = real_folder(folder).map_err(cannot)?;
        let path = name.map_or_else(|| folder.clone(), |name| folder.join(path_from_bytes(name)));
        let mut output = Self { transfer: transfer.clone(), path, goes_inside: name.is_none(), began: (0, 0) };

        let place = &output.place();
        let refuse = |what, remedy| Err(Error::invalid(format!("cannot {action}: {} {what}", abridge(place)), remedy));
        let mut written_to = &folder;
        match place.symlink_metadata() {
            Ok(about) if about.is_symlink() => {
                return refuse("is a symlink", "name its target, or add a slash if that is a folder");
            }
            Ok(about) if about.is_dir() => written_to = &output.path,
            Ok(about) if about.is_file() && last_name(&transfer.source).is_some() => {}
            Ok(about) if about.is_file() => return refuse("is not a folder", "remove it, or choose another path"),
            Ok(_) => return refuse("is a device, a pipe or a socket", "name a file or a folder"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(cannot(error)),
        }
        output.began = try_to_write(written_to).map_err(cannot)?;
        Ok(output)
    }

    /// Where the copy goes, unless it is a file and a folder is there.
    pub fn place(&self) -> PathBuf {
        if self.goes_inside { self.inside() } else { self.path.clone() }
    }

    /// Where the copy goes if it is a file.
    pub fn place_of_file(&self) -> PathBuf {
        if self.path.is_dir() { self.inside() } else { self.path.clone() }
    }

    fn inside(&self) -> PathBuf {
        last_name(&self.transfer.source).map_or_else(|| self.path.clone(), |name| self.path.join(path_from_bytes(name)))
    }

    /// Copies the guest's `source`, or what that leads to: on the host, a symlink would lead to a file of the guest's
    /// choosing. There is nothing if it is missing. The copy may take `limit` bytes of the host's disk.
    pub fn fetch(&self, transport: &Arc<dyn Transport>, source: &Path, limit: u64) -> Result<Option<Fetched>> {
        let deadline = Instant::now().checked_add(transport.timeout().saturating_mul(TIMEOUTS));
        let mut source = source.to_owned();
        for _ in 0..=MAX_SYMLINKS {
            let Some(connection) = ask_for(transport, &source)? else { return Ok(None) };
            let mut stream = Paced { connection, deadline, paid_bytes_left: limit, is_late: false };
            let explain = |stream: &Paced, error| match stream.is_late {
                true => Error::new(ErrorKind::Limit, "the guest sends it too slowly", "pack many files with tar first"),
                false => copy::explain(&**transport, error),
            };
            let (item, first_frame) =
                first_item(&mut stream).map_err(|it| explain(&stream, tree::Error::Stream(it)))?;
            if let Some(Item::Symlink(_, target)) = &item {
                source.pop();
                source.push(path_from_bytes(target));
                if source.as_os_str().len() >= MAX_PATH {
                    break;
                }
                continue;
            }
            let is_folder = matches!(item, Some(Item::Folder(_)));
            let name = last_name(&self.transfer.source).filter(|_| self.goes_inside || !is_folder);
            let destination = Destination { path: &self.path, name, trust: Trust::None { limit } };
            let received = tree::receive(&mut first_frame.as_slice().chain(&mut stream), &destination);
            let copied = Copied::new(received.map_err(|error| explain(&stream, error))?);
            return Ok(Some(Fetched { copied, is_folder }));
        }
        Err(Error::invalid("in the sandbox: it leads through too many symlinks", "name the file itself"))
    }

    /// A file in the copy's place that has not changed since the run began.
    pub fn older_file(&self) -> Option<PathBuf> {
        let mut pending = vec![self.place()];
        while let Some(path) = pending.pop() {
            let Ok(about) = path.symlink_metadata() else { continue };
            if about.is_dir() {
                pending.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
            } else if (about.ctime(), about.ctime_nsec()) < self.began {
                return Some(path);
            }
        }
        None
    }
}

pub struct Fetched {
    pub copied: Copied,
    pub is_folder: bool,
}

/// Creates `folder` if need be, and returns its path without symlinks.
fn real_folder(folder: &Path) -> io::Result<PathBuf> {
    // This drops a final `.`, which cannot be created.
    let folder: PathBuf = Path::new(".").join(folder).components().collect();
    match fs::create_dir_all(&folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(rustix::io::Errno::NOTDIR.into()),
        created => created.and_then(|()| folder.canonicalize()),
    }
}

/// Creates a file in `folder` as a copy would, and returns its time. Nothing is left of it.
fn try_to_write(folder: &Path) -> io::Result<(i64, i64)> {
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let about = Draft::create(folder.as_fd())?.file.metadata()?;
    Ok((about.ctime(), about.ctime_nsec()))
}

/// A connection on which `source` follows, unless it is missing.
fn ask_for(transport: &Arc<dyn Transport>, source: &Path) -> Result<Option<Connection>> {
    let mut connection = Connection::request(transport, Request::CopyOut { source: to_bytes(source) })?;
    match connection.frame()? {
        Frame::Reply(Reply::Done) => Ok(Some(connection)),
        Frame::Reply(Reply::Failed { kind: Failure::NotFound, .. }) => Ok(None),
        // Agents have no kind for a file in place of a parent.
        Frame::Reply(Reply::Failed { message, .. }) if message.ends_with(": not a directory") => Ok(None),
        Frame::Reply(Reply::Failed { kind, message }) => Err(copy::in_the_sandbox(kind, &message)),
        other => Err(connection.out_of_turn(other)),
    }
}

/// Reads a tree's first frame, and returns its item and its bytes. The receiver refuses one that has no item.
fn first_item(stream: &mut impl Read) -> io::Result<(Option<Item>, Vec<u8>)> {
    let mut payload = Vec::new();
    let kind = frame::read(stream, MAX_CHUNK, &mut payload)?;
    let item = frame::decode(&payload).ok().filter(|_| kind == Kind::Message);
    Ok((item, [&frame::header(kind, payload.len())[..], &payload].concat()))
}

/// Gives a whole stream a deadline. The connection's own is for one frame, so a trickle could hold a run up for days.
struct Paced {
    connection: Connection,
    deadline: Option<Instant>,
    /// How many more bytes move the deadline.
    paid_bytes_left: u64,
    is_late: bool,
}

impl Read for Paced {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        if self.is_late {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let len = self.connection.read(into)?;
        let paid = self.paid_bytes_left.min(len as u64);
        self.paid_bytes_left -= paid;
        let earned = TIME_PER_BYTE * u32::try_from(paid).unwrap_or(0);
        self.deadline = self.deadline.and_then(|deadline| deadline.checked_add(earned));
        Ok(len)
    }
}
