//! The steps of a start, timed, and KVM's counters. Nothing is kept unless the launch asks for it.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Mutex;

use kvm_ioctls::VcpuFd;

use crate::control::{Event, Step};
use crate::{lock, report};

/// `_IO(KVMIO, 0xce)`, since Linux 5.14.
const KVM_GET_STATS_FD: libc::c_ulong = 0xaece;

static MEASURED: Mutex<Option<(Vec<Step>, Vec<OwnedFd>)>> = Mutex::new(None);

/// The CPU's time stamp counter. Any other clock may need a system call, which the last filter forbids.
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Starts keeping steps. The monitor's own code began at `entered`.
pub(crate) fn begin(entered: u64) {
    *lock(&MEASURED) = Some((vec![Step { name: "exec".into(), ended: entered }], Vec::new()));
}

/// Notes that the step `name` ends here. The benchmark adds up those whose names begin with "jail".
pub(crate) fn step(name: &str) {
    if let Some((steps, _)) = &mut *lock(&MEASURED) {
        steps.push(Step { name: name.into(), ended: ticks() });
    }
}

pub(crate) fn open_counters(vcpus: &[VcpuFd]) {
    if let Some((_, counters)) = &mut *lock(&MEASURED) {
        counters.extend(vcpus.iter().filter_map(|vcpu| {
            // SAFETY: the call takes no argument.
            let file = unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_GET_STATS_FD, 0) };
            // SAFETY: the descriptor is new.
            (file >= 0).then(|| unsafe { OwnedFd::from_raw_fd(file) })
        }));
    }
}

/// Hands everything to the supervisor, and keeps no descriptor.
pub(crate) fn finish() {
    if let Some((steps, counters)) = lock(&MEASURED).take() {
        report::send_with(&Event::Measured(steps), &counters.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    }
}
