//! Where things are in the guest's physical address space. A change here is a new `DEVICE_LAYOUT`.

use std::ops::Range;

use cinderbox_snapshot::Mount;
use cinderbox_snapshot::machine::FIXED_DEVICES;

pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8ff0;
/// Three pages, one for each level down to 2 MiB pages.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// The last KiB of base memory, which is one of the places where Linux looks.
pub const MP_TABLE: u64 = 0x9_fc00;
pub const HIGH_MEMORY: u64 = 0x10_0000;

/// No memory lies here: what does not fit below goes on above.
pub const HOLE: Range<u64> = 3 << 30..4 << 30;
const VIRTIO: u64 = 0xd000_0000;
const VIRTIO_SIZE: u64 = 0x1000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel, just above the page that it takes for its identity map.
pub const TSS: usize = 0xfffb_d000;

pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const SERIAL_IRQ: u8 = 4;

/// The virtio devices, in the order in which the guest finds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Image,
    Scratch,
    Vsock,
    /// It may be empty.
    Mount(u8),
}

impl Slot {
    /// Those of a guest that has `mount_slots`, in order.
    pub fn all(mount_slots: u8) -> impl Iterator<Item = Self> {
        [Self::Image, Self::Scratch, Self::Vsock].into_iter().chain((0..mount_slots).map(Self::Mount))
    }

    pub fn index(self) -> u8 {
        match self {
            Self::Image => 0,
            Self::Scratch => 1,
            Self::Vsock => 2,
            Self::Mount(index) => FIXED_DEVICES + index,
        }
    }

    pub fn with_index(index: u64) -> Option<Self> {
        Self::all(Mount::MAX).nth(crate::to_usize(index))
    }

    pub fn address(self) -> u64 {
        VIRTIO + u64::from(self.index()) * VIRTIO_SIZE
    }

    /// The last mount gets line 15, the last of ISA's.
    pub fn irq(self) -> u8 {
        SERIAL_IRQ + 1 + self.index()
    }

    /// The slot at `address`, and the offset into its registers.
    pub fn at(address: u64) -> Option<(Self, u64)> {
        let offset = address.checked_sub(VIRTIO)?;
        Some((Self::with_index(offset / VIRTIO_SIZE)?, offset % VIRTIO_SIZE))
    }
}

/// The part of the kernel's command line that tells it where the devices are.
pub fn device_arguments(mount_slots: u8) -> String {
    let argument = |slot: Slot| format!("virtio_mmio.device=4K@{:#x}:{}", slot.address(), slot.irq());
    Slot::all(mount_slots).map(argument).collect::<Vec<_>>().join(" ")
}

/// The guest-physical ranges of `bytes`, a range of offsets into memory: the parts below and above the hole.
pub fn physical(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let shift = HOLE.end - HOLE.start;
    let below = bytes.start..bytes.end.min(HOLE.start);
    let above = bytes.start.max(HOLE.start) + shift..bytes.end + shift;
    [below, above].into_iter().filter(|range| !range.is_empty())
}
