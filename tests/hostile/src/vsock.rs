//! The vsock queues. Whatever packets the guest sends, each side gets a prefix of what the other wrote on that
//! connection, the device falls idle, and it holds a bounded amount.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use cinderbox_vmm::virtio::Vsock;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::driver::Driver;
use crate::heap;
use crate::input::Input;
use crate::rings::{self, pattern};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const GUEST_PORT: u32 = 1024;
const FIRST_HOST_PORT: u32 = 1 << 30;
const RESPONSE: u16 = 2;
const DATA: u16 = 5;
const HEADER_LEN: usize = size_of::<Header>();
/// What the monitor may keep for a host that does not read.
const BACKLOG: usize = 512 << 10;

#[repr(C, packed)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
struct Header {
    source_cid: u64,
    destination_cid: u64,
    source_port: u32,
    destination_port: u32,
    len: u32,
    socket_type: u16,
    operation: u16,
    flags: u32,
    buffer_size: u32,
    forwarded: u32,
}

/// The host's end of a connection, and how far each stream has come.
#[derive(Default)]
struct Peer {
    socket: Option<UnixStream>,
    host_wrote: usize,
    guest_read: usize,
    guest_wrote: usize,
    host_read: usize,
}

struct Scene {
    driver: Driver<Vsock>,
    /// In the order of their host ports.
    peers: Vec<Peer>,
    buffers_lent: usize,
}

pub fn vsock(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let driver = Driver::new(Vsock::new(&Default::default()).unwrap());
    let (mut scene, mut steps) = (Scene { driver, peers: Vec::new(), buffers_lent: 0 }, input.below(100));
    scene.dial(input);
    while input.goes_on(&mut steps) {
        let index = input.below(scene.peers.len());
        match input.below(16) {
            0 if scene.peers.len() < 4 => scene.dial(input),
            0..=2 => scene.lend_buffers(input),
            3 | 4 => scene.peers[index].write(index, length(input)),
            5 | 6 => scene.peers[index].read(index, input.pick(&[100, 4 * BACKLOG as u64])),
            7 => scene.peers[index].close(input),
            8 if input.one_in(8) => scene = scene.restored(),
            9 => {
                // The packet comes before the device has heard that the socket has room.
                scene.peers[index].read(index, 4 * BACKLOG as u64);
                scene.send(index, DATA, input);
                scene.driver.turn().unwrap();
            }
            8..=11 => scene.send(index, DATA, input),
            _ => scene.send(index, input.pick(&[6, 6, 6, 7, 4, 4, RESPONSE, 3, 1]), input),
        }
        scene.settle();
    }
    // Scribbles can make a packet of anything, so the streams are no longer compared.
    let Scene { driver, peers, .. } = &mut scene;
    rings::abuse(driver, input, |driver, input| {
        let index = input.below(peers.len());
        peers[index].write(index, input.below(256));
        driver.add(RECEIVE, &rings::room(input.below(256), input));
        let header = Header { len: input.mostly(0), ..header(index, input.pick(&[DATA, 6, 7, RESPONSE]), input) };
        driver.add(TRANSMIT, &rings::split(header.as_bytes(), input));
    });
}

fn length(input: &mut Input<'_>) -> usize {
    let most = input.pick(&[16, 16, 256, 256, 5000, 5000, 70_000, 300_000]);
    input.below(most)
}

fn host_port(index: usize) -> u32 {
    FIRST_HOST_PORT + u32::try_from(index).unwrap()
}

fn header(index: usize, operation: u16, input: &mut Input<'_>) -> Header {
    let buffer_size = input.pick(&[256 << 10, 256 << 10, 4096, 1]);
    let mut header = Header {
        source_cid: 3,
        destination_cid: 2,
        source_port: GUEST_PORT,
        destination_port: host_port(index),
        len: 0,
        socket_type: 1,
        operation,
        flags: input.pick(&[0, 1, 2, 3, u32::MAX]),
        buffer_size: input.mostly(buffer_size),
        forwarded: 0,
    };
    if input.one_in(12) {
        header.as_mut_bytes()[input.below(HEADER_LEN)] = input.byte();
    }
    header
}

