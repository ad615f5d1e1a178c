//! The whole machine: putting it together from a kernel or a snapshot.

mod save;

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use cinderbox_snapshot::machine::{self as saved, CpuModel};
use cinderbox_snapshot::{Contents, Mount, Runs, Shape, Space, WorkingSet};
use kvm_ioctls::{Kvm, VcpuFd};

pub use self::save::CopyAhead;
use crate::bus::Bus;
use crate::control::{Launch, Origin, Paging};
use crate::cpu::{self, Paused, Vcpus};
use crate::error::{Cause, Context, Result};
use crate::fault_around::FaultAround;
use crate::layout::{self, Slot};
use crate::memory::Memory;
use crate::pagemap::{Backing, Pagemap};
use crate::prefault::Prefault;
use crate::reclaim::Reclaimer;
use crate::serial::Serial;
use crate::virtio::{Block, Image, QUEUE_NOTIFY, Scratch, Transport, Vsock};
use crate::vm::Vm;
use crate::{boot, measure};

pub struct Machine {
    shape: Shape,
    model: CpuModel,
    vm: Vm,
    memory: Memory,
    /// What a save compares memory and disk with. Memory is mapped from it.
    base: Contents,
    /// Whether the disk's blocks that were last sent have been stored.
    base_has_sent_blocks: bool,
    /// From the start of a copy ahead until the save. What it sent counts on the pages staying private.
    has_copied_ahead: bool,
    keeps_scratch: bool,
    pagemap: Arc<Pagemap>,
    pub bus: &'static Bus,
    image: Block<Image>,
    scratch: Block<Scratch>,
    pub vsock: Vsock,
    mounts: Vec<Block<Image>>,
}

impl Machine {
    /// Builds the machine that `launch` describes. Its vCPUs run once `Paused` is dropped.
    pub fn new(
        Launch { shape, origin, cpu_baseline, mounts: mount_count, keeps_scratch, .. }: Launch,
        kvm: &Kvm,
        mut files: impl Iterator<Item = OwnedFd>,
        pagemap: Pagemap,
        fault_around: Option<FaultAround>,
    ) -> Result<(Self, Vcpus, ManuallyDrop<Paused<'static>>)> {
        shape.check().blame(Cause::State, "build the machine")?;
        let (image, private) = (next_file(&mut files)?, next_file(&mut files)?);
        let mut mounts = Vec::new();
        for _ in 0..mount_count {
            mounts.push(Block::new(Image::new(next_file(&mut files)?).host("open a mount")?));
        }
        let mut memory = Memory::new(shape.memory)?;
        memory.prefer_huge_pages();

        let trusts_tsc = matches!(origin, Origin::Boot { trusts_tsc: true, .. });
        let (mut saved, mut paging, mut command_line) = (None, None, String::new());
        let (mut mount_slots, mut new_mounts) = (0, 0..0);
        let tables = match origin {
            Origin::Boot { command_line: line, mount_slots: slots, disk, .. } => {
                (command_line, mount_slots) = (line, slots);
                disk
            }
            Origin::Restore { base, machine, paging: how, saved_mounts } => {
                new_mounts = saved_mounts..mount_count;
                saved = Some(saved::Machine::from_bytes(&machine).map_err(|error| Cause::State.error(error))?);
                paging = Some(how);
                base
            }
        };
        let base = tables.with_files(shape, &mut files).map_err(|error| Cause::State.error(error))?;
        let vm = Vm::new(kvm, &memory)?;
        measure::step("create the VM");
        let image = Block::new(Image::new(image).host("open the image")?);
        let scratch = Block::new(Scratch::new(shape.disk, base.clone(), private).recoverable(keeps_scratch));
        let vsock = Vsock::new(&saved.as_ref().map(|saved| saved.vsock.clone()).unwrap_or_default());
        let vsock = vsock.host("create the vsock device")?;
        let transport = |slot: Slot, identity| -> Result<Transport> {
            Ok(Transport::new(identity, vm.interrupt(slot.irq())?, vm.doorbell(slot.address() + QUEUE_NOTIFY)?))
        };
        let mut transports = vec![
            transport(Slot::Image, image.identity())?,
            transport(Slot::Scratch, scratch.identity())?,
            transport(Slot::Vsock, vsock.identity())?,
        ];
        for (index, mount) in (0..).zip(&mounts) {
            transports.push(transport(Slot::Mount(index), mount.identity())?);
        }
        measure::step("devices");

        // From Linux 6.18, the first vCPU may have to wait for a grace period that the devices began. It passes here.
        let (mut entry, mut ahead) = (0, Prefault::new(&vm));
        if let Some(Paging::Ahead(set) | Paging::Learning(set)) = &paging {
            ahead.fill(&mut memory, &pagemap, &base, set, fault_around)?;
        } else if let Some(Paging::Recording) = paging {
            memory.map_base(&base, |_| false).host("map the snapshot's memory")?;
            memory.stop_fault_around(&base)?;
        } else {
            let (kernel, initramfs) = (next_file(&mut files)?, next_file(&mut files)?);
            entry = boot::load(memory.guest(), shape, kernel, initramfs, &command_line, mount_slots)?;
            measure::step("load the kernel");
        }

        let vcpus = (0..shape.cpus).map(|id| vm.0.create_vcpu(id.into()).host("create a vCPU"));
        let vcpus = vcpus.collect::<Result<Vec<_>>>()?;
        measure::open_counters(&vcpus);
        measure::step("create the vCPUs");
        let host = cpu::model::of_host(kvm, &vcpus[0], shape.cpus)?;
        let model = match (&saved, cpu_baseline) {
            (Some(saved), _) => cpu::model::admit(kvm, saved, &host, shape.cpus, cpu_baseline.is_some())?,
            (None, Some(level)) => cpu::model::at_baseline(&host, level, shape.memory)?,
            (None, None) if trusts_tsc => host.clone(),
            (None, None) => cpu::model::without_invariant_tsc(&host),
        };
        (0..).zip(&vcpus).try_for_each(|(id, vcpu)| cpu::model::apply(kvm, vcpu, id, &model, &host))?;
        measure::step("CPU model");

        let serial_interrupt = vm.interrupt(layout::SERIAL_IRQ)?;
        let serial = if let Some(saved) = &saved {
            restore(&vm, &vcpus, &transports, saved)?;
            Serial::restore(serial_interrupt, saved.serial)?
        } else {
            vcpus.iter().try_for_each(|vcpu| cpu::model::power_on(vcpu, &model))?;
            boot::enter_at(&vcpus[0], entry)?;
            Serial::new(serial_interrupt)
        };
        measure::step("machine state");
        ahead.map_into_guest(&vcpus[0]);
        measure::step("pre-fault");

        let pagemap = Arc::new(pagemap);
        let reclaimer = Reclaimer::new(memory.guest().clone(), Arc::clone(&pagemap), base.table(Space::Memory).clone());
        let bus = Box::leak(Box::new(Bus {
            serial: serial.into(),
            reclaimer: Mutex::new(reclaimer),
            is_drowsy: false.into(),
            transports,
        }));
        new_mounts.for_each(|index| bus.transport(Slot::Mount(index)).announce_new_config());
        let (vcpus, paused) = Vcpus::spawn(vcpus, bus)?;
        Ok((
            Self {
                shape,
                model,
                vm,
                memory,
                base,
                base_has_sent_blocks: false,
                has_copied_ahead: false,
                keeps_scratch,
                pagemap,
                bus,
                image,
                scratch,
                vsock,
                mounts,
            },
            vcpus,
            paused,
        ))
    }

