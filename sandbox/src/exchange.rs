//! A request about files or jobs, and the frames that answer it, which can be read without blocking.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::frame::{self, HEADER_LEN, Kind, MAX_PAYLOAD};
use cinderbox_protocol::{Failure, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::agent::{self, Stream, unexpected};
use crate::link::Link;
use crate::{Error, ErrorKind, Result};

/// The most that the frames of one list may take together, with [`ITEM_COST`] added for each.
const MAX_LIST: usize = 32 << 20;
const ITEM_COST: usize = 256;
const MIN_READ: usize = 4 << 10;

pub struct Exchange {
    link: Arc<dyn Link>,
    stream: Stream,
    patience: Duration,
    buffer: Vec<u8>,
    /// How much of `buffer` has been handed out.
    taken: usize,
    /// The length of the last frame's payload.
    last_len: usize,
}

pub enum Frame {
    Reply(Reply),
    Raw(Kind, Vec<u8>),
}

impl Exchange {
    pub fn open(link: Arc<dyn Link>, request: &Request) -> Result<Self> {
        let stream = link.connect().map_err(of_sandbox)?.stream().clone();
        let patience = stream.deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        let mut exchange = Self { link, stream, patience, buffer: Vec::new(), taken: 0, last_len: 0 };
        exchange.ask(request).map(|()| exchange)
    }

    pub fn ask(&mut self, request: &Request) -> Result<()> {
        let mut bytes = Vec::new();
        frame::encode(request, &mut bytes);
        self.send(&bytes)
    }

    /// Also renews the deadline.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.renew();
        self.stream.write_all(bytes).map_err(|symptom| self.explain(&symptom))
    }

    /// Gives the guest its whole patience for what is read from now on.
    pub fn renew(&mut self) {
        self.stream.deadline = Instant::now().checked_add(self.patience);
    }

    /// The next frame, if all of it has arrived. It never blocks, not even to learn the cause of a failure.
    pub fn try_frame(&mut self) -> Result<Option<Frame>> {
        self.receive().map_err(|symptom| self.blame(&symptom))?.map(unless_refusal).transpose()
    }

    /// The next frame, unless the deadline passes first.
    pub fn frame_in_time(&mut self) -> Result<Option<Frame>> {
        loop {
            let left = self.stream.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Ok(None);
            } else if let Some(frame) = self.receive().map_err(|symptom| self.explain(&symptom))? {
                return unless_refusal(frame).map(Some);
            }
            self.wait(left);
        }
    }

    pub fn frame(&mut self) -> Result<Frame> {
        self.frame_in_time()?.ok_or_else(|| self.explain(&io::ErrorKind::TimedOut.into()))
    }

    pub fn confirmation(&mut self) -> Result<()> {
        match self.frame()? {
            Frame::Reply(Reply::Done) => Ok(()),
            other => Err(self.out_of_turn(&other)),
        }
    }

    /// Reads replies up to `Done`, all within one deadline. `item` gives `None` for one that does not belong there.
    pub fn list<T>(&mut self, item: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        let (mut items, mut size) = (Vec::new(), 0);
        while size <= MAX_LIST {
            match self.frame()? {
                Frame::Reply(Reply::Done) => return Ok(items),
                Frame::Reply(reply) => items.push(item(reply).ok_or_else(|| self.blame(&unexpected(&"a reply")))?),
                other => return Err(self.out_of_turn(&other)),
            }
            size += self.last_len + ITEM_COST;
        }
        Err(Error::invalid(format!("the list is too long: it has over {} entries", items.len() - 1), "ask for less"))
    }

    /// Waits until there is something to read.
    pub fn wait(&self, time: Option<Duration>) {
        let time = time.and_then(|time| Timespec::try_from(time).ok());
        let _ = rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], time.as_ref());
    }

    pub fn out_of_turn(&self, frame: &Frame) -> Error {
        self.blame(&match frame {
            Frame::Reply(reply) => unexpected(reply),
            Frame::Raw(kind, _) => unexpected(kind),
        })
    }

    fn receive(&mut self) -> io::Result<Option<Frame>> {
        loop {
            let pending = &self.buffer[self.taken..];
            let header = pending.first_chunk().map(|&header| frame::parse_header(header, MAX_PAYLOAD)).transpose()?;
            let end = HEADER_LEN + header.map_or(0, |(_, len)| len);
            if let (Some((kind, len)), Some(payload)) = (header, pending.get(HEADER_LEN..end)) {
                (self.taken, self.last_len) = (self.taken + end, len);
                return Ok(Some(match kind {
                    Kind::Message => Frame::Reply(frame::decode(payload)?),
                    kind => Frame::Raw(kind, payload.to_vec()),
                }));
            }
            self.buffer.drain(..std::mem::take(&mut self.taken));
            self.buffer.reserve_exact(end + MIN_READ - self.buffer.len());
            let space = rustix::buffer::spare_capacity(&mut self.buffer);
            match rustix::net::recv(&self.stream.socket, space, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn blame(&self, symptom: &io::Error) -> Error {
        Error::from_guest(ErrorKind::GuestCrash, &agent::describe(symptom, self.patience), "")
    }

    fn explain(&self, symptom: &io::Error) -> Error {
        match symptom.kind() {
            io::ErrorKind::InvalidData => self.blame(symptom),
            _ => of_sandbox(self.link.explain(symptom)),
        }
    }
}

impl AsFd for Exchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.socket.as_fd()
    }
}

/// Keeps a sandbox that is gone from passing for a file that is.
pub fn of_sandbox(error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::Limit => error.with_kind(ErrorKind::Host),
        _ => error,
    }
}

fn unless_refusal(frame: Frame) -> Result<Frame> {
    let Frame::Reply(Reply::Failed { kind, message }) = frame else { return Ok(frame) };
    Err(match kind {
        Failure::NotFound => Error::from_guest(ErrorKind::NotFound, &message, ""),
        Failure::Exists => Error::from_guest(ErrorKind::Exists, &message, ""),
        Failure::Full => Error::from_guest(ErrorKind::Limit, &message, "free some space, or give it a larger disk"),
        Failure::Unsupported => Error::invalid(
            "not supported: the sandbox comes from a snapshot whose agent is too old for this",
            "start from the image, and save the snapshot anew",
        ),
        Failure::Other | Failure::NotExecutable => Error::from_guest(ErrorKind::Invalid, &message, ""),
    })
}
