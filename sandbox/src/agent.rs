//! One connection to the guest's agent, which is as hostile as the rest of the guest.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::frame::{self, HEADER_LEN, Kind, MAX_PAYLOAD};
use cinderbox_protocol::{Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::text::one_line;

const BUFFER_SIZE: usize = 256 << 10;

pub struct Connection {
    stream: Stream,
    /// Not a `BufReader`, which would touch every page of its buffer to read the first byte.
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// How long the agent gets to confirm something that takes it no work. A slow host that was given more patience
    /// gets more of this too.
    pub grace: Duration,
}

/// A socket on which a deadline covers all reads and writes together, so that a trickle cannot stretch it.
#[derive(Clone)]
pub struct Stream {
    pub socket: Arc<UnixStream>,
    pub deadline: Option<Instant>,
}

impl Connection {
    pub fn new(socket: UnixStream, patience: Duration) -> Self {
        let stream = Stream { socket: Arc::new(socket), deadline: Instant::now().checked_add(patience) };
        Self {
            stream,
            buffer: vec![0; BUFFER_SIZE],
            unread: 0..0,
            grace: (patience / 6).clamp(Duration::from_secs(5), Duration::from_secs(3600)),
        }
    }

    pub fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    /// Sends `requests` in one write.
    pub fn send(&mut self, requests: impl IntoIterator<Item = Request>) -> io::Result<()> {
        let mut bytes = Vec::new();
        requests.into_iter().for_each(|request| frame::encode(&request, &mut bytes));
        self.stream.write_all(&bytes)
    }

    pub fn reply(&mut self) -> io::Result<Reply> {
        match self.header()? {
            (Kind::Message, len) => self.message(len),
            (kind, _) => Err(unexpected(&kind)),
        }
    }

    pub fn expect_awake(&mut self) -> io::Result<()> {
        match self.reply()? {
            Reply::Awake { .. } => Ok(()),
            Reply::Failed { message, .. } => Err(io::Error::new(io::ErrorKind::Unsupported, one_line(&message))),
            other => Err(unexpected(&other)),
        }
    }

    /// Sends a request whose only good answer is `Done`. False if the agent answers that it failed.
    pub fn ask(&mut self, request: Request) -> io::Result<bool> {
        self.send([request])?;
        match self.reply()? {
            Reply::Done => Ok(true),
            Reply::Failed { .. } => Ok(false),
            other => Err(unexpected(&other)),
        }
    }

    pub fn header(&mut self) -> io::Result<(Kind, usize)> {
        let mut header = [0; HEADER_LEN];
        self.copy(HEADER_LEN, &mut &mut header[..])??;
        frame::parse_header(header, MAX_PAYLOAD)
    }

    pub fn message(&mut self, len: usize) -> io::Result<Reply> {
        let mut payload = Vec::new();
        self.copy(len, &mut payload)??;
        frame::decode(&payload)
    }

    /// Passes `len` bytes to `sink` as they arrive. The inner error is the sink's.
    pub fn copy(&mut self, mut len: usize, sink: &mut dyn Write) -> io::Result<io::Result<()>> {
        while len > 0 {
            if self.unread.is_empty() {
                self.unread = 0..self.stream.read(&mut self.buffer)?;
            }
            let part = &self.buffer[self.unread.clone()][..self.unread.len().min(len)];
            if part.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if let Err(error) = sink.write_all(part) {
                return Ok(Err(error));
            }
            self.unread.start += part.len();
            len -= part.len();
        }
        Ok(sink.flush())
    }
}

/// What `symptom` on a connection says of a guest that is still there.
pub fn describe(symptom: &io::Error, patience: Duration) -> String {
    match symptom.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => format!("the guest did not answer within {patience:?}"),
        io::ErrorKind::InvalidData => format!("the guest's agent broke the protocol: {symptom}"),
        io::ErrorKind::Unsupported => format!("the guest cannot start: {symptom}"),
        _ => "the guest's agent hung up".into(),
    }
}

pub fn unexpected(what: &impl std::fmt::Debug) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {:.100} out of turn", format!("{what:?}")))
}

impl Stream {
    /// Runs `call`, whose argument says whether it may block.
    fn attempt(&self, ready: PollFlags, mut call: impl FnMut(bool) -> rustix::io::Result<usize>) -> io::Result<usize> {
        loop {
            let left =
                |deadline: Instant| deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut);
            let left = self.deadline.map(left).transpose()?;
            match call(left.is_none()) {
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    let left = left.and_then(|left| Timespec::try_from(left).ok());
                    let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, ready)], left.as_ref());
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.attempt(PollFlags::IN, |block| {
            let flags = if block { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
            rustix::net::recv(&self.socket, &mut *buffer, flags).map(|(len, _)| len)
        })
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(PollFlags::OUT, |block| {
            let flags = if block { SendFlags::NOSIGNAL } else { SendFlags::NOSIGNAL | SendFlags::DONTWAIT };
            rustix::net::send(&self.socket, bytes, flags)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