    /// Those that have a device.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        Slot::all(Mount::MAX).take(self.bus.transports.len())
    }

    /// Gives a device its turn.
    pub fn serve(&mut self, slot: Slot) -> Result<()> {
        let result = self.bus.transport(slot).serve(self.memory.guest(), |queues| match slot {
            Slot::Image => self.image.serve(queues),
            Slot::Scratch => self.scratch.serve(queues),
            Slot::Vsock => self.vsock.serve(queues),
            Slot::Mount(index) => self.mounts[usize::from(index)].serve(queues),
        });
        result.map_err(|violation| Cause::Guest.error(format!("device error on {slot:?}: {violation}")))
    }

    /// Lets the scratch disk go on after it found the host's disk full, from its next turn.
    pub fn retry(&mut self) {
        self.scratch.stalled = false;
        let _ = self.bus.transport(Slot::Scratch).doorbell().write(1);
    }

    pub fn touched(&self) -> Result<WorkingSet> {
        let runs = |backing: Backing| -> Result<Runs> {
            let found = self.pagemap.find(self.memory.addresses(), backing).host("find the touched pages")?;
            Ok(found.into_iter().collect())
        };
        Ok(WorkingSet { program: String::new(), read: runs(Backing::File)?, written: runs(Backing::Private)? })
    }
}

fn next_file(files: &mut impl Iterator<Item = OwnedFd>) -> Result<File> {
    // Linux drops the descriptors for which a receiver has no room.
    files.next().map(File::from).ok_or(std::io::Error::from_raw_os_error(libc::EMFILE)).host("receive a file")
}

fn restore(vm: &Vm, vcpus: &[VcpuFd], transports: &[Transport], saved: &saved::Machine) -> Result<()> {
    if saved.vcpus.len() != vcpus.len() {
        return Err(Cause::State.error("it holds the wrong number of vCPUs"));
    }
    if saved.transports.len() > transports.len() {
        return Err(Cause::State.error("it has more disks than mounts"));
    }
    // They were read one after another, and none may go back.
    let tsc = saved.vcpus.iter().map(|vcpu| vcpu.tsc).max().unwrap_or(0);
    vcpus.iter().zip(&saved.vcpus).try_for_each(|(vcpu, state)| cpu::state::restore(vcpu, state, tsc))?;
    vm.set_clock_ns(saved.clock_ns)?;
    // After the local APICs, to which it hands what was pending.
    vm.restore_irqchips(&saved.irqchips)?;
    transports.iter().zip(&saved.transports).try_for_each(|(transport, state)| transport.restore(state))
}
