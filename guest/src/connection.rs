//! Frames over one non-blocking socket, with bounded buffers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cinderbox_protocol::frame::{self, HEADER_LEN, Kind, MAX_REQUEST};
use cinderbox_protocol::{Failure, Reply, Request};
use rustix::event::epoll::EventFlags;
use rustix::io::{self, Errno};
use rustix::net::SendFlags;
use rustix::pipe::SpliceFlags;

use crate::error::{Error, Result};
use crate::streams::{COPY_LIMIT, read_onto};

/// The kernel allocates pages for a whole splice before it knows how much has arrived.
const SPLICE_IN_LIMIT: usize = 256 << 10;

pub struct Connection {
    socket: OwnedFd,
    inbox: Buffer,
    /// The frame that is being received, and how much of its payload is yet to be consumed.
    frame: Option<(Kind, usize)>,
    /// Whether the last payload was spliced. The next probably can be too, if only its header is read.
    is_bulk: bool,
    outbox: Buffer,
    readable: bool,
    /// The host has closed its direction, though not all that it sent may have been read.
    hung_up: bool,
    /// There is nothing more to read.
    ended: bool,
    /// A header made no sense, so the rest of the input cannot be divided into frames.
    garbled: bool,
    /// The host receives no more.
    broken: bool,
}

/// What it takes to carry on a connection elsewhere.
pub struct Parts {
    pub socket: OwnedFd,
    pub unread: Vec<u8>,
    pub unsent: Vec<u8>,
}

