//! One connection: a host socket on one side, packets on the other. Each direction ends on its own, after its data.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{SendFlags, Shutdown};
use zerocopy::IntoBytes;

use super::credit::Credit;
use super::packet::{self, HEADER_LEN, Header, Ports};
use super::{RECEIVE, send_header};
use crate::virtio::buffers::Buffers;
use crate::virtio::queues::{QUEUE_SIZE, Queues, Violation};

/// The most that the monitor holds for a host socket that is not being read.
const BUFFER_SIZE: u32 = 512 << 10;
/// Linux drops a longer packet.
const MAX_PACKET: usize = 64 << 10;
/// The guest's buffers that one read from the socket may fill.
const MAX_BATCH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unannounced,
    Requested,
    Open,
    /// The guest has reset the connection. Only what it sent before is still to be delivered.
    Draining,
    /// To be reset at once.
    Broken,
}

pub struct Connection {
    socket: OwnedFd,
    ports: Ports,
    phase: Phase,

    // From the host to the guest.
    credit: Credit,
    readable: bool,
    /// The host has shut its side, so the end of the stream will come with no further event.
    ending: bool,
    ended: bool,
    end_announced: bool,

    // From the guest to the host.
    unsent: VecDeque<u8>,
    forwarded: u32,
    forwarded_announced: u32,
    credit_requested: bool,
    guest_shutdown: u32,
    end_forwarded: bool,
    host_closed: bool,
}

impl Connection {
    pub fn new(socket: OwnedFd, ports: Ports) -> Self {
        Self {
            socket,
            ports,
            phase: Phase::Unannounced,
            credit: Credit::default(),
            readable: false,
            ending: false,
            ended: false,
            end_announced: false,
            unsent: VecDeque::new(),
            forwarded: 0,
            forwarded_announced: 0,
            credit_requested: false,
            guest_shutdown: 0,
            end_forwarded: false,
            host_closed: false,
        }
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.socket
    }