impl Scene {
    fn dial(&mut self, input: &mut Input<'_>) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&theirs, input.pick(&[4096, 100_000])).unwrap();
        self.driver.device.connect(GUEST_PORT, theirs.into()).unwrap();
        self.peers.push(Peer { socket: Some(ours), ..Peer::default() });
        if !input.one_in(8) {
            self.lend_buffers(input);
            self.driver.turn().unwrap();
            self.send(self.peers.len() - 1, RESPONSE, input);
        }
        self.driver.turn().unwrap();
        self.settle();
    }

    fn lend_buffers(&mut self, input: &mut Input<'_>) {
        let parts = rings::room(HEADER_LEN + input.pick(&[4096, 100, 1, 4096, 100, 70_000]), input);
        for _ in 0..input.pick(&[4, 1, 8]).min(64 - self.buffers_lent) {
            self.driver.add_indirect(RECEIVE, &parts);
            self.buffers_lent += 1;
        }
    }

    fn send(&mut self, index: usize, operation: u16, input: &mut Input<'_>) {
        let mut header = header(index, operation, input);
        let len = if header.operation == DATA { length(input) } else { 0 };
        let Header { source_cid, destination_cid, source_port, destination_port, socket_type, .. } = header;
        let index = destination_port.wrapping_sub(FIRST_HOST_PORT) as usize;
        let arrives = (source_cid, destination_cid, source_port, socket_type) == (3, 2, GUEST_PORT, 1);
        let payload = match self.peers.get_mut(index).filter(|_| arrives) {
            Some(peer) => {
                header.forwarded = input.mostly(peer.guest_read.try_into().unwrap());
                peer.guest_wrote += len;
                pattern(index, peer.guest_wrote - len, len)
            }
            None => vec![0xff; len],
        };
        header.len = len.try_into().unwrap();
        self.driver.add(TRANSMIT, &rings::split(&[header.as_bytes(), &payload].concat(), input));
    }

    fn restored(self) -> Self {
        let (device, state) = (Vsock::new(&self.driver.device.save()).unwrap(), self.driver.transport.save());
        Self { driver: self.driver.restored(device, &state), ..self }
    }

    /// Lets the device do all that it wants to, and checks what the guest got.
    fn settle(&mut self) {
        heap::within(3 * BACKLOG, || self.driver.run()).unwrap();
        while self.driver.take(TRANSMIT).is_some() {}
        while let Some(used) = self.driver.take(RECEIVE) {
            self.buffers_lent -= 1;
            let (header, payload) = Header::read_from_prefix(&used.bytes[..used.len]).unwrap();
            let Header { source_cid, destination_cid, source_port, len, operation, .. } = header;
            assert_eq!((source_cid, destination_cid, len as usize), (2, 3, payload.len()));
            assert!(len <= if operation == DATA { 64 << 10 } else { 0 }, "a packet is too long");
            if operation == DATA {
                let index = (source_port - FIRST_HOST_PORT) as usize;
                let peer = &mut self.peers[index];
                assert!(payload == pattern(index, peer.guest_read, payload.len()), "the guest got the wrong bytes");
                peer.guest_read += payload.len();
                assert!(peer.guest_read <= peer.host_wrote, "the guest got more than was written");
            }
        }
    }
}

impl Peer {
    fn write(&mut self, index: usize, len: usize) {
        if let Some(socket) = &mut self.socket {
            self.host_wrote += socket.write(&pattern(index, self.host_wrote, len)).unwrap_or(0);
        }
    }

    fn read(&mut self, index: usize, most: u64) {
        let (Some(socket), mut bytes) = (&self.socket, Vec::new()) else { return };
        // It ends with an error when nothing more has arrived.
        let _ = socket.take(most).read_to_end(&mut bytes);
        assert!(bytes == pattern(index, self.host_read, bytes.len()), "the host got the wrong bytes");
        self.host_read += bytes.len();
        assert!(self.host_read <= self.guest_wrote, "the host got more than was written");
    }

    fn close(&mut self, input: &mut Input<'_>) {
        match (input.pick(&[Some(Shutdown::Write), Some(Shutdown::Read), None]), &self.socket) {
            (Some(how), Some(socket)) => drop(socket.shutdown(how)),
            _ => self.socket = None,
        }
    }
}
