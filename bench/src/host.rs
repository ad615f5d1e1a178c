//! The machine on which the figures were taken, and above all what its clock is worth.

use std::arch::x86_64::__cpuid;
use std::fs;
use std::path::Path;
use std::time::Instant;

use cinderbox_sandbox::testing::bench::Platform;
use serde::Serialize;

use crate::family::numbers;

#[derive(Serialize)]
pub struct Host {
    pub clock: Clock,
    /// What the figures are and are not.
    pub statement: String,
    pub cpu: String,
    pub cpus: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    pub transparent_huge_pages: String,
    pub store_in_memory: bool,
    pub cinderbox: String,
    pub firecracker: Option<String>,
    /// Seconds since 1970.
    pub measured_at: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    Hardware,
    Nested,
    Emulated,
    Counted,
}

impl Host {
    pub fn describe(store: &Path, firecracker: Option<String>) -> Self {
        let clock = Clock::detect();
        let (cpuinfo, huge_pages) = (read("/proc/cpuinfo"), read("/sys/kernel/mm/transparent_hugepage/enabled"));
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            clock,
            statement: clock.statement().into(),
            cpu: model.map_or("unknown", |(_, name)| name).into(),
            cpus: rustix::thread::sched_getaffinity(None).map_or(0, |set| set.count() as usize),
            memory_bytes: memory("MemTotal:") << 10,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            transparent_huge_pages: huge_pages.split(['[', ']']).nth(1).unwrap_or("absent").into(),
            store_in_memory: is_in_memory(store),
            cinderbox: env!("CARGO_PKG_VERSION").into(),
            firecracker,
            measured_at: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        }
    }

    pub fn summary(&self) -> String {
        let Self { cpu, cpus, kernel, transparent_huge_pages, cinderbox, .. } = self;
        format!(
            "Host: {cpus} × {cpu}, {} MiB, Linux {kernel}, transparent huge pages: {transparent_huge_pages}, \
             store {}. cinderbox {cinderbox}{}.",
            self.memory_bytes >> 20,
            if self.store_in_memory { "in memory" } else { "on a disk" },
            self.firecracker.as_ref().map(|version| format!(", {version}")).unwrap_or_default(),
        )
    }
}

impl Clock {
    pub fn detect() -> Self {
        match Platform::detect() {
            Platform::Hardware => Self::Hardware,
            Platform::VirtualMachine => Self::Nested,
            // Bochs counts too, but not as the targets assume.
            Platform::Emulator if __cpuid(1).ecx >> 31 == 1 && counts_instructions() => Self::Counted,
            Platform::Emulator => Self::Emulated,
        }
    }

    fn statement(self) -> &'static str {
        match self {
            Self::Hardware => "Real time, with no sign of a hypervisor or an emulator below this host.",
            Self::Nested => "Real time in a virtual machine, where exits cost far more. Not bare-metal figures.",
            Self::Emulated => "Real time in an emulated host, which is slow and noisy. Not hardware figures.",
            Self::Counted => "Counted clock: an emulated host in which each instruction is 1 ns. Not hardware figures.",
        }
    }
}

/// Whether a loop takes a nanosecond for each instruction. Reading the time stamp counter takes far longer than that
/// on any real or free-running CPU.
fn counts_instructions() -> bool {
    const ROUNDS: u64 = 100_000;
    let time = || {
        let began = Instant::now();
        // SAFETY: the loop changes only the registers that it names.
        unsafe {
            std::arch::asm!(
                "2: rdtsc", "dec {0}", "jnz 2b",
                inout(reg) ROUNDS => _, out("eax") _, out("edx") _, options(nomem, nostack),
            );
        }
        began.elapsed()
    };
    let nanoseconds = time().min(time()).min(time()).as_secs_f64() * 1e9;
    (0.99..1.02).contains(&(nanoseconds / (3 * ROUNDS) as f64))
}

pub fn is_in_memory(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|about| about.f_type == libc::TMPFS_MAGIC)
}

/// `MemAvailable` in bytes, plus the free pages on the CPUs' own lists. It leaves those out, and they can swing by
/// more than all the clones take.
pub fn available_memory() -> u64 {
    (memory("MemAvailable:") << 10) + numbers(&read("/proc/zoneinfo"), "count:").sum::<u64>() * 4096
}

/// Bytes in the pool of 2 MiB pages that nobody uses.
pub fn free_huge_pages() -> u64 {
    read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").trim().parse::<u64>().unwrap_or(0) << 21
}

fn memory(label: &str) -> u64 {
    numbers(&read("/proc/meminfo"), label).sum()
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
