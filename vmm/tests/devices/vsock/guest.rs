//! The guest's side of vsock, as Linux behaves. It panics where Linux would lose data or reset a connection.

use std::collections::{BTreeMap, VecDeque};
use std::os::unix::net::UnixStream;

use cinderbox_snapshot::machine as saved;
use cinderbox_vmm::virtio::Vsock;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::driver::Driver;
use crate::driver::Part::{Readable, Writable};

pub const RECEIVE: usize = 0;
pub const TRANSMIT: usize = 1;
pub const HEADER_LEN: usize = size_of::<Header>();
pub const PORT: u32 = 1024;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

const BUFFER_SIZE: u32 = 256 << 10;
/// `SKB_TRUESIZE(0)`, which Linux charges for each queued packet.
const PACKET_OVERHEAD: usize = 576;

/// Written from the specification, not shared with the device.
#[repr(C, packed)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Header {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub len: u32,
    pub socket_type: u16,
    pub operation: u16,
    pub flags: u32,
    pub buffer_size: u32,
    pub forwarded: u32,
}

#[derive(Default)]
pub struct Socket {
    /// Every packet that came, other than data.
    pub operations: Vec<u16>,
    pub host_shutdown: u32,
    pub unread: VecDeque<Vec<u8>>,
    received: u32,
    forwarded: u32,
    sent: u32,
    host_buffer_size: u32,
    host_forwarded: u32,
}

pub struct Guest {
    pub driver: Driver<Vsock>,
    /// By the host's port.
    pub sockets: BTreeMap<u32, Socket>,
    /// The operation and the host's port of every packet that came, other than data and credit.
    pub history: Vec<(u16, u32)>,
    /// The lengths of the descriptors in each receive buffer.
    layout: Vec<usize>,
}

impl Guest {
    pub fn new() -> Self {
        Self::with_buffers(128, &[HEADER_LEN + 4096])
    }

    pub fn with_buffers(count: usize, layout: &[usize]) -> Self {
        let driver = Driver::new(Vsock::new(&saved::Vsock::default()).unwrap());
        let mut guest = Self { driver, sockets: BTreeMap::new(), history: Vec::new(), layout: layout.into() };
        (0..count).for_each(|_| guest.add_buffer());
        guest
    }

    /// The same guest under a new monitor, which has not had a turn yet.
    pub fn restored(self) -> Self {
        let (device, state) = (Vsock::new(&self.driver.device.save()).unwrap(), self.driver.transport.save());
        Self { driver: self.driver.restored(device, &state), history: Vec::new(), ..self }
    }

    pub fn add_buffer(&mut self) {
        self.driver.add_indirect(RECEIVE, &self.layout.iter().map(|&len| Writable(len)).collect::<Vec<_>>());
    }

    /// Hands the device a socket and gives it a turn, as the monitor does. The other end never blocks.
    pub fn dial(&mut self) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        self.driver.device.connect(PORT, theirs.into()).unwrap();
        self.driver.turn().unwrap();
        ours
    }

    /// The host's port in the latest request.
    pub fn requested(&mut self) -> u32 {
        self.run();
        self.history.iter().rfind(|(operation, _)| *operation == REQUEST).expect("a request came").1
    }

    /// An open connection: the host's end and the host's port.
    pub fn connect(&mut self) -> (UnixStream, u32) {
        let host = self.dial();
        let port = self.requested();
        self.send(port, RESPONSE, 0);
        (host, port)
    }

    pub fn header(&mut self, port: u32, operation: u16) -> Header {
        Header {
            source_cid: 3,
            destination_cid: 2,
            source_port: PORT,
            destination_port: port,
            socket_type: 1,
            operation,
            buffer_size: BUFFER_SIZE,
            forwarded: self.sockets.entry(port).or_default().forwarded,
            ..Header::default()
        }
    }

    /// Queues a packet, with its payload in parts of 4,000 bytes that the header does not share.
    pub fn queue(&mut self, header: Header, payload: &[u8]) {
        let header = Header { len: payload.len().try_into().unwrap(), ..header };
        let parts: Vec<_> = [header.as_bytes()].into_iter().chain(payload.chunks(4000)).map(Readable).collect();
        self.driver.add(TRANSMIT, &parts);
    }

    pub fn send(&mut self, port: u32, operation: u16, flags: u32) {
        let header = Header { flags, ..self.header(port, operation) };
        self.queue(header, &[]);
        self.run();
    }

    /// How many bytes the guest may still send.
    pub fn credit(&self, port: u32) -> usize {
        let socket = &self.sockets[&port];
        socket.host_buffer_size.min(BUFFER_SIZE).saturating_sub(socket.sent.wrapping_sub(socket.host_forwarded))
            as usize
    }

    /// Sends one packet with as much of `bytes` as the credit allows, and returns how much that was.
    pub fn write(&mut self, port: u32, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.credit(port));
        if len > 0 {
            let header = self.header(port, DATA);
            self.queue(header, &bytes[..len]);
            let socket = self.sockets.get_mut(&port).unwrap();
            socket.sent = socket.sent.wrapping_add(len.try_into().unwrap());
        }
        self.run();
        len
    }

    /// Takes all that has come, and tells the host.
    pub fn read(&mut self, port: u32) -> Vec<u8> {
        self.run();
        let socket = self.sockets.get_mut(&port).unwrap();
        let bytes = std::mem::take(&mut socket.unread).make_contiguous().concat();
        socket.forwarded = socket.received;
        if !bytes.is_empty() && !self.was_reset(port) {
            self.send(port, CREDIT_UPDATE, 0);
        }
        bytes
    }

    pub fn was_reset(&self, port: u32) -> bool {
        self.sockets[&port].operations.contains(&RESET)
    }

    /// Runs until both sides are idle. The guest looks at its queues only when it is interrupted.
    pub fn run(&mut self) {
        self.driver.run().unwrap();
        while self.driver.interrupted() {
            while self.driver.take(TRANSMIT).is_some() {}
            while let Some(used) = self.driver.take(RECEIVE) {
                self.take_packet(&used.bytes[..used.len]);
                self.add_buffer();
            }
            self.driver.run().unwrap();
        }
    }

    fn take_packet(&mut self, bytes: &[u8]) {
        let (header, payload) = Header::read_from_prefix(bytes).unwrap();
        let Header { source_cid, destination_cid, source_port, len, socket_type, operation, .. } = header;
        assert_eq!((source_cid, destination_cid, socket_type, len as usize), (2, 3, 1, payload.len()));
        let socket = self.sockets.entry(source_port).or_default();
        (socket.host_buffer_size, socket.host_forwarded) = (header.buffer_size, header.forwarded);
        if operation == DATA {
            socket.received = socket.received.wrapping_add(len);
            socket.unread.push_back(payload.into());
            assert!(len <= 64 << 10, "a packet is too long");
            assert!(socket.received.wrapping_sub(socket.forwarded) <= BUFFER_SIZE, "data came without credit");
            assert!(socket.unread.len() * PACKET_OVERHEAD <= BUFFER_SIZE as usize, "too many packets are queued");
            assert!(socket.host_shutdown & NO_SEND == 0 && !socket.operations.contains(&RESET), "data after the end");
            return;
        }
        socket.operations.push(operation);
        if operation == SHUTDOWN {
            socket.host_shutdown |= header.flags;
        }
        if operation != CREDIT_UPDATE {
            self.history.push((operation, source_port));
        }
    }
}
