//! The monitor: one process that runs one guest under KVM.
//!
//! It opens no path and knows nothing of images, policy or the agent. A supervisor starts it with a socket as
//! its standard input, and sends it everything else as [`control`] messages.

mod boot;
mod bus;
pub mod control;
pub mod core_scheduling;
mod cpu;
mod detach;
mod error;
mod fault_around;
pub mod jail;
mod layout;
mod machine;
mod measure;
mod memory;
mod monitor;
mod mptable;
mod pagemap;
mod prefault;
pub mod probe;
pub mod reclaim;
mod report;
pub mod seccomp;
mod serial;
pub mod virtio;
mod vm;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use detach::detach;
pub use error::{Cause, Error};
pub use layout::device_arguments;
pub use measure::ticks;
pub use monitor::main;
pub use pagemap::Pagemap;

/// A panic ends the monitor, so no thread ever meets a poisoned lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The monitor is built for x86-64 alone, so this loses nothing.
fn to_usize(value: u64) -> usize {
    usize::try_from(value).expect("usize has 64 bits")
}
