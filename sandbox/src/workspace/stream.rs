//! The guest's copy as a stream of entries, which may be hostile. Its length and its time are bounded.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::tree::{self, Entry, Item, MAX_CHUNK, MAX_DEPTH};
use cinderbox_protocol::{Bytes, Failure, Request, frame};
use rustix::net::SendFlags;

use super::baseline::{Hasher, Kind, Version};
use super::{Allowance, GUEST_PATH, TIMEOUTS, Workspace, join};
use crate::agent::{Transport, copy};
use crate::base::{Error, ErrorKind, Result, to_bytes};

/// The whole tree, with its ignored files and each of its hard links, may be this many times the size of the disk.
const DISKS: u64 = 4;
/// No frame is free, so the limit also ends an endless stream.
const FRAME_COST: u64 = 128;
/// After this much of an ignored file or folder, the agent is asked to leave out the rest.
const WORTH_DECLINING: u64 = 64 << 10;
const MAX_NAME: usize = 255;
const MAX_TARGET: usize = 4095;

pub struct Stream<'a> {
    input: &'a mut dyn Read,
    decline: &'a dyn Fn(u64),
    explain: &'a dyn Fn(io::Error) -> Error,
    /// How many files, folders and symlinks have begun.
    begun: u64,
    payload: Vec<u8>,
    deadline: Option<Instant>,
    left: u64,
    pub allowance: Allowance,
}

/// An entry that has begun. Read its contents or its entries, or discard it, before asking for the next.
pub struct Begun {
    pub path: Vec<u8>,
    pub form: Form,
}

pub enum Form {
    Folder,
    /// With its target, if it is a symlink.
    File(Entry, Option<Bytes>),
    /// A device, a FIFO or a socket.
    Special,
}

