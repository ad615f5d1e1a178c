//! The registers of virtio over MMIO (section 4.2 of the specification).

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use cinderbox_snapshot::machine as saved;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use super::queues::{QUEUE_SIZE, Queues, Violation};
use crate::error::{Cause, Context, Result};
use crate::lock;

/// The offset of the register to which the guest writes when a queue has work.
pub const QUEUE_NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const MMIO_VERSION: u32 = 2;
const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;

/// What a device tells the driver about itself. None of it changes while a monitor runs.
pub struct Identity {
    pub(super) device_id: u32,
    pub(super) features: u64,
    pub(super) queues: usize,
    pub(super) config: Vec<u8>,
}

pub struct Transport {
    identity: Identity,
    /// Outside the lock, so that the guest's interrupt handler never waits for a device's turn to end.
    interrupt_status: AtomicU32,
    interrupt: EventFd,
    doorbell: EventFd,
    registers: Mutex<Registers>,
}

#[derive(Default)]
struct Registers {
    status: u32,
    driver_features: u64,
    device_features_select: u32,
    driver_features_select: u32,
    queue_select: u32,
    queues: Vec<Queue>,
}

impl Registers {
    fn new(queues: usize) -> Self {
        let queues = (0..queues).map(|_| Queue::new(QUEUE_SIZE).expect("the size is a power of two")).collect();
        Self { queues, ..Self::default() }
    }

    fn selected_queue(&mut self) -> Option<&mut Queue> {
        self.queues.get_mut(self.queue_select as usize)
    }
}

impl Transport {
    pub fn new(mut identity: Identity, interrupt: EventFd, doorbell: EventFd) -> Self {
        identity.features |= VERSION_1 | EVENT_IDX;
        let registers = Mutex::new(Registers::new(identity.queues));
        Self { identity, interrupt_status: AtomicU32::new(0), interrupt, doorbell, registers }
    }

