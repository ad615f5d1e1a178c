//! Holds each TCP connection to the outside at its first packet, and later accepts or refuses it. No device is involved.
//!
//! A [route](super::routes) keeps such packets in the guest, and [steering](super::steering) gives them to one
//! listener. Its filter drops every SYN, of which a raw socket gets a copy. To accept the connection, the agent sends
//! that SYN again with a mark that the filter lets through. From then on the kernel does all the work.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::packets::{ICMP, MAX_HEADERS, Packet, Syn, TCP, UDP};
use super::steering::Steering;
use super::{NAME_SERVER, OWN_ADDRESS, routes};
use crate::error::{Context, Result, check};
use crate::events::{Poller, Source};

const MARK: u32 = 0x00c1_0000;
const BACKLOG: i32 = 2048;
/// Room for as many SYNs as there can be connections, should they all come at once.
const SYN_QUEUE_BYTES: usize = 1 << 20;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub struct Capture {
    /// Also the name server's, for queries over TCP.
    listener: OwnedFd,
    steering: Steering,
    syns: OwnedFd,
    /// For UDP and for pings, each with the ICMP code that refuses it.
    others: [(OwnedFd, u8); 2],
    sender: OwnedFd,
}

pub struct Accepted {
    pub socket: OwnedFd,
    pub client: SocketAddrV4,
    pub server: SocketAddrV4,
}

impl Capture {
    pub fn new(poller: &Poller) -> Result<Self> {
        const PORT_UNREACHABLE: u8 = 3;
        const PROHIBITED: u8 = 13;
        routes::add_address(OWN_ADDRESS).or_cannot("add a loopback address")?;
        let listener = listen().or_cannot("listen for connections")?;
        let steering = Steering::to(listener.as_fd()).or_cannot("attach a socket lookup program")?;
        steering.exempt(OWN_ADDRESS).or_cannot("fill a BPF map")?;
        routes::route_the_rest_here(OWN_ADDRESS).or_cannot("add a route")?;

        let tap = |protocol, wanted| -> Result<OwnedFd> {
            let socket = raw_socket(protocol).or_cannot("open a raw socket")?;
            attach(&socket, &tap_filter(wanted)).or_cannot("filter a raw socket")?;
            poller.watch(&socket, Source::Packets).map(|()| socket)
        };
        let (any, echo_request) = (Bits { offset: 0, mask: 0, value: 0 }, Bits { offset: 0, mask: 0xff, value: 8 });
        let (syns, others) =
            (tap(TCP, SYN)?, [(tap(UDP, any)?, PORT_UNREACHABLE), (tap(ICMP, echo_request)?, PROHIBITED)]);
        sockopt::set_socket_recv_buffer_size_force(&syns, SYN_QUEUE_BYTES).or_cannot("size a raw socket")?;
        let sender = raw_socket(u8::MAX).or_cannot("open a raw socket")?;
        set_option(&sender, libc::SOL_SOCKET, libc::SO_MARK, &MARK).or_cannot("mark a raw socket")?;
        poller.watch(&listener, Source::Outbound)?;
        Ok(Self { listener, steering, syns, others, sender })
    }

    /// Fails when there are no more. A SYN for one of the guest's own addresses is dealt with here.
    pub fn next_syn(&self) -> io::Result<Option<Syn>> {
        let mut bytes = [0; MAX_HEADERS];
        let (len, _) = rustix::net::recv(&self.syns, &mut bytes, RecvFlags::empty())?;
        let Some(syn) = Packet::parse(&bytes[..len]).and_then(|packet| packet.syn()) else { return Ok(None) };
        let server = *syn.id.server.ip();
        if !routes::is_inside(server) {
            // If it was exempt, the guest has answered already.
            return Ok((!self.steering.end_exemption(server)).then_some(syn));
        }
        match self.steering.exempt(server) {
            Ok(()) => self.admit(&syn),
            Err(Errno::EXIST) => {}
            Err(_) => self.refuse(&syn),
        }
        Ok(None)
    }

    /// Tells the senders of UDP and of pings that these do not leave the guest, so that they need not wait.
    pub fn refuse_others(&self) {
        let mut bytes = [0; MAX_HEADERS];
        for (socket, code) in &self.others {
            let Ok((len, _)) = rustix::net::recv(socket, &mut bytes, RecvFlags::empty()) else { continue };
            let Some(packet) = Packet::parse(&bytes[..len]) else { continue };
            if !packet.to.is_multicast() && !packet.to.is_broadcast() && !routes::is_inside(packet.to) {
                self.send(&packet.unreachable(*code, OWN_ADDRESS), packet.from);
            }
        }
    }

    /// Lets the handshake go on. The connection then comes from [`accept`](Self::accept), unless its client has gone.
    pub fn admit(&self, syn: &Syn) {
        self.send(&syn.packet(), *syn.id.server.ip());
    }