pub enum Incoming<'a> {
    /// Some of a frame's payload, to be [consumed](Connection::consume). Empty only for an empty frame.
    Payload(Kind, &'a [u8]),
    Nothing,
    Ended,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            inbox: Buffer::default(),
            frame: None,
            is_bulk: false,
            outbox: Buffer::default(),
            readable: false,
            hung_up: false,
            ended: false,
            garbled: false,
            broken: false,
        }
    }

    pub fn notice(&mut self, events: EventFlags) {
        self.readable |= events.contains(EventFlags::IN);
        if events.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR) {
            (self.readable, self.hung_up) = (true, true);
            self.probe();
        }
    }

    /// Finds out whether the host still receives: vsock's events are the same for a half and a full close.
    pub fn probe(&mut self) {
        self.broken |= rustix::net::send(&self.socket, &[], SendFlags::NOSIGNAL).is_err_and(|e| e != Errno::AGAIN);
    }

    pub fn is_broken(&self) -> bool {
        self.broken
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Whether there may be input for which no further event will come.
    pub fn is_readable(&self) -> bool {
        self.readable
    }

    /// The next request, if all of it has arrived. Other frames, such as input for a failed start, are skipped.
    pub fn next_request(&mut self) -> Option<Result<Request>> {
        let unsupported = |error: std::io::Error| Error::new(Failure::Unsupported, error.to_string());
        let mut may_skip = true;
        loop {
            let (kind, len) = match self.current_frame() {
                Ok(frame) => frame?,
                Err(error) => return Some(Err(unsupported(error))),
            };
            let buffered = self.inbox.pending().len();
            if kind == Kind::Message && buffered >= len {
                let request = frame::decode(&self.inbox.pending()[..len]).map_err(unsupported);
                self.consume(len);
                return Some(request);
            } else if kind == Kind::Message {
                self.fill((len - buffered).max(COPY_LIMIT)).then_some(())?;
            } else if buffered > 0 || len == 0 {
                self.consume(len.min(buffered));
            } else {
                (std::mem::take(&mut may_skip) && self.fill(COPY_LIMIT)).then_some(())?;
            }
        }
    }

    /// The next piece of whatever frame comes next.
    pub fn next_in_stream(&mut self) -> Incoming<'_> {
        match self.current_frame() {
            Ok(Some((kind, 0))) => {
                self.frame = None;
                Incoming::Payload(kind, &[])
            }
            Ok(Some((kind, len))) if !self.inbox.pending().is_empty() || self.fill(len.min(COPY_LIMIT)) => {
                let pending = self.inbox.pending();
                Incoming::Payload(kind, &pending[..len.min(pending.len())])
            }
            _ if self.ended || self.garbled => Incoming::Ended,
            _ => Incoming::Nothing,
        }
    }

    /// Marks `len` buffered bytes of the current payload as dealt with.
    pub fn consume(&mut self, len: usize) {
        self.inbox.advance(len);
        self.shorten_frame(len);
    }

    /// How much of the next payload is still in the socket, if it is of this `kind` and none of it is buffered.
    pub fn unread_payload(&mut self, kind: Kind) -> usize {
        match self.current_frame() {
            Ok(Some((current, len))) if current == kind && self.inbox.pending().is_empty() => len,
            _ => 0,
        }
    }

    /// Moves some of the [unread payload](Self::unread_payload) into `pipe`.
    pub fn splice_to(&mut self, pipe: BorrowedFd) -> io::Result<usize> {
        let limit = self.frame.map_or(0, |(_, len)| len.min(SPLICE_IN_LIMIT));
        let len = rustix::pipe::splice(&self.socket, None, pipe, None, limit, SpliceFlags::NONBLOCK)?;
        self.shorten_frame(len);
        self.is_bulk = true;
        Ok(len)
    }

    /// Reads some input and throws it away.
    pub fn discard_input(&mut self) {
        self.fill(4 * COPY_LIMIT);
        self.inbox.advance(self.inbox.pending().len());
    }

    fn shorten_frame(&mut self, len: usize) {
        self.frame = self.frame.map(|(kind, left)| (kind, left - len)).filter(|&(_, left)| left > 0);
    }

    /// Reports a bad header once. After that there are no more frames.
    fn current_frame(&mut self) -> std::io::Result<Option<(Kind, usize)>> {
        while self.frame.is_none() && !self.garbled {
            if let Some(&header) = self.inbox.pending().first_chunk() {
                self.frame = Some(frame::parse_header(header, MAX_REQUEST).inspect_err(|_| self.garbled = true)?);
                self.inbox.advance(HEADER_LEN);
            } else if self.fill(if self.is_bulk { HEADER_LEN } else { COPY_LIMIT }) {
                self.is_bulk = false;
            } else {
                break;
            }
        }
        if self.garbled {
            self.discard_input();
        }
        Ok(self.frame)
    }

    /// Returns whether anything was read.
    fn fill(&mut self, limit: usize) -> bool {
        if !self.readable || self.ended {
            self.readable = false;
            return false;
        }
        match read_onto(&self.socket, self.inbox.tail(), limit) {
            Ok(len @ 1..) => {
                // A short read has emptied the socket, which saves asking again.
                self.readable = len == limit || self.hung_up;
                true
            }
            outcome => {
                self.readable = false;
                self.ended = outcome != Err(Errno::AGAIN);
                false
            }
        }
    }

    pub fn queue_reply(&mut self, reply: &Reply) {
        frame::encode(reply, self.outbox.tail());
    }

    /// Queues a frame with the payload that `append` adds, unless that is empty.
    pub fn queue_frame(&mut self, kind: Kind, append: impl FnOnce(&mut Vec<u8>)) {
        let bytes = self.outbox.tail();
        let start = bytes.len();
        bytes.extend_from_slice(&[0; HEADER_LEN]);
        append(bytes);
        match bytes.len() - start - HEADER_LEN {
            0 => bytes.truncate(start),
            len => bytes[start..][..HEADER_LEN].copy_from_slice(&frame::header(kind, len)),
        }
    }

    /// Begins a frame whose payload follows through [`splice_from`](Self::splice_from).
    pub fn queue_header(&mut self, kind: Kind, len: usize) {
        self.outbox.tail().extend_from_slice(&frame::header(kind, len));
    }

    /// Sends what is queued and then at most `limit` bytes from `pipe`. `None` means that none can be sent now.
    pub fn splice_from(&mut self, pipe: BorrowedFd, limit: usize) -> Option<usize> {
        if !self.flush() {
            return None;
        }
        match rustix::pipe::splice(pipe, None, &self.socket, None, limit, SpliceFlags::NONBLOCK) {
            Ok(len @ 1..) => Some(len),
            outcome => {
                self.broken = outcome != Err(Errno::AGAIN);
                None
            }
        }
    }

    /// Whether more may be queued. If not, an event will come when that changes.
    pub fn make_room(&mut self) -> bool {
        !self.broken && (self.outbox.pending().len() < COPY_LIMIT || self.flush())
    }

    /// Sends as much as the host will take, and returns whether that was all.
    pub fn flush(&mut self) -> bool {
        while !self.broken && !self.is_flushed() {
            match rustix::net::send(&self.socket, self.outbox.pending(), SendFlags::NOSIGNAL) {
                Ok(len) => self.outbox.advance(len),
                Err(Errno::AGAIN) => return false,
                Err(_) => self.broken = true,
            }
        }
        !self.broken
    }

    pub fn into_parts(self) -> Parts {
        Parts { unread: self.inbox.pending().to_vec(), unsent: self.outbox.pending().to_vec(), socket: self.socket }
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.pending().is_empty()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Bytes that are added at the end and consumed from the start.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Buffer {
    fn pending(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    fn advance(&mut self, len: usize) {
        self.consumed += len;
        // One large request or backlog must not pin its memory for the life of the connection.
        if self.pending().is_empty() && self.bytes.capacity() > 8 * COPY_LIMIT {
            *self = Self::default();
        }
    }

    /// The pending bytes, to be appended to.
    fn tail(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.consumed));
        &mut self.bytes
    }
}