    /// Signalled when the device should have a turn.
    pub fn doorbell(&self) -> &EventFd {
        &self.doorbell
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            data.iter_mut().zip(self.identity.config.iter().skip(start as usize)).for_each(|(to, from)| *to = *from);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.read_register(offset).to_le_bytes());
        }
    }

    fn read_register(&self, offset: u32) -> u32 {
        let registers = || lock(&self.registers);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => MMIO_VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.identity.device_id,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let halves: [u32; 2] = zerocopy::transmute!(self.identity.features);
                halves.get(registers().device_features_select as usize).copied().unwrap_or(0)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => registers().selected_queue().map_or(0, |_| QUEUE_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => registers().selected_queue().is_some_and(|queue| queue.ready()).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(Ordering::SeqCst),
            VIRTIO_MMIO_STATUS => registers().status,
            // The length and address of a shared memory region that does not exist.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// A write that the specification forbids at that moment is ignored.
    pub fn write(&self, offset: u64, data: &[u8]) {
        let (Ok(offset), Ok(value)) = (u32::try_from(offset), data.try_into().map(u32::from_le_bytes)) else { return };
        if offset == VIRTIO_MMIO_INTERRUPT_ACK {
            self.interrupt_status.fetch_and(!value, Ordering::SeqCst);
            return;
        }
        let registers = &mut *lock(&self.registers);
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & FEATURES_OK == 0 => {
                let mut halves: [u32; 2] = zerocopy::transmute!(registers.driver_features);
                if let Some(half) = halves.get_mut(registers.driver_features_select as usize) {
                    *half = value;
                }
                registers.driver_features = zerocopy::transmute!(halves);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.ring(),
            VIRTIO_MMIO_STATUS => self.set_status(registers, value),
            _ => {
                let event_idx = registers.driver_features & EVENT_IDX != 0;
                if let Some(queue) = registers.selected_queue() {
                    configure_queue(queue, offset, value, event_idx);
                }
            }
        }
    }

    fn set_status(&self, registers: &mut Registers, status: u32) {
        if status == 0 {
            *registers = Registers::new(self.identity.queues);
            self.interrupt_status.store(0, Ordering::SeqCst);
            return;
        }
        registers.status |= status;
        if registers.status & FEATURES_OK == 0 || !self.accepts(registers.driver_features) {
            registers.status &= !(FEATURES_OK | DRIVER_OK);
        }
        if registers.status & DRIVER_OK != 0 {
            // The driver may have filled its queues already.
            self.ring();
        }
    }

    fn accepts(&self, features: u64) -> bool {
        features & VERSION_1 != 0 && features & !self.identity.features == 0
    }

    /// Gives the device a turn, if the driver is ready, and then interrupts the guest if it wants that.
    pub fn serve(
        &self,
        memory: &GuestMemoryMmap,
        device: impl FnOnce(&mut Queues<'_>) -> std::result::Result<(), Violation>,
    ) -> std::result::Result<(), Violation> {
        let mut registers = lock(&self.registers);
        if registers.status & DRIVER_OK == 0 {
            return Ok(());
        }
        let mut queues = Queues::new(&mut registers.queues, memory);
        device(&mut queues)?;
        if queues.exhausted() {
            self.ring();
        }
        if queues.wants_interrupt()? {
            self.interrupt_status.fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
            // An eventfd refuses a write only when it is signalled already.
            let _ = self.interrupt.write(1);
        }
        Ok(())
    }

    /// Has a driver that knows the device from before a restore read its configuration again.
    pub fn announce_new_config(&self) {
        if lock(&self.registers).status & DRIVER_OK != 0 {
            self.interrupt_status.fetch_or(VIRTIO_MMIO_INT_CONFIG, Ordering::SeqCst);
            let _ = self.interrupt.write(1);
        }
    }

    fn ring(&self) {
        let _ = self.doorbell.write(1);
    }

    pub fn save(&self) -> saved::Transport {
        let registers = lock(&self.registers);
        let queue = |queue: &Queue| saved::Queue {
            size: queue.size(),
            ready: queue.ready(),
            descriptors: queue.desc_table(),
            available: queue.avail_ring(),
            used: queue.used_ring(),
            next_available: queue.next_avail(),
            next_used: queue.next_used(),
        };
        saved::Transport {
            status: registers.status,
            driver_features: registers.driver_features,
            device_features_select: registers.device_features_select,
            driver_features_select: registers.driver_features_select,
            queue_select: registers.queue_select,
            interrupt_status: self.interrupt_status.load(Ordering::SeqCst),
            queues: registers.queues.iter().map(queue).collect(),
        }
    }

    /// Call it after the interrupt controller is restored. An interrupt or a doorbell may have been on its way
    /// at the save, where no state shows it, so both are raised again.
    pub fn restore(&self, saved: &saved::Transport) -> Result<()> {
        let negotiated = saved.status & (FEATURES_OK | DRIVER_OK) != 0;
        if saved.queues.len() != self.identity.queues || negotiated && !self.accepts(saved.driver_features) {
            return Err(Cause::State.error("a device has the wrong queues or features"));
        }
        let queue = |queue: &saved::Queue| {
            Queue::try_from(QueueState {
                max_size: QUEUE_SIZE,
                next_avail: queue.next_available,
                next_used: queue.next_used,
                event_idx_enabled: saved.driver_features & EVENT_IDX != 0,
                size: queue.size,
                ready: queue.ready,
                desc_table: queue.descriptors,
                avail_ring: queue.available,
                used_ring: queue.used,
            })
            .blame(Cause::State, "restore a queue")
        };
        *lock(&self.registers) = Registers {
            status: saved.status,
            driver_features: saved.driver_features,
            device_features_select: saved.device_features_select,
            driver_features_select: saved.driver_features_select,
            queue_select: saved.queue_select,
            queues: saved.queues.iter().map(queue).collect::<Result<_>>()?,
        };
        self.interrupt_status.store(saved.interrupt_status, Ordering::SeqCst);
        if saved.interrupt_status != 0 {
            let _ = self.interrupt.write(1);
        }
        self.ring();
        Ok(())
    }
}

/// A slot without a device has the device ID 0, which a driver passes over in silence. It can be probed again later.
pub fn read_empty_slot(offset: u64, data: &mut [u8]) {
    match (u32::try_from(offset), data.len()) {
        (Ok(VIRTIO_MMIO_MAGIC_VALUE), 4) => data.copy_from_slice(&MAGIC.to_le_bytes()),
        (Ok(VIRTIO_MMIO_VERSION), 4) => data.copy_from_slice(&MMIO_VERSION.to_le_bytes()),
        _ => data.fill(0),
    }
}

fn configure_queue(queue: &mut Queue, offset: u32, value: u32, event_idx: bool) {
    match offset {
        VIRTIO_MMIO_QUEUE_READY => {
            queue.set_event_idx(event_idx);
            queue.set_ready(value == 1);
        }
        _ if queue.ready() => {}
        VIRTIO_MMIO_QUEUE_NUM => queue.set_size(u16::try_from(value).unwrap_or(0)),
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
        _ => {}
    }
}