    pub fn refuse(&self, syn: &Syn) {
        self.send(&syn.reset(), *syn.id.client.ip());
    }

    pub fn accept(&self) -> Option<Accepted> {
        let (socket, client) = rustix::net::acceptfrom_with(&self.listener, FLAGS).ok()?;
        let server = rustix::net::getsockname(&socket).ok()?.try_into().ok()?;
        Some(Accepted { socket, client: client?.try_into().ok()?, server })
    }

    /// If this fails, the client's retransmission gets another answer.
    fn send(&self, packet: &[u8], to: Ipv4Addr) {
        let _ = rustix::net::sendto(&self.sender, packet, SendFlags::empty(), &SocketAddrV4::new(to, 0));
    }
}

fn listen() -> io::Result<OwnedFd> {
    let socket = super::socket(SocketAddr::V4(NAME_SERVER), SocketType::STREAM)?;
    // A captured connection occupies its port, which a server in the guest may want too.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // Its connections answer from addresses that are not the guest's.
    set_option(&socket, libc::SOL_IP, libc::IP_TRANSPARENT, &1)?;
    attach(&socket, &listener_filter())?;
    rustix::net::bind(&socket, &NAME_SERVER)?;
    rustix::net::listen(&socket, BACKLOG).map(|()| socket)
}

fn raw_socket(protocol: u8) -> io::Result<OwnedFd> {
    let protocol = NonZero::new(protocol.into()).map(Protocol::from_raw);
    rustix::net::socket_with(AddressFamily::INET, SocketType::RAW, FLAGS, protocol)
}

/// A test of one byte in the header that follows IP's.
#[derive(Clone, Copy)]
struct Bits {
    offset: u32,
    mask: u32,
    value: u32,
}

/// SYN, without ACK, RST or FIN.
const SYN: Bits = Bits { offset: 13, mask: 0x17, value: 2 };

// Classic BPF.
const LOAD_WORD: u16 = 0x20;
const LOAD_BYTE: u16 = 0x30;
const LOAD_BYTE_AFTER_HEADER: u16 = 0x50;
const MEASURE_HEADER: u16 = 0xb1;
const AND: u16 = 0x54;
const IF_EQUAL: u16 = 0x15;
const KEEP_BYTES: u16 = 0x06;
const PACKETS_MARK: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_MARK).cast_unsigned();
const DESTINATION: u32 = 16;

fn op(code: u16, k: u32) -> libc::sock_filter {
    libc::sock_filter { code, jt: 0, jf: 0, k }
}

fn skip(k: u32, if_equal: u8, otherwise: u8) -> libc::sock_filter {
    libc::sock_filter { code: IF_EQUAL, jt: if_equal, jf: otherwise, k }
}

/// Drops a SYN that is neither marked nor for the name server. It sees a packet from its TCP header on.
fn listener_filter() -> [libc::sock_filter; 9] {
    [
        op(LOAD_BYTE, SYN.offset),
        op(AND, SYN.mask),
        skip(SYN.value, 0, 4),
        op(LOAD_WORD, PACKETS_MARK),
        skip(MARK, 2, 0),
        op(LOAD_WORD, libc::SKF_NET_OFF.cast_unsigned() + DESTINATION),
        skip(OWN_ADDRESS.to_bits(), 0, 1),
        op(KEEP_BYTES, u32::MAX),
        op(KEEP_BYTES, 0),
    ]
}

/// Keeps the headers of a `wanted` packet, unless it is the agent's own, or for loopback or the name server.
fn tap_filter(wanted: Bits) -> [libc::sock_filter; 12] {
    [
        op(LOAD_BYTE, DESTINATION),
        skip(127, 9, 0),
        op(MEASURE_HEADER, 0),
        op(LOAD_BYTE_AFTER_HEADER, wanted.offset),
        op(AND, wanted.mask),
        skip(wanted.value, 0, 5),
        op(LOAD_WORD, DESTINATION),
        skip(OWN_ADDRESS.to_bits(), 3, 0),
        op(LOAD_WORD, PACKETS_MARK),
        skip(MARK, 1, 0),
        op(KEEP_BYTES, MAX_HEADERS.try_into().unwrap_or(u32::MAX)),
        op(KEEP_BYTES, 0),
    ]
}

fn attach(socket: &OwnedFd, filter: &[libc::sock_filter]) -> io::Result<()> {
    let len = filter.len().try_into().map_err(|_| Errno::INVAL)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}

fn set_option<T>(socket: &OwnedFd, level: i32, name: i32, value: &T) -> io::Result<()> {
    let len = size_of::<T>().try_into().map_err(|_| Errno::INVAL)?;
    // SAFETY: the call only reads, from `value` and from what that points to.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, std::ptr::from_ref(value).cast(), len) }).map(drop)
}
