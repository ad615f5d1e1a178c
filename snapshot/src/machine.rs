//! The state of vCPUs, interrupt controllers, clock and devices.
//!
//! Fields of bytes hold the structure that the named KVM call takes, whose layout Linux never changes.

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::{Mount, Result, malformed};

/// The version of the devices' addresses, interrupt lines, features and queues.
///
/// Layout 2 only adds the slots for mounts and the discarding of blocks, so a guest of layout 1 runs on it.
pub const DEVICE_LAYOUT: u32 = 2;

/// The devices that every guest has: the image, the scratch disk and vsock.
pub const FIXED_DEVICES: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Machine {
    #[n(0)]
    pub device_layout: u32,
    #[n(1)]
    pub cpu: CpuModel,
    #[n(2)]
    pub vcpus: Vec<Vcpu>,
    /// `KVM_SET_IRQCHIP`, for the two PICs and the I/O APIC.
    #[n(3)]
    pub irqchips: [ByteVec; 3],
    /// The guest's kvm-clock, in nanoseconds.
    #[n(4)]
    pub clock_ns: u64,
    /// The divisor's low and high byte, then IER, IIR, LCR, LSR, MCR, MSR and the scratch register.
    #[n(5)]
    pub serial: [u8; 9],
    /// The [`FIXED_DEVICES`], and then a disk for each mount.
    #[n(6)]
    pub transports: Vec<Transport>,
    #[n(7)]
    pub vsock: Vsock,
}

/// What the guest believes of its CPU. A host replays all of it or refuses the snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CpuModel {
    /// Vendor, features, address width and XSAVE layout, as the first vCPU sees them.
    #[n(0)]
    pub cpuid: Vec<CpuidLeaf>,
    #[n(1)]
    pub feature_msrs: Vec<Msr>,
    #[n(2)]
    pub tsc_khz: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CpuidLeaf {
    #[n(0)]
    pub function: u32,
    /// Absent where the leaf ignores ECX.
    #[n(1)]
    pub index: Option<u32>,
    /// EAX, EBX, ECX and EDX.
    #[n(2)]
    pub registers: [u32; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Msr {
    #[n(0)]
    pub index: u32,
    #[n(1)]
    pub value: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Vcpu {
    /// `KVM_SET_REGS`
    #[n(0)]
    pub regs: ByteVec,
    /// `KVM_SET_SREGS`
    #[n(1)]
    pub sregs: ByteVec,
    /// `KVM_SET_XCRS`
    #[n(2)]
    pub xcrs: ByteVec,
    /// `KVM_SET_XSAVE`
    #[n(3)]
    pub xsave: ByteVec,
    /// `KVM_SET_DEBUGREGS`
    #[n(4)]
    pub debug_regs: ByteVec,
    /// `KVM_SET_LAPIC`
    #[n(5)]
    pub lapic: ByteVec,
    /// `KVM_SET_VCPU_EVENTS`
    #[n(6)]
    pub events: ByteVec,
    #[n(7)]
    pub mp_state: u32,
    #[n(8)]
    pub msrs: Vec<Msr>,
    #[n(9)]
    pub tsc: u64,
    #[n(10)]
    pub tsc_deadline: u64,
}

/// The registers of one virtio device on MMIO.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Transport {
    #[n(0)]
    pub status: u32,
    #[n(1)]
    pub driver_features: u64,
    #[n(2)]
    pub device_features_select: u32,
    #[n(3)]
    pub driver_features_select: u32,
    #[n(4)]
    pub queue_select: u32,
    #[n(5)]
    pub interrupt_status: u32,
    #[n(6)]
    pub queues: Vec<Queue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Queue {
    #[n(0)]
    pub size: u16,
    #[n(1)]
    pub ready: bool,
    #[n(2)]
    pub descriptors: u64,
    #[n(3)]
    pub available: u64,
    #[n(4)]
    pub used: u64,
    #[n(5)]
    pub next_available: u16,
    #[n(6)]
    pub next_used: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Vsock {
    /// Where the search for a free host port goes on, so that new connections never meet old ones.
    #[n(0)]
    pub next_port: u32,
    /// The host and guest port of each connection that the guest may think open. A restore resets them.
    #[n(1)]
    pub connections: Vec<(u32, u32)>,
}

impl Machine {
    pub fn to_bytes(&self) -> ByteVec {
        minicbor::to_vec(self).expect("a Vec accepts every write").into()
    }

    /// Decodes the shape of the state. Its values are for the monitor and KVM to check.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let machine: Self = minicbor::decode(bytes).or_else(|error| malformed(format!("machine state: {error}")))?;
        let mounts = match machine.device_layout {
            1 => 0,
            DEVICE_LAYOUT => Mount::MAX,
            other => {
                return malformed(format!("its devices have layout {other}, and this cinderbox has {DEVICE_LAYOUT}"));
            }
        };
        match machine.transports.len().checked_sub(FIXED_DEVICES.into()) {
            Some(more) if more <= mounts.into() => Ok(machine),
            _ => malformed(format!("it has {} devices", machine.transports.len())),
        }
    }
}