    /// Whether it waits for room in the socket.
    pub fn is_blocked(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn socket_ready(&mut self, readable: bool, shut: bool, closed: bool) {
        self.ending |= shut || closed;
        self.readable |= readable || self.ending;
        self.host_closed |= closed;
        self.flush();
    }

    pub fn take_packet(&mut self, header: &Header, payload: Buffers<'_>) {
        self.credit.update(header.buffer_size.get(), header.forwarded.get());
        match (self.phase, header.operation.get()) {
            (Phase::Draining | Phase::Broken, _) => {}
            (_, packet::RESET) => {
                // A host that is stuck in a write would never read the rest.
                let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
                self.phase = Phase::Draining;
            }
            (Phase::Requested, packet::RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, packet::DATA) if self.guest_shutdown & packet::NO_SEND == 0 => self.forward(payload),
            (Phase::Open, packet::CREDIT_UPDATE) => {}
            (Phase::Open, packet::CREDIT_REQUEST) => self.credit_requested = true,
            (Phase::Open, packet::SHUTDOWN) => {
                self.guest_shutdown |= header.flags.get();
                if self.guest_shutdown & packet::NO_RECEIVE != 0 {
                    let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
                    (self.ended, self.end_announced) = (true, true);
                }
                self.flush();
            }
            _ => self.phase = Phase::Broken,
        }
    }

    /// Straight from the guest's memory if the socket has room, and into `unsent` otherwise.
    fn forward(&mut self, mut payload: Buffers<'_>) {
        if self.unsent.len() + payload.len() > BUFFER_SIZE as usize {
            self.phase = Phase::Broken;
            return;
        }
        if self.unsent.is_empty() && !payload.is_empty() {
            let result = payload.send(self.socket.as_fd());
            self.count_sent(result);
        }
        if !self.host_closed && !payload.is_empty() {
            let mut rest = vec![0; payload.len()];
            if payload.read(&mut rest) {
                self.unsent.extend(&rest);
            }
        }
    }

    fn flush(&mut self) {
        while !self.unsent.is_empty() && !self.host_closed {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let parts = <[&[u8]; 2]>::from(self.unsent.as_slices()).map(IoSlice::new);
            let result = rustix::net::sendmsg(&self.socket, &parts, &mut Default::default(), flags);
            match self.count_sent(result.map_err(Into::into)) {
                0 if !self.host_closed => return,
                sent => drop(self.unsent.drain(..sent)),
            }
        }
        self.unsent = VecDeque::new();
        // Only once: each shutdown is an event on the socket, which leads back here.
        if self.guest_shutdown & packet::NO_SEND != 0 && !std::mem::replace(&mut self.end_forwarded, true) {
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
        }
    }

    fn count_sent(&mut self, result: io::Result<usize>) -> usize {
        let sent = result.unwrap_or_else(|error| {
            self.host_closed |= error.kind() != io::ErrorKind::WouldBlock;
            0
        });
        self.forwarded = self.forwarded.wrapping_add(u32::try_from(sent).expect("it was at most BUFFER_SIZE"));
        sent
    }

    /// Sends the guest what is due. False if its receive queue ran out first.
    pub fn deliver(&mut self, queues: &mut Queues<'_>) -> Result<bool, Violation> {
        if self.phase == Phase::Unannounced {
            if !self.send(queues, packet::REQUEST, 0)? {
                return Ok(false);
            }
            self.phase = Phase::Requested;
        }
        if self.phase != Phase::Open {
            return Ok(true);
        }
        // Most reads are short, so the first takes one buffer.
        let mut batch = 1;
        while self.readable && !self.ended && self.credit.bytes() > 0 && self.credit.packets() > 0 {
            if !self.read_socket(queues, batch.min(self.credit.packets()))? {
                return Ok(false);
            }
            batch = MAX_BATCH;
        }
        // The first direction to end gets a shutdown, and the second the reset.
        if self.ended != self.host_closed && !self.end_announced {
            let flags = if self.ended { packet::NO_SEND } else { packet::NO_RECEIVE };
            self.end_announced = self.send(queues, packet::SHUTDOWN, flags)?;
            return Ok(self.end_announced);
        }
        // Linux keeps no more in flight than its own buffer holds, however large ours is.
        let window = BUFFER_SIZE.min(self.credit.buffer_size());
        if self.credit_requested || self.forwarded.wrapping_sub(self.forwarded_announced) > window / 2 {
            return self.send(queues, packet::CREDIT_UPDATE, 0);
        }
        Ok(true)
    }

    /// Reads from the socket straight into at most `batch` of the guest's buffers. False if there was none.
    fn read_socket(&mut self, queues: &mut Queues<'_>, batch: usize) -> Result<bool, Violation> {
        let (mut packets, mut room) = (Vec::new(), Buffers::default());
        while packets.len() < batch
            && room.len() < self.credit.bytes()
            // Otherwise a short read would not mean that the socket is empty.
            && room.has_room_for(QUEUE_SIZE.into())
            && let Some(mut chain) = queues.pop(RECEIVE)?
        {
            if chain.writable.len() <= HEADER_LEN {
                return Err(Violation::ShortRequest);
            }
            let header = chain.writable.take(HEADER_LEN);
            let capacity = chain.writable.len().min(MAX_PACKET).min(self.credit.bytes() - room.len());
            chain.writable.move_to(capacity, &mut room);
            packets.push((chain.head, header, capacity));
        }
        if packets.is_empty() {
            return Ok(false);
        }
        let mut left = match room.receive(self.socket.as_fd()) {
            Ok(len) if len > 0 => {
                self.readable = room.is_empty() || self.ending;
                len
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.readable = false;
                0
            }
            _ => {
                self.ended = true;
                0
            }
        };
        for (head, mut buffer, capacity) in packets {
            if left == 0 {
                queues.unpop(RECEIVE);
                continue;
            }
            let len = u32::try_from(capacity.min(left)).expect("it is at most MAX_PACKET");
            left -= len as usize;
            self.credit.record_packet(len);
            buffer.write(Header { len: len.into(), ..self.header(packet::DATA) }.as_bytes());
            self.forwarded_announced = self.forwarded;
            queues.complete(RECEIVE, head, HEADER_LEN + len as usize)?;
        }
        Ok(true)
    }

    fn send(&mut self, queues: &mut Queues<'_>, operation: u16, flags: u32) -> Result<bool, Violation> {
        let sent = send_header(queues, &Header { flags: flags.into(), ..self.header(operation) })?;
        if sent {
            (self.forwarded_announced, self.credit_requested) = (self.forwarded, false);
        }
        Ok(sent)
    }

    fn header(&self, operation: u16) -> Header {
        let (buffer_size, forwarded) = (BUFFER_SIZE.into(), self.forwarded.into());
        Header { buffer_size, forwarded, ..Header::to_guest(self.ports, operation) }
    }

    /// Whether nothing more can pass, and if so whether the guest has yet to be told.
    pub fn finished(&self) -> Option<bool> {
        let guest_done = self.guest_shutdown & packet::NO_SEND != 0 && self.unsent.is_empty();
        match self.phase {
            Phase::Broken => Some(true),
            Phase::Draining => self.unsent.is_empty().then_some(false),
            Phase::Open => (self.ended && (guest_done || self.host_closed)).then_some(true),
            // A guest that never answers must not pile up the sockets of callers who have given up.
            Phase::Unannounced | Phase::Requested => self.host_closed.then_some(self.phase == Phase::Requested),
        }
    }
}
