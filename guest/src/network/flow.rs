//! One TCP connection in the guest, joined to one vsock connection. Each direction ends on its own, after its data.
//!
//! Bytes are spliced through a pipe that all flows share, so a flow holds some only while its receiver is full.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use cinderbox_protocol::{Reply, frame};
use rustix::io::{self, Errno};
use rustix::net::{SendFlags, Shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags};

use super::packets::SynId;
use crate::error::{Context, Error, Result};
use crate::events::{Poller, Source};
use crate::streams::{COPY_LIMIT, read_onto};

const PIPE_SIZE: usize = 256 << 10;
const SPLICES_PER_TURN: usize = 8;

/// Empty between turns.
pub struct Pipe(OwnedFd, OwnedFd);

impl Pipe {
    pub fn new() -> Result<Self> {
        let (out, into) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).or_cannot("open a pipe")?;
        let _ = rustix::pipe::fcntl_setpipe_size(&into, PIPE_SIZE);
        Ok(Self(out, into))
    }
}

pub struct Flow {
    tcp: OwnedFd,
    pub began_with: Option<SynId>,
    /// Absent until it is joined.
    host: Option<OwnedFd>,
    /// The guest's server to which `tcp` is still connecting, and those to try next.
    server: Option<(SocketAddr, Servers)>,
    to_host: Direction,
    to_guest: Direction,
    max_splice: usize,
}

type Servers = Box<dyn Iterator<Item = SocketAddr>>;

#[derive(Default)]
struct Direction {
    unsent: Vec<u8>,
    /// The length of the last splice. The kernel allocates pages for all that the next one asks for.
    last_len: usize,
    has_ended: bool,
}

#[derive(PartialEq, Eq)]
pub enum Progress {
    Waiting,
    /// There may be more to do without a further event.
    More,
    Finished,
}

impl Flow {
    pub fn from_client(tcp: OwnedFd, syn: SynId) -> Self {
        Self { began_with: Some(syn), ..Self::new(tcp) }
    }

    /// Connects to the first of the guest's `servers` that answers.
    pub fn to_server(mut servers: Servers, source: Source, poller: &Poller) -> Result<Self> {
        let (server, tcp) = next_server(&mut servers, source, poller)?;
        Ok(Self { server: Some((server, servers)), ..Self::new(tcp) })
    }

    fn new(tcp: OwnedFd) -> Self {
        let (to_host, to_guest) = (Direction::default(), Direction::default());
        Self { tcp, began_with: None, host: None, server: None, to_host, to_guest, max_splice: PIPE_SIZE }
    }

    /// The host sends nothing until it has been greeted, so the buffers can still shrink. They are smaller the more
    /// `flows` there are, since no cgroup bounds them.
    pub fn join(&mut self, host: OwnedFd, flows: usize) {
        let buffer = match flows {
            ..=8 => None,
            9..=128 => Some(64 << 10),
            _ => Some(16 << 10),
        };
        if let Some(size) = buffer {
            self.max_splice = size / 2;
            let _ = crate::vsock::set_buffer_size(&host, size);
            let _ = sockopt::set_socket_send_buffer_size(&self.tcp, size);
            // With less room than loopback's largest segment, the client would wait for its timers.
            let _ = sockopt::set_socket_recv_buffer_size(&self.tcp, size.max(64 << 10));
        }
        self.host = Some(host);
        frame::encode(&Reply::Done, &mut self.to_host.unsent);
    }

    /// Whether the guest has written something that the host lacks.
    pub fn has_unsent(&self) -> bool {
        let is_queued = || rustix::io::ioctl_fionread(&self.tcp).is_ok_and(|len| len > 0);
        !self.to_host.has_ended && (!self.to_host.unsent.is_empty() || is_queued())
    }

    pub fn reset(self) {
        reset(self.tcp);
    }

    /// `source` is what its sockets are watched as.
    pub fn advance(&mut self, pipe: &Pipe, source: Source, poller: &Poller) -> Result<Progress> {
        while let Some((server, others)) = &mut self.server {
            match rustix::net::connect(&self.tcp, server) {
                Ok(()) | Err(Errno::ISCONN) => self.server = None,
                Err(Errno::INPROGRESS | Errno::ALREADY) => return Ok(Progress::Waiting),
                Err(_) => (*server, self.tcp) = next_server(others, source, poller)?,
            }
        }
        let Some(host) = &self.host else { return Ok(Progress::Waiting) };
        let up = self.to_host.pump(&self.tcp, host, pipe, self.max_splice).or_cannot("read from the guest")?;
        let down = self.to_guest.pump(host, &self.tcp, pipe, self.max_splice).or_cannot("read from the host")?;
        Ok(match self.to_host.has_ended && self.to_guest.has_ended {
            true => Progress::Finished,
            false if up || down => Progress::More,
            false => Progress::Waiting,
        })
    }
}

/// Ends a connection so that the guest's program sees an error, and not the end of the data.
pub fn reset(tcp: OwnedFd) {
    let _ = sockopt::set_socket_linger(tcp, Some(Duration::ZERO));
}

fn next_server(servers: &mut Servers, source: Source, poller: &Poller) -> Result<(SocketAddr, OwnedFd)> {
    let server = servers.next().ok_or_else(|| Error::other("no server answers"))?;
    let socket = super::socket(server, rustix::net::SocketType::STREAM).or_cannot("open a socket")?;
    let _ = sockopt::set_tcp_nodelay(&socket, true);
    poller.watch(&socket, source).map(|()| (server, socket))
}

impl Direction {
    /// Returns whether to call again without waiting for an event.
    fn pump(&mut self, from: &OwnedFd, to: &OwnedFd, Pipe(out, into): &Pipe, max_splice: usize) -> io::Result<bool> {
        for _ in 0..SPLICES_PER_TURN {
            if !self.flush(to) {
                return Ok(false);
            }
            let limit = (4 * self.last_len).max(COPY_LIMIT).min(max_splice);
            self.last_len = match rustix::pipe::splice(from, None, into, None, limit, SpliceFlags::NONBLOCK) {
                Err(Errno::AGAIN) => return Ok(false),
                other => other?,
            };
            if self.last_len == 0 {
                self.has_ended = true;
                let _ = rustix::net::shutdown(to, Shutdown::Write);
                return Ok(false);
            }
            let sent = rustix::pipe::splice(out, None, to, None, self.last_len, SpliceFlags::NONBLOCK).unwrap_or(0);
            if sent < self.last_len {
                read_onto(out, &mut self.unsent, self.last_len - sent)?;
            }
        }
        Ok(true)
    }

    /// Returns whether `to` may take more.
    fn flush(&mut self, to: &OwnedFd) -> bool {
        while !self.has_ended && !self.unsent.is_empty() {
            match rustix::net::send(to, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(Errno::AGAIN) => return false,
                // What the receiver sent before it left is still to be passed on.
                Err(_) => self.has_ended = true,
            }
        }
        self.unsent = Vec::new();
        !self.has_ended
    }
}
