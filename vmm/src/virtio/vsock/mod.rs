//! virtio-vsock (section 5.10 of the specification), for streams that the host opens.
//!
//! The guest can open none, so it cannot make the monitor hold anything that the supervisor did not hand it.

mod connection;
mod credit;
mod packet;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cinderbox_snapshot::machine as saved;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use self::connection::Connection;
use self::packet::{GUEST_CID, HEADER_LEN, HOST_CID, Header, Ports};
use super::queues::{Chain, Queues, Violation};
use super::transport::Identity;
use crate::control::Event;
use crate::report;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

/// Room for 1,024 commands beside all the connections of a sandbox's network.
pub const MAX_CONNECTIONS: usize = 2304;
/// A guest that provokes resets and takes none has further ones dropped.
const MAX_RESETS: usize = 2 * MAX_CONNECTIONS;
/// How many ports a knock is reported for.
const MAX_KNOCKS: usize = 16;
/// Above the ports that a guest could mistake for a service of the host.
const FIRST_PORT: u32 = 1 << 30;
const SOCKET_EVENTS: EventFlags = EventFlags::IN.union(EventFlags::RDHUP).union(EventFlags::ET);

pub struct Vsock {
    /// Watches the host sockets.
    epoll: OwnedFd,
    connections: BTreeMap<Ports, Connection>,
    /// Connections that may have something for the guest.
    due: BTreeSet<Ports>,
    /// Connections whose sockets are watched for room.
    blocked: BTreeSet<Ports>,
    /// Connections whose end the supervisor wants to hear of.
    watched: BTreeSet<Ports>,
    resets: VecDeque<Ports>,
    next_port: u32,
    /// The host's ports that the guest has tried to connect to.
    knocked: Vec<u32>,
}

