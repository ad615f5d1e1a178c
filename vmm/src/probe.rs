//! Times the first steps of a start, for `cinderbox doctor`. No guest runs.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::time::{Duration, Instant};

use kvm_ioctls::Kvm;
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Result};
use crate::layout::Slot;
use crate::memory::Memory;
use crate::vm::Vm;

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub time: Duration,
    /// The part of it in which this thread did not run.
    pub waited: Duration,
}

/// Creates a VM and then a vCPU, as a monitor does. Each is the best of a few tries, since noise only adds.
pub fn time_creation(kvm: File) -> Result<[Step; 2]> {
    // SAFETY: the descriptor is owned, and handed over.
    let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
    let memory = Memory::new(2 << 20)?;
    let attempt = || -> Result<[Step; 2]> {
        // Right after one wait for a grace period, Linux spares the next caller.
        std::thread::sleep(Duration::from_millis(100));
        let (vm, first) = timed(|| Vm::new(&kvm, &memory))?;
        let _doorbell = vm.doorbell(Slot::Vsock.address())?;
        Ok([first, timed(|| vm.0.create_vcpu(0).host("create a vCPU"))?.1])
    };
    let tries = [attempt()?, attempt()?, attempt()?];
    Ok([0, 1]
        .map(|step| tries.iter().map(|steps| steps[step]).min_by_key(|step| step.waited).expect("there are three")))
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Step)> {
    let running = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (before, began) = (running(), Instant::now());
    let result = work()?;
    let time = began.elapsed();
    Ok((result, Step { time, waited: time.saturating_sub(running() - before) }))
}