#[cfg(test)]
pub mod tests {
    use std::io::Write;
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// A connection and the host's end of it.
    pub fn pair() -> (Connection, UnixStream) {
        let (ours, host) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        (Connection::new(ours.into()), host)
    }

    pub fn raw_frame(kind: Kind, payload: &[u8]) -> Vec<u8> {
        [&frame::header(kind, payload.len()), payload].concat()
    }

    fn request_frame(request: &Request) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame::encode(request, &mut bytes);
        bytes
    }

    fn deliver(connection: &mut Connection, host: &mut UnixStream, bytes: &[u8]) {
        host.write_all(bytes).unwrap();
        connection.notice(EventFlags::IN);
    }

    #[test]
    fn a_request_may_arrive_byte_by_byte() {
        let (mut connection, mut host) = pair();
        for byte in request_frame(&Request::Kill { id: 70_000 }) {
            assert_eq!(connection.next_request(), None);
            deliver(&mut connection, &mut host, &[byte]);
        }
        assert_eq!(connection.next_request(), Some(Ok(Request::Kill { id: 70_000 })));
    }

    #[test]
    fn requests_go_on_after_an_unknown_one_and_stray_input() {
        let (mut connection, mut host) = pair();
        let unknown = raw_frame(Kind::Message, &[0x82, 0x18, 0x63, 0x80]);
        let frames =
            [unknown, raw_frame(Kind::Stdin, b"x"), raw_frame(Kind::Stdin, b""), request_frame(&Request::Thaw)];
        deliver(&mut connection, &mut host, &frames.concat());
        assert_eq!(connection.next_request().unwrap().unwrap_err().kind, Failure::Unsupported);
        assert_eq!(connection.next_request(), Some(Ok(Request::Thaw)));
        assert_eq!(connection.next_request(), None);
    }

    #[test]
    fn nothing_after_a_bad_header_is_taken_for_a_request() {
        let (mut connection, mut host) = pair();
        let oversized = frame::header(Kind::Message, MAX_REQUEST + 1).to_vec();
        deliver(&mut connection, &mut host, &[oversized, request_frame(&Request::Thaw)].concat());
        assert!(connection.next_request().unwrap().unwrap_err().message.contains("over the limit"));
        assert_eq!(connection.next_request(), None);
    }

    #[test]
    fn only_a_full_close_breaks_the_connection() {
        let (mut connection, host) = pair();
        host.shutdown(Shutdown::Write).unwrap();
        connection.notice(EventFlags::RDHUP);
        assert!(!connection.is_broken());
        host.shutdown(Shutdown::Both).unwrap();
        connection.notice(EventFlags::RDHUP);
        assert!(connection.is_broken());
    }
}
