//! KVM's virtual machine: memory slots, interrupt controllers, the clock, and the wires to the devices.

use kvm_bindings::{kvm_clock_data, kvm_irqchip, kvm_userspace_memory_region};
use kvm_ioctls::{Cap, IoEventAddress, Kvm, NoDatamatch, VmFd};
use minicbor::bytes::ByteVec;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::cpu::state;
use crate::error::{Cause, Context, Result};
use crate::layout;
use crate::memory::Memory;

/// The two PICs and the I/O APIC.
const IRQCHIPS: [u32; 3] = [0, 1, 2];

pub struct Vm(pub VmFd);

impl Vm {
    pub fn new(kvm: &Kvm, memory: &Memory) -> Result<Self> {
        for capability in [Cap::ImmediateExit, Cap::TscDeadlineTimer] {
            if !kvm.check_extension(capability) {
                return Err(Cause::Host.error(format!("this host's KVM lacks {capability:?}")));
            }
        }
        // A signal, such as the one that stops a job, interrupts this call.
        let vm = std::iter::repeat_with(|| kvm.create_vm())
            .find(|result| !matches!(result, Err(error) if error.errno() == libc::EINTR))
            .expect("the iterator is endless")
            .host("create a virtual machine")?;

        // Slots come first: after the interrupt controller exists, each waits for a full SRCU grace period.
        for (slot, region) in (0..).zip(memory.guest().iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr().addr() as u64,
            };
            // SAFETY: the regions do not overlap, and stay mapped for as long as the process lives.
            unsafe { vm.set_user_memory_region(slot) }.host("give the guest its memory")?;
        }
        vm.set_tss_address(layout::TSS).host("place the task state segment")?;
        vm.create_irq_chip().host("create the interrupt controller")?;
        Ok(Self(vm))
    }

    /// An eventfd that raises line `irq`.
    pub fn interrupt(&self, irq: u8) -> Result<EventFd> {
        let event = eventfd()?;
        self.0.register_irqfd(&event, irq.into()).host("wire an interrupt")?;
        Ok(event)
    }

    /// An eventfd that a write to `address` signals, without the vCPU leaving the kernel.
    pub fn doorbell(&self, address: u64) -> Result<EventFd> {
        let event = eventfd()?;
        self.0.register_ioevent(&event, &IoEventAddress::Mmio(address), NoDatamatch).host("wire a doorbell")?;
        Ok(event)
    }

    pub fn save_irqchips(&self) -> Result<[ByteVec; 3]> {
        let [first, second, third] = IRQCHIPS.map(|chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            self.0.get_irqchip(&mut chip).host("save the interrupt controller")?;
            Ok(state::bytes(chip))
        });
        Ok([first?, second?, third?])
    }

    pub fn restore_irqchips(&self, saved: &[ByteVec; 3]) -> Result<()> {
        for (chip_id, bytes) in IRQCHIPS.into_iter().zip(saved) {
            let chip = kvm_irqchip { chip_id, ..state::parse(bytes)? };
            self.0.set_irqchip(&chip).blame(Cause::State, "restore the interrupt controller")?;
        }
        Ok(())
    }

    pub fn clock_ns(&self) -> Result<u64> {
        Ok(self.0.get_clock().host("save the clock")?.clock)
    }

    /// The guest's monotonic time goes on from the save. Its agent sets the wall clock.
    pub fn set_clock_ns(&self, clock: u64) -> Result<()> {
        self.0.set_clock(&kvm_clock_data { clock, ..Default::default() }).host("restore the clock")
    }
}

fn eventfd() -> Result<EventFd> {
    EventFd::new(EFD_NONBLOCK).host("create an eventfd")
}
