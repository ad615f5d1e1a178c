//! One connection to the agent: requests out, frames in, and the errors that both can end in.

use std::fmt;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::frame::{self, HEADER_LEN, Kind, MAX_PAYLOAD};
use cinderbox_protocol::{Failure, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::transport::blame_guest;
use super::{TimedSocket, Transport, unexpected};
use crate::base::{Error, ErrorKind, Result, one_line};

/// The most that the frames of one list may take together, with [`ITEM_COST`] added for each.
const MAX_LIST: usize = 32 << 20;
const ITEM_COST: usize = 256;
/// The buffer's first size. It doubles as it fills, so a length that the guest merely claims costs nothing.
const SMALL_READ: usize = 4 << 10;
const LARGE_READ: usize = 256 << 10;

/// Each request gives the guest its whole timeout for the answer.
pub struct Connection {
    transport: Arc<dyn Transport>,
    socket: TimedSocket,
    timeout: Duration,
    /// Whether the transport is asked for the cause of a failure.
    diagnoses: bool,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// That of the latest frame.
    payload: Range<usize>,
}

pub enum Frame {
    Reply(Reply),
    /// The bytes are in [`Connection::payload`].
    Bytes(Kind),
}

impl Frame {
    pub(super) fn as_symptom(&self) -> io::Error {
        match self {
            Self::Reply(reply) => unexpected(reply),
            Self::Bytes(kind) => unexpected(kind),
        }
    }
}

impl Connection {
    pub fn open(transport: Arc<dyn Transport>) -> Result<Self> {
        Ok(Self::new(transport.open_socket()?, transport))
    }

    pub fn new(socket: UnixStream, transport: Arc<dyn Transport>) -> Self {
        let (socket, timeout) = (TimedSocket { socket: Arc::new(socket), deadline: None }, transport.timeout());
        Self { transport, socket, timeout, diagnoses: true, buffer: vec![0; SMALL_READ], unread: 0..0, payload: 0..0 }
    }

    /// Opens a connection and sends `request` on it.
    pub fn request(transport: &Arc<dyn Transport>, request: Request) -> Result<Self> {
        let mut connection = Self::open(Arc::clone(transport))?;
        connection.send(&[request])?;
        Ok(connection)
    }

    /// For work that the sandbox can do without: a failure is blamed on the guest at once, and ends nothing.
    pub fn undiagnosed(self) -> Self {
        Self { diagnoses: false, ..self }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long the agent gets to confirm something that takes it no work. It grows with a slow host's timeout.
    pub fn grace(&self) -> Duration {
        (self.transport.timeout() / 6).clamp(Duration::from_secs(5), Duration::from_secs(3600))
    }

    pub fn socket(&self) -> &TimedSocket {
        &self.socket
    }

    pub fn renew_deadline(&mut self) {
        self.socket.deadline = Instant::now().checked_add(self.timeout);
    }

    /// For a stream that may be silent for any time.
    pub fn clear_deadline(&mut self) {
        self.socket.deadline = None;
    }

    /// Sends `requests` in one write.
    pub fn send(&mut self, requests: &[Request]) -> Result<()> {
        let mut bytes = Vec::new();
        requests.iter().for_each(|request| frame::encode(request, &mut bytes));
        self.renew_deadline();
        self.write_in_time(&bytes).map_err(|symptom| self.explain(&symptom))
    }

    /// Whether the agent answers `request` in time, be it with a failure.
    pub fn is_answered(&mut self, request: Request) -> bool {
        let answer = self.send(&[request]).and_then(|()| self.frame());
        matches!(answer, Ok(Frame::Reply(Reply::Done | Reply::Failed { .. })))
    }

    pub fn frame(&mut self) -> Result<Frame> {
        self.read_frame(true).map_err(|symptom| self.explain(&symptom))
    }

    /// The next frame, unless the deadline passes first.
    pub fn frame_in_time(&mut self) -> Result<Option<Frame>> {
        match self.read_frame(true) {
            Err(symptom) if symptom.kind() == io::ErrorKind::TimedOut => Ok(None),
            read => read.map(Some).map_err(|symptom| self.explain(&symptom)),
        }
    }

    /// The next frame, if all of it has arrived. It never blocks, not even to learn the cause of a failure.
    pub fn try_frame(&mut self) -> Result<Option<Frame>> {
        match self.read_frame(false) {
            Err(symptom) if symptom.kind() == io::ErrorKind::WouldBlock => Ok(None),
            read => read.map(Some).map_err(|symptom| blame_guest(&symptom, self.timeout)),
        }
    }

    pub fn payload(&self) -> &[u8] {
        &self.buffer[self.payload.clone()]
    }

    pub fn expect_done(&mut self) -> Result<()> {
        match self.frame()? {
            Frame::Reply(Reply::Done) => Ok(()),
            other => Err(self.error_for(other)),
        }
    }

    pub fn expect_awake(&mut self) -> Result<()> {
        match self.frame()? {
            Frame::Reply(Reply::Awake { .. }) => Ok(()),
            Frame::Reply(Reply::Failed { message, .. }) => {
                Err(self.explain(&io::Error::new(io::ErrorKind::Unsupported, one_line(&message))))
            }
            other => Err(self.out_of_turn(other)),
        }
    }

    /// Reads replies up to `Done`, all within one deadline. `item` gives `None` for one that does not belong there.
    pub fn list<T>(&mut self, item: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        let (mut items, mut size) = (Vec::new(), 0);
        while size <= MAX_LIST {
            match self.frame()? {
                Frame::Reply(Reply::Done) => return Ok(items),
                other @ (Frame::Reply(Reply::Failed { .. }) | Frame::Bytes(_)) => return Err(self.error_for(other)),
                Frame::Reply(reply) => {
                    size += self.payload.len() + ITEM_COST * (1 + metadata_keys(&reply));
                    items.push(item(reply).ok_or_else(|| self.explain(&unexpected(&"a reply")))?);
                }
            }
        }
        Err(Error::invalid(format!("the list is too long: it has over {} entries", items.len() - 1), "ask for less"))
    }

    /// Whether the agent has sent something that is still unread, or has hung up.
    pub fn has_spoken(&self) -> bool {
        let readable = &mut [PollFd::new(self, PollFlags::IN)];
        !self.unread.is_empty() || rustix::event::poll(readable, Some(&Timespec::default())) == Ok(1)
    }

    /// The error for a frame that is not the answer that was hoped for.
    pub fn error_for(&self, frame: Frame) -> Error {
        match frame {
            Frame::Reply(Reply::Failed { kind, message }) => refusal(kind, &message),
            other => self.out_of_turn(other),
        }
    }

    pub fn out_of_turn(&self, frame: Frame) -> Error {
        self.explain(&frame.as_symptom())
    }

    pub fn explain(&self, symptom: &io::Error) -> Error {
        if self.diagnoses { self.transport.explain(symptom) } else { blame_guest(symptom, self.timeout) }
    }

    /// For a caller that has to look for its own cause of a failure first.
    pub(super) fn read_frame(&mut self, wait: bool) -> io::Result<Frame> {
        loop {
            let Some(&header) = self.buffer[self.unread.clone()].first_chunk() else {
                self.fill(SMALL_READ, wait)?;
                continue;
            };
            let (kind, len) = frame::parse_header(header, MAX_PAYLOAD)?;
            if self.unread.len() < HEADER_LEN + len {
                // To read further than the next header would mean moving those bytes later.
                self.fill(SMALL_READ.max(2 * HEADER_LEN + len), wait)?;
                continue;
            }
            let start = self.unread.start + HEADER_LEN;
            self.payload = start..start + len;
            self.unread.start = self.payload.end;
            return match kind {
                Kind::Message => frame::decode(self.payload()).map(Frame::Reply),
                kind => Ok(Frame::Bytes(kind)),
            };
        }
    }

    fn write_in_time(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.socket.write(bytes) {
                Ok(len) => bytes = &bytes[len..],
                Err(symptom) => self.extend_deadline(symptom)?,
            }
        }
        Ok(())
    }

    /// Returns `symptom`, unless it is a timeout for which the guest is not to blame.
    fn extend_deadline(&mut self, symptom: io::Error) -> io::Result<()> {
        let extension = if symptom.kind() == io::ErrorKind::TimedOut { self.transport.extension() } else { None };
        self.socket.deadline = Instant::now().checked_add(extension.ok_or(symptom)?);
        Ok(())
    }

    /// Reads once from the socket, after which at most `limit` bytes are unread.
    fn fill(&mut self, limit: usize, wait: bool) -> io::Result<()> {
        if self.unread.end == self.buffer.len() && self.buffer.len() < limit {
            let len = limit.min(2 * self.buffer.len());
            self.buffer.reserve_exact(len - self.buffer.len());
            self.buffer.resize(len, 0);
        }
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        let end = limit.min(self.buffer.len());
        let len = loop {
            let space = &mut self.buffer[self.unread.end..end];
            match if wait { self.socket.read(space) } else { self.socket.try_read(space) } {
                Ok(len) => break len,
                Err(symptom) => self.extend_deadline(symptom)?,
            }
        };
        self.unread.end += len;
        if len == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

/// For a stream that is parsed elsewhere. A read fills the whole slice within one deadline, so a trickle cannot
/// stretch it.
impl Read for Connection {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.renew_deadline();
        let mut filled = 0;
        while filled < into.len() {
            if self.unread.is_empty() {
                self.fill(LARGE_READ, true)?;
            }
            let len = (&self.buffer[self.unread.clone()]).read(&mut into[filled..])?;
            self.unread.start += len;
            filled += len;
        }
        Ok(filled)
    }
}

/// For a stream that the agent answers only at its end. It speaks early only of a failure, so that stops the writing.
impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.renew_deadline();
        if self.has_spoken() {
            return Err(unexpected(&"an answer"));
        }
        self.write_in_time(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("socket", &self.socket).finish_non_exhaustive()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.socket.as_fd()
    }
}

/// Each takes far more memory than its bytes in a frame.
fn metadata_keys(reply: &Reply) -> usize {
    let metadata = match reply {
        Reply::File(facts) => &facts.metadata,
        Reply::Changed { facts: Some(facts), .. } => &facts.metadata,
        _ => &None,
    };
    metadata.iter().flatten().count()
}

/// What the agent's [`Reply::Failed`] means to a caller.
pub fn refusal(failure: Failure, message: &str) -> Error {
    match failure {
        Failure::NotFound => Error::from_guest(ErrorKind::NotFound, message, ""),
        Failure::Exists => Error::from_guest(ErrorKind::Exists, message, ""),
        Failure::Full => Error::from_guest(ErrorKind::Limit, message, "free some space, or give it a larger disk"),
        Failure::Unsupported => Error::invalid(
            "not supported: the sandbox comes from a snapshot whose agent is too old for this",
            "start from the image, and save the snapshot anew",
        ),
        Failure::Other | Failure::NotExecutable => Error::from_guest(ErrorKind::Invalid, message, ""),
    }
}
