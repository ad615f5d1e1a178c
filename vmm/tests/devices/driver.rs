//! A virtio driver and the monitor's event loop in one thread. It uses no test crate, so a fuzzer can include it.
//!
//! A device gets a turn only when the monitor would give it one, and the driver rings only when the device asks
//! for that, so a lost wake-up shows as work left undone.

use std::collections::VecDeque;

use cinderbox_snapshot::machine as saved;
use cinderbox_vmm::virtio::{Block, Disk, Identity, Queues, Transport, Violation, Vsock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use zerocopy::{Immutable, IntoBytes};

pub const QUEUE_SIZE: u16 = 256;
pub const VERSION_1: u64 = 1 << 32;
pub const EVENT_IDX: u64 = 1 << 29;
/// Device status.
pub const FOUND: u32 = 3;
pub const DRIVER_OK: u32 = 4;
pub const FEATURES_OK: u32 = 8;
/// Descriptor flags.
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

/// Memory lies above 4 GiB, so that both halves of every address matter.
pub const MEMORY_START: u64 = 1 << 32;
pub const MEMORY_END: u64 = MEMORY_START + 3 * AREA;
/// Each queue has an area, with these offsets into it.
const AREA: u64 = 8 << 20;
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const BUFFERS: u64 = 0x3000;

pub trait Device {
    fn identity(&self) -> Identity;
    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation>;
    /// Whether something on the host's side calls for a turn.
    fn wake(&mut self) -> bool;
}

impl<D: Disk> Device for Block<D> {
    fn identity(&self) -> Identity {
        self.identity()
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        self.serve(queues)
    }

    fn wake(&mut self) -> bool {
        false
    }
}

impl Device for Vsock {
    fn identity(&self) -> Identity {
        self.identity()
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        self.serve(queues)
    }

    fn wake(&mut self) -> bool {
        let ready = poll(&mut [PollFd::new(&self.sockets(), PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        if ready {
            self.poll_sockets();
        }
        ready
    }
}

/// One buffer of a chain.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Readable(&'a [u8]),
    Writable(usize),
}

#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

/// A chain that came back.
pub struct Used {
    /// How many bytes the device says it wrote.
    pub len: usize,
    /// All of the writable buffers.
    pub bytes: Vec<u8>,
}

/// Devices return chains in order, so descriptors and buffers are simply used in rotation.
#[derive(Clone, Default)]
struct Ring {
    area: u64,
    next_descriptor: u16,
    next_buffer: u64,
    available: u16,
    used: u16,
    /// The head and the buffers of each chain that the device holds.
    lent: VecDeque<(u16, Vec<Descriptor>)>,
}

pub struct Driver<D> {
    pub device: D,
    pub transport: Transport,
    pub memory: GuestMemoryMmap,
    interrupt: EventFd,
    features: u64,
    rings: Vec<Ring>,
}

impl<D: Device> Driver<D> {
    /// A device as it is at power-on.
    pub fn untouched(device: D) -> Self {
        let region = (GuestAddress(MEMORY_START), usize::try_from(MEMORY_END - MEMORY_START).unwrap());
        let [interrupt, doorbell] = [(); 2].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        let transport = Transport::new(device.identity(), interrupt.try_clone().unwrap(), doorbell);
        let memory = GuestMemoryMmap::from_ranges(&[region]).unwrap();
        Self { device, transport, memory, interrupt, features: 0, rings: Vec::new() }
    }

    /// A running device, with every feature that it offers.
    pub fn new(device: D) -> Self {
        let mut driver = Self::untouched(device);
        driver.configure(driver.offered_features());
        driver.start();
        driver
    }

    /// The same guest, under a new monitor that has `device` and restores `state`.
    pub fn restored(self, device: D, state: &saved::Transport) -> Self {
        let driver =
            Self { memory: self.memory, features: self.features, rings: self.rings, ..Self::untouched(device) };
        driver.transport.restore(state).unwrap();
        driver
    }

    pub fn get(&self, register: u32) -> u32 {
        u32::from_le_bytes(self.get_bytes(register))
    }

    pub fn get_bytes<const N: usize>(&self, offset: u32) -> [u8; N] {
        let mut bytes = [0xee; N];
        self.transport.read(offset.into(), &mut bytes);
        bytes
    }

    pub fn set(&self, register: u32, value: u32) {
        self.transport.write(register.into(), &value.to_le_bytes());
    }

    pub fn offered_features(&self) -> u64 {
        let half = |select: u32| {
            self.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, select);
            u64::from(self.get(VIRTIO_MMIO_DEVICE_FEATURES))
        };
        half(0) | half(1) << 32
    }

    /// Resets the device, asks for `features` and sets up every queue.
    pub fn configure(&mut self, features: u64) {
        let halves = |value: u64| -> [u32; 2] { zerocopy::transmute!(value) };
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.set(VIRTIO_MMIO_STATUS, FOUND);
        for (select, half) in (0..).zip(halves(features)) {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, select);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, half);
        }
        self.set(VIRTIO_MMIO_STATUS, FOUND | FEATURES_OK);
        (self.features, self.rings) = (features, Vec::new());
        for queue in 0.. {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            if self.get(VIRTIO_MMIO_QUEUE_NUM_MAX) == 0 {
                break;
            }
            let area = MEMORY_START + u64::from(queue) * AREA;
            self.store(area, &[0u8; 0x3000]);
            self.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            let registers = [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
            for (register, offset) in registers.into_iter().zip([0, AVAILABLE, USED]) {
                let [low, high] = halves(area + offset);
                self.set(register, low);
                self.set(register + 4, high);
            }
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
            self.rings.push(Ring { area, next_buffer: BUFFERS, ..Ring::default() });
        }
        self.set(VIRTIO_MMIO_QUEUE_SEL, 0);
    }

    pub fn start(&self) {
        self.set(VIRTIO_MMIO_STATUS, FOUND | FEATURES_OK | DRIVER_OK);
    }

    /// Offers `parts` as one chain.
    pub fn add(&mut self, queue: usize, parts: &[Part<'_>]) {
        let chain = self.describe(queue, parts);
        self.add_descriptors(queue, &chain);
    }

    /// Offers `parts` through a table of their own.
    pub fn add_indirect(&mut self, queue: usize, parts: &[Part<'_>]) {
        let chain = self.describe(queue, parts);
        let table = self.describe(queue, &[Part::Readable(chain.as_bytes())])[0];
        self.lend(queue, &[Descriptor { flags: INDIRECT, ..table }], chain);
    }

    /// Offers `chain`, however wrong it is. Each `next` counts from the chain's head.
    pub fn add_descriptors(&mut self, queue: usize, chain: &[Descriptor]) {
        self.lend(queue, chain, chain.to_vec());
    }

    /// Puts `parts` into memory, apart and at odd addresses, and links them.
    pub fn describe(&mut self, queue: usize, parts: &[Part<'_>]) -> Vec<Descriptor> {
        let mut chain = Vec::new();
        for (next, part) in (1..).zip(parts) {
            let (bytes, flags) = match *part {
                Part::Readable(bytes) => (bytes, 0),
                Part::Writable(len) => (&vec![0xee; len][..], WRITE),
            };
            let ring = &mut self.rings[queue];
            let offset = if ring.next_buffer + bytes.len() as u64 >= AREA { BUFFERS } else { ring.next_buffer } | 1;
            ring.next_buffer = offset + bytes.len() as u64 + 1;
            let address = ring.area + offset;
            self.store(address, bytes);
            let flags = if usize::from(next) < parts.len() { flags | NEXT } else { flags };
            chain.push(Descriptor { address, len: bytes.len().try_into().unwrap(), flags, next });
        }
        chain
    }

    fn lend(&mut self, queue: usize, chain: &[Descriptor], buffers: Vec<Descriptor>) {
        let Ring { area, next_descriptor: head, available, .. } = self.rings[queue];
        let index = |step: u16| head.wrapping_add(step) % QUEUE_SIZE;
        for (step, descriptor) in (0..).zip(chain) {
            self.store(area + 16 * u64::from(index(step)), &Descriptor { next: index(descriptor.next), ..*descriptor });
        }
        self.store(area + AVAILABLE + 4 + 2 * u64::from(available % QUEUE_SIZE), &head);
        self.rings[queue].next_descriptor = index(chain.len().try_into().unwrap());
        self.rings[queue].lent.push_back((head, buffers));
        self.publish(queue, 1);
    }

    /// Moves the available index on by `count`, and rings if the device wants to hear of that.
    pub fn publish(&mut self, queue: usize, count: u16) {
        let Ring { area, available: old, .. } = self.rings[queue];
        self.rings[queue].available = old.wrapping_add(count);
        self.store(area + AVAILABLE + 2, &old.wrapping_add(count));
        let wanted = match self.features & EVENT_IDX {
            0 => self.load(area + USED) & 1 == 0,
            _ => self.load(area + USED + 4 + 8 * u64::from(QUEUE_SIZE)).wrapping_sub(old) < count,
        };
        if wanted {
            self.set(VIRTIO_MMIO_QUEUE_NOTIFY, queue.try_into().unwrap());
        }
    }

    /// The next chain that came back. If there is none, the driver asks for an interrupt at the next.
    pub fn take(&mut self, queue: usize) -> Option<Used> {
        let Ring { area, used, .. } = self.rings[queue];
        if self.load(area + USED + 2) == used {
            self.store(area + AVAILABLE + 4 + 2 * u64::from(QUEUE_SIZE), &used);
            return None;
        }
        let entry = GuestAddress(area + USED + 4 + 8 * u64::from(used % QUEUE_SIZE));
        let [head, len]: [u32; 2] = self.memory.read_obj(entry).unwrap();
        self.rings[queue].used = used.wrapping_add(1);
        let (lent, buffers) = self.rings[queue].lent.pop_front().expect("the device returns only what it was lent");
        assert_eq!(head, u32::from(lent), "chains come back in order");
        let mut bytes = Vec::new();
        for buffer in buffers.iter().filter(|buffer| buffer.flags & WRITE != 0) {
            let mut part = vec![0; buffer.len as usize];
            self.memory.read_slice(&mut part, GuestAddress(buffer.address)).unwrap();
            bytes.append(&mut part);
        }
        Some(Used { len: len as usize, bytes })
    }

    /// Gives the device one turn, asked for or not.
    pub fn turn(&mut self) -> Result<(), Violation> {
        self.transport.serve(&self.memory, |queues| self.device.serve(queues))
    }

    /// Gives the device turns for as long as something calls for one.
    pub fn run(&mut self) -> Result<(), Violation> {
        for _ in 0..10_000 {
            let (rung, woken) = (self.transport.doorbell().read().is_ok(), self.device.wake());
            if !rung && !woken {
                return Ok(());
            }
            self.turn()?;
        }
        panic!("the device keeps waking itself");
    }

    /// Whether an interrupt has come with a reason that the driver can see. It is acknowledged.
    pub fn interrupted(&self) -> bool {
        let status = if self.interrupt.read().is_ok() { self.get(VIRTIO_MMIO_INTERRUPT_STATUS) } else { 0 };
        self.set(VIRTIO_MMIO_INTERRUPT_ACK, status);
        status & VIRTIO_MMIO_INT_VRING != 0
    }

    fn store(&self, address: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        self.memory.write_slice(value.as_bytes(), GuestAddress(address)).unwrap();
    }

    fn load(&self, address: u64) -> u16 {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }
}
