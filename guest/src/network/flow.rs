//! One TCP connection in the guest, joined to one vsock connection. Each direction ends on its own, after its data.
//!
//! Bytes are spliced through a pipe that all flows share, so a flow holds some only while its receiver is full.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use cinderbox_protocol::{Reply, frame};
use rustix::io::{self, Errno};
use rustix::net::{SendFlags, Shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags};

use crate::error::{Context, Result};
use crate::events::{Poller, Source};
use crate::streams::{COPY_LIMIT, read_onto};

const PIPE_SIZE: usize = 256 << 10;
/// The size of each buffer of a flow that has many others beside it.
const SMALL_BUFFER: usize = 64 << 10;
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
    /// Absent until the host has dialled.
    host: Option<OwnedFd>,
    /// The guest's server to which `tcp` is still connecting.
    server: Option<SocketAddr>,
    to_host: Direction,
    to_guest: Direction,
    max_splice: usize,
}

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
    pub fn from_client(tcp: OwnedFd) -> Self {
        Self {
            tcp,
            host: None,
            server: None,
            to_host: Default::default(),
            to_guest: Default::default(),
            max_splice: PIPE_SIZE,
        }
    }

    /// Connects to `port` on the guest's loopback, by IPv4 or else by IPv6.
    pub fn to_server(port: u16, source: Source, poller: &Poller) -> Result<Self> {
        let server = (Ipv4Addr::LOCALHOST, port).into();
        Ok(Self { server: Some(server), ..Self::from_client(tcp_socket(server, source, poller)?) })
    }

    /// The host sends nothing until it has been greeted, so the buffers can still shrink.
    pub fn join(&mut self, host: OwnedFd, is_crowded: bool) {
        if is_crowded {
            self.max_splice = SMALL_BUFFER / 2;
            let _ = crate::vsock::set_buffer_size(&host, SMALL_BUFFER);
            let _ = sockopt::set_socket_send_buffer_size(&self.tcp, SMALL_BUFFER);
            let _ = sockopt::set_socket_recv_buffer_size(&self.tcp, SMALL_BUFFER);
        }
        self.host = Some(host);
        frame::encode(&Reply::Done, &mut self.to_host.unsent);
    }

    /// Whether the guest has written something that the host lacks.
    pub fn has_unsent(&self) -> bool {
        let is_queued = || rustix::io::ioctl_fionread(&self.tcp).is_ok_and(|len| len > 0);
        !self.to_host.has_ended && (!self.to_host.unsent.is_empty() || is_queued())
    }

    /// Ends it so that the guest's program sees an error, and not the end of the data.
    pub fn reset(self) {
        let _ = sockopt::set_socket_linger(&self.tcp, Some(Duration::ZERO));
    }

    /// `source` is what its sockets are watched as.
    pub fn advance(&mut self, pipe: &Pipe, source: Source, poller: &Poller) -> Result<Progress> {
        while let Some(server) = self.server {
            match rustix::net::connect(&self.tcp, &server) {
                Ok(()) | Err(Errno::ISCONN) => self.server = None,
                Err(Errno::INPROGRESS | Errno::ALREADY) => return Ok(Progress::Waiting),
                Err(_) if server.is_ipv4() => {
                    let server = (Ipv6Addr::LOCALHOST, server.port()).into();
                    (self.tcp, self.server) = (tcp_socket(server, source, poller)?, Some(server));
                }
                Err(errno) => return Err(errno).or_cannot("connect"),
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

fn tcp_socket(server: SocketAddr, source: Source, poller: &Poller) -> Result<OwnedFd> {
    let socket = super::socket(server, rustix::net::SocketType::STREAM).or_cannot("open a socket")?;
    let _ = sockopt::set_tcp_nodelay(&socket, true);
    poller.watch(&socket, source).map(|()| socket)
}

impl Direction {
    /// Returns whether to call again without waiting for an event.
    fn pump(&mut self, from: &OwnedFd, to: &OwnedFd, Pipe(out, into): &Pipe, max_splice: usize) -> io::Result<bool> {
        for _ in 0..SPLICES_PER_TURN {
            if !self.flush(to) {
                return Ok(false);
            }
            let limit = (4 * self.last_len).clamp(COPY_LIMIT, max_splice);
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
