//! One thread for each vCPU, and pausing them all.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::bus::Bus;
use crate::control::Event;
use crate::error::{Cause, Context, Result};
use crate::seccomp::{self, Stage};
use crate::{lock, measure};

const STACK_SIZE: usize = 256 << 10;
const KICK: libc::c_int = libc::SIGUSR1;

/// The vCPUs and their threads, which live as long as the monitor.
pub struct Vcpus {
    gate: &'static Mutex<()>,
    process: u32,
    threads: Vec<Thread>,
}

/// A thread's id, once it is confined.
type Started = OnceLock<Result<libc::pid_t>>;

struct Thread {
    /// Its thread holds the lock whenever the guest may run.
    vcpu: &'static Mutex<VcpuFd>,
    immediate_exit: &'static AtomicU8,
    id: libc::pid_t,
}

/// While this exists, no vCPU runs.
pub struct Paused<'a> {
    pub vcpus: Vec<MutexGuard<'a, VcpuFd>>,
    _gate: MutexGuard<'a, ()>,
}

impl Vcpus {
    /// Starts the threads. They have confined themselves, and run once `Paused` is dropped.
    pub fn spawn(vcpus: Vec<VcpuFd>, bus: &'static Bus) -> Result<(Self, ManuallyDrop<Paused<'static>>)> {
        extern "C" fn interrupt_kvm_run(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        vmm_sys_util::signal::register_signal_handler(KICK, interrupt_kvm_run).host("handle a signal")?;
        // A blocked signal is inherited from whoever started cinderbox, and would make `pause` wait for ever.
        vmm_sys_util::signal::unblock_signal(KICK).host("unblock a signal")?;

        let gate: &'static Mutex<()> = Box::leak(Box::default());
        // After an error the gate stays shut, so that no vCPU runs in the moment before the monitor exits.
        let mut paused = ManuallyDrop::new(Paused { vcpus: Vec::new(), _gate: lock(gate) });
        let mut starting = Vec::new();
        for (index, mut vcpu) in vcpus.into_iter().enumerate() {
            // SAFETY: the vCPU is leaked, so its `kvm_run` stays mapped, and only this atomic and KVM use the byte.
            let immediate_exit = unsafe { AtomicU8::from_ptr(&raw mut vcpu.get_kvm_run().immediate_exit) };
            let vcpu: &'static Mutex<VcpuFd> = Box::leak(Box::new(Mutex::new(vcpu)));
            paused.vcpus.push(lock(vcpu));
            let started: &'static Started = Box::leak(Box::default());
            let thread = std::thread::Builder::new().name(format!("vcpu{index}")).stack_size(STACK_SIZE);
            let spawned = thread.spawn(move || {
                let id = rustix::thread::gettid().as_raw_pid();
                if index == 0 {
                    measure::step("start a vCPU thread");
                }
                let _ = started.set(seccomp::confine(Stage::Vcpu).map(|()| id));
                loop {
                    // Waiting here keeps this thread from taking its vCPU back before `pause` has it.
                    drop(lock(gate));
                    run_until_kicked(&mut lock(vcpu), index, bus);
                }
            });
            spawned.host("start a vCPU's thread")?;
            starting.push((vcpu, immediate_exit, started));
        }
        let mut threads = Vec::new();
        for (vcpu, immediate_exit, started) in starting {
            threads.push(Thread { vcpu, immediate_exit, id: started.wait().clone()? });
        }
        measure::step("jail: vCPU filter");
        Ok((Self { gate, process: std::process::id(), threads }, paused))
    }

    pub fn pause(&self) -> Paused<'_> {
        let gate = lock(self.gate);
        for thread in &self.threads {
            // The signal stops a vCPU that is in `KVM_RUN`, and the flag one that is about to enter it.
            thread.immediate_exit.store(1, Ordering::SeqCst);
            // SAFETY: the thread never ends, and the signal's handler does nothing.
            unsafe { libc::syscall(libc::SYS_tgkill, self.process, thread.id, KICK) };
        }
        let vcpus = self.threads.iter().map(|thread| lock(thread.vcpu)).collect();
        self.threads.iter().for_each(|thread| thread.immediate_exit.store(0, Ordering::SeqCst));
        Paused { vcpus, _gate: gate }
    }
}

/// Returns only after `EINTR`. KVM finishes the last exit's instruction before it looks at signals or the flag.
fn run_until_kicked(vcpu: &mut VcpuFd, index: usize, bus: &Bus) {
    let fail = |cause: Cause, message: String| bus.end(&Event::Failed(cause.error(message)));
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => bus.end(&Event::Reset),
            Ok(VcpuExit::MemoryFault { gpa, .. }) => fail(Cause::Host, format!("cannot back guest memory at {gpa:#x}")),
            Ok(exit) => fail(Cause::Guest, format!("KVM stopped a vCPU: {exit:?}")),
            Err(error) if error.errno() == libc::EINTR => return,
            // A vCPU that waits for its start-up interrupt woke without one. The first never waits for that:
            // there it means that a limit on processes keeps KVM from starting its helper thread.
            Err(error) if error.errno() == libc::EAGAIN && index > 0 => {}
            Err(error) => fail(Cause::Host, format!("cannot run a vCPU: {error}")),
        }
    }
}
