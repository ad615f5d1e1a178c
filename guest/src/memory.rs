//! How the guest's memory is shared out, and given back.

use std::fs::File;
use std::os::unix::fs::FileExt;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Sizes in bytes.
#[derive(Debug)]
pub struct Budget {
    /// What all commands may use together. The rest keeps the kernel and the agent working.
    pub workload: usize,
    /// The size of `/dev/shm`. Killing processes does not empty it, so it must leave room for the next command.
    pub shared_memory: usize,
    /// The size of a connection's buffer, and of a pipe that carries bulk data.
    pub stream_buffer: usize,
}

impl Budget {
    pub fn measure() -> Self {
        let info = rustix::system::sysinfo();
        Self::from_free_memory(usize::try_from(info.freeram * u64::from(info.mem_unit)).unwrap_or(usize::MAX))
    }

    fn from_free_memory(free: usize) -> Self {
        let reserve = (6 * MIB + free / 32).min(256 * MIB).min(free / 2);
        let workload = free - reserve;
        let stream_buffer = (free / 256).next_power_of_two().clamp(256 * KIB, MIB);
        Self { workload, shared_memory: workload / 2, stream_buffer }
    }
}

/// The kernel's reporter of free pages, `kernel-config/page_reporting.c`. Other kernels have none.
pub struct Reporter(Option<File>);

impl Reporter {
    pub fn open() -> Self {
        Self(File::options().write(true).open("/proc/sys/vm/report_free_pages").ok())
    }

    /// Says that some work has ended. It looks for free memory in a while, and again until the guest is idle.
    pub fn remind(&self) {
        self.write(b"0");
    }

    pub fn release_now(&self) {
        self.write(b"1");
    }

    fn write(&self, order: &[u8]) {
        if let Some(file) = &self.0 {
            let _ = file.write_at(order, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_get_most_of_the_memory_but_never_all() {
        for free in [40 * MIB, 230 * MIB, 4000 * MIB, 500_000 * MIB] {
            let budget = Budget::from_free_memory(free);
            assert!(budget.workload >= free / 5 * 4, "{budget:?}");
            assert!(free - budget.workload >= 16 * budget.stream_buffer.min(MIB / 2), "{budget:?}");
        }
    }
}