impl Workspace {
    /// Gives `read` the copy of the guest behind `transport`.
    pub(super) fn read_copy<T>(
        &self,
        transport: &Arc<dyn Transport>,
        read: impl FnOnce(Stream<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut connection = copy::begin(transport, Request::CopyOut { source: to_bytes(GUEST_PATH) })?;
        let socket = Arc::clone(&connection.socket().socket);
        // The agent may cut the entry with this number short. It is told only if that takes no waiting.
        let decline = |number| {
            let mut message = Vec::new();
            frame::encode(&Item::Unwanted(number), &mut message);
            let _ = rustix::net::send(&socket, &message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        };
        let time = transport.timeout().saturating_mul(TIMEOUTS);
        read(Stream::new(&mut connection, &decline, &|symptom| transport.explain(&symptom), self.room, time))
    }
}

impl<'a> Stream<'a> {
    pub fn new(
        input: &'a mut dyn Read,
        decline: &'a dyn Fn(u64),
        explain: &'a dyn Fn(io::Error) -> Error,
        room: u64,
        time: Duration,
    ) -> Self {
        let (deadline, left) = (Instant::now().checked_add(time), room.saturating_mul(DISKS));
        Self { input, decline, explain, begun: 0, payload: Vec::new(), deadline, left, allowance: Allowance::new(room) }
    }

    /// Call it first.
    pub fn enter_top(&mut self) -> Result<()> {
        match self.frame()? {
            Some(Item::Folder(_)) => Ok(()),
            _ => Err(Error::invalid(format!("in the sandbox, {GUEST_PATH} is no longer a folder"), "put it back")),
        }
    }

    /// The next entry of the current folder, which is `at`.
    pub fn next_in(&mut self, at: &[u8]) -> Result<Option<Begun>> {
        let (name, form) = match self.frame()? {
            Some(Item::End) => return Ok(None),
            Some(Item::Skipped(name)) => (name, Form::Special),
            Some(Item::File(entry)) => (entry.name.clone(), Form::File(entry, None)),
            Some(Item::Symlink(entry, target)) => (entry.name.clone(), Form::File(entry, Some(target))),
            Some(Item::Folder(entry)) => (entry.name, Form::Folder),
            _ => return Err(self.malformed("contents outside a file")),
        };
        if !tree::is_name(&name) || name.len() > MAX_NAME {
            return Err(self.malformed("a name that no file can have"));
        }
        Ok(Some(Begun { path: join(at, &name), form }))
    }

    /// Passes a file's contents or a symlink's `target` to `keep`, piece by piece.
    pub fn contents(
        &mut self,
        path: &[u8],
        entry: &Entry,
        target: Option<&Bytes>,
        keep: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Version> {
        if let Some(target) = target {
            if !(1..=MAX_TARGET).contains(&target.len()) || target.contains(&0) {
                return Err(self.malformed("a target that no symlink can have"));
            }
            self.allowance.contents(path, target.len() as u64)?;
            return keep(target).map(|()| Version::of_symlink(target));
        }
        let mut hasher = Hasher::new();
        loop {
            match self.frame()? {
                None => {
                    self.allowance.contents(path, self.payload.len() as u64)?;
                    hasher.update(&self.payload);
                    keep(&self.payload)?;
                }
                Some(Item::Hole(mut left)) => {
                    self.allowance.contents(path, left)?;
                    while left > 0 {
                        self.payload.clear();
                        self.payload.resize(usize::try_from(left).unwrap_or(MAX_CHUNK).min(MAX_CHUNK), 0);
                        left -= self.payload.len() as u64;
                        hasher.update(&self.payload);
                        keep(&self.payload)?;
                    }
                }
                Some(Item::End) => return Ok(hasher.finish(Kind::of_file(entry.mode))),
                Some(_) => return Err(self.malformed("an entry inside a file")),
            }
        }
    }

    /// Reads past the entry that has just begun.
    pub fn discard(&mut self, form: &Form) -> Result<()> {
        let mut depth = usize::from(matches!(form, Form::Folder | Form::File(_, None)));
        let (mut number, far) = (Some(self.begun), self.left.saturating_sub(WORTH_DECLINING));
        while depth > 0 {
            if let Some(number) = number.take_if(|_| self.left < far) {
                (self.decline)(number);
            }
            match self.frame()? {
                Some(Item::File(_) | Item::Folder(_)) if depth > MAX_DEPTH => {
                    return Err(self.malformed("too deep a tree"));
                }
                Some(Item::File(_) | Item::Folder(_)) => depth += 1,
                Some(Item::End) => depth -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    pub fn malformed(&self, what: &str) -> Error {
        (self.explain)(io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}")))
    }

    /// `None` stands for contents, which are in `payload`.
    fn frame(&mut self) -> Result<Option<Item>> {
        let kind = frame::read(&mut self.input, MAX_CHUNK, &mut self.payload).map_err(self.explain)?;
        let cost = FRAME_COST + self.payload.len() as u64;
        self.left = self.left.checked_sub(cost).ok_or_else(|| excess("large"))?;
        in_time(self.deadline)?;
        match kind {
            frame::Kind::Contents => Ok(None),
            frame::Kind::Message => match frame::decode(&self.payload).map_err(self.explain)? {
                Item::Failed(message) => Err(copy::in_the_sandbox(Failure::Other, &message)),
                item => {
                    self.begun += u64::from(matches!(item, Item::File(_) | Item::Folder(_) | Item::Symlink(..)));
                    Ok(Some(item))
                }
            },
            _ => Err(self.malformed("a process's stream")),
        }
    }
}

pub fn in_time(deadline: Option<Instant>) -> Result<()> {
    if deadline.is_some_and(|deadline| Instant::now() >= deadline) { Err(excess("slow")) } else { Ok(()) }
}

fn excess(what: &str) -> Error {
    let message = format!("the sandbox's {GUEST_PATH} is too {what} to read");
    Error::new(ErrorKind::Limit, message, "remove build output and other large folders from it first")
}