impl Vsock {
    /// The connections in `saved` belonged to another monitor, and are reset before any new one opens.
    pub fn new(saved: &saved::Vsock) -> io::Result<Self> {
        let open = saved.connections.iter().take(MAX_RESETS + MAX_CONNECTIONS);
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            connections: BTreeMap::new(),
            due: BTreeSet::new(),
            blocked: BTreeSet::new(),
            watched: BTreeSet::new(),
            resets: open.map(|&(host, guest)| Ports { host, guest }).collect(),
            next_port: saved.next_port,
            knocked: Vec::new(),
        })
    }

    pub fn save(&self) -> saved::Vsock {
        let open = self.resets.iter().chain(self.connections.keys());
        saved::Vsock { next_port: self.next_port, connections: open.map(|ports| (ports.host, ports.guest)).collect() }
    }

    pub fn identity(&self) -> Identity {
        // The third queue is for events, of which this device has none.
        Identity { device_id: VIRTIO_ID_VSOCK, features: 0, queues: 3, config: GUEST_CID.to_le_bytes().into() }
    }

    /// Readable when [`poll_sockets`](Self::poll_sockets) has work.
    pub fn sockets(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Joins `socket` to the guest's `port`, from the next turn on.
    pub fn connect(&mut self, port: u32, socket: OwnedFd) -> io::Result<()> {
        self.open(port, socket).map(drop)
    }

    /// The same, and the connection's end is reported.
    pub(crate) fn connect_and_watch(&mut self, port: u32, socket: OwnedFd) -> io::Result<()> {
        self.open(port, socket).map(|ports| _ = self.watched.insert(ports))
    }

    fn open(&mut self, port: u32, socket: OwnedFd) -> io::Result<Ports> {
        if self.connections.len() >= MAX_CONNECTIONS {
            return Err(io::Error::other(format!("{MAX_CONNECTIONS} connections are open already")));
        }
        let ports = loop {
            let ports = Ports { host: FIRST_PORT | (self.next_port % FIRST_PORT), guest: port };
            self.next_port = self.next_port.wrapping_add(1);
            if !self.connections.contains_key(&ports) {
                break ports;
            }
        };
        epoll::add(&self.epoll, &socket, token(ports), SOCKET_EVENTS)?;
        self.connections.insert(ports, Connection::new(socket, ports));
        self.due.insert(ports);
        Ok(ports)
    }

    /// Notes which host sockets are ready. A turn has to follow.
    pub fn poll_sockets(&mut self) {
        let mut events = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else { return };
        for &epoll::Event { flags, data, .. } in &*events {
            let [host, guest]: [u32; 2] = zerocopy::transmute!(data.u64());
            let ports = Ports { host, guest };
            if let Some(connection) = self.connections.get_mut(&ports) {
                let closed = flags.intersects(EventFlags::HUP | EventFlags::ERR);
                connection.socket_ready(flags.contains(EventFlags::IN), flags.contains(EventFlags::RDHUP), closed);
                self.settle(ports);
            }
        }
    }

    pub fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        while let Some(chain) = queues.pop(TRANSMIT)? {
            let head = chain.head;
            self.take_packet(chain)?;
            queues.complete(TRANSMIT, head, 0)?;
        }
        loop {
            if let Some(&ports) = self.resets.front() {
                if !send_header(queues, &Header::to_guest(ports, packet::RESET))? {
                    return Ok(());
                }
                self.resets.pop_front();
                continue;
            }
            // Newest first: a signal or a new command need not wait behind a long stream.
            let Some(&ports) = self.due.last() else { return Ok(()) };
            if let Some(connection) = self.connections.get_mut(&ports) {
                if !connection.deliver(queues)? {
                    return Ok(());
                }
                self.settle(ports);
            }
            self.due.remove(&ports);
        }
    }

    fn take_packet(&mut self, mut chain: Chain<'_>) -> Result<(), Violation> {
        let mut header = Header::default();
        if !chain.readable.read(header.as_mut_bytes()) || chain.readable.len() < header.len.get() as usize {
            return Err(Violation::ShortRequest);
        }
        if (header.source_cid.get(), header.destination_cid.get()) != (GUEST_CID, HOST_CID) {
            return Ok(());
        }
        let ports = Ports { host: header.destination_port.get(), guest: header.source_port.get() };
        match self.connections.get_mut(&ports).filter(|_| header.socket_type == packet::STREAM) {
            Some(connection) => {
                connection.take_packet(&header, chain.readable.take(header.len.get() as usize));
                self.settle(ports);
            }
            None if header.operation == packet::RESET => {}
            None => {
                let is_news = self.knocked.len() < MAX_KNOCKS && !self.knocked.contains(&ports.host);
                if header.operation == packet::REQUEST && is_news {
                    self.knocked.push(ports.host);
                    report::send(&Event::Knocked { port: ports.host });
                }
                self.reset(ports);
            }
        }
        Ok(())
    }

    /// Follows up a change to a connection: closes it, or makes it due and watches for the room that it needs.
    fn settle(&mut self, ports: Ports) {
        let Some(connection) = self.connections.get(&ports) else { return };
        if let Some(tell_guest) = connection.finished() {
            self.connections.remove(&ports);
            self.due.remove(&ports);
            self.blocked.remove(&ports);
            if self.watched.remove(&ports) {
                report::send(&Event::Closed);
            }
            if tell_guest {
                self.reset(ports);
            }
            return;
        }
        self.due.insert(ports);
        let blocked = connection.is_blocked();
        if if blocked { self.blocked.insert(ports) } else { self.blocked.remove(&ports) } {
            let events = if blocked { SOCKET_EVENTS | EventFlags::OUT } else { SOCKET_EVENTS };
            if let Err(error) = epoll::modify(&self.epoll, connection.socket(), token(ports), events) {
                log::warn!("cannot watch a vsock connection: {error}");
            }
        }
    }

    fn reset(&mut self, ports: Ports) {
        if self.resets.len() < MAX_RESETS {
            self.resets.push_back(ports);
        }
    }
}

fn token(ports: Ports) -> EventData {
    EventData::new_u64(zerocopy::transmute!([ports.host, ports.guest]))
}

/// Sends a packet with no payload. False if the guest has no buffer for it.
fn send_header(queues: &mut Queues<'_>, header: &Header) -> Result<bool, Violation> {
    let Some(mut chain) = queues.pop(RECEIVE)? else { return Ok(false) };
    if chain.writable.len() < HEADER_LEN {
        return Err(Violation::ShortRequest);
    }
    chain.writable.write(header.as_bytes());
    queues.complete(RECEIVE, chain.head, HEADER_LEN)?;
    Ok(true)
}
