//! Where things are in the guest's physical address space. A change here is a new `DEVICE_LAYOUT`.

use std::ops::Range;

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
}

impl Slot {
    pub const ALL: [Self; 3] = [Self::Image, Self::Scratch, Self::Vsock];

    pub fn address(self) -> u64 {
        VIRTIO + self as u64 * VIRTIO_SIZE
    }

    pub fn irq(self) -> u8 {
        SERIAL_IRQ + 1 + self as u8
    }

    /// The device at `address`, and the offset into its registers.
    pub fn at(address: u64) -> Option<(Self, u64)> {
        let offset = address.checked_sub(VIRTIO)?;
        Some((*Self::ALL.get(crate::to_usize(offset / VIRTIO_SIZE))?, offset % VIRTIO_SIZE))
    }
}

/// The part of the kernel's command line that tells it where the devices are.
pub fn device_arguments() -> String {
    Slot::ALL.map(|slot| format!("virtio_mmio.device=4K@{:#x}:{}", slot.address(), slot.irq())).join(" ")
}

/// The guest-physical ranges of `bytes`, a range of offsets into memory: the parts below and above the hole.
pub fn physical(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let shift = HOLE.end - HOLE.start;
    let below = bytes.start..bytes.end.min(HOLE.start);
    let above = bytes.start.max(HOLE.start) + shift..bytes.end + shift;
    [below, above].into_iter().filter(|range| !range.is_empty())
}
