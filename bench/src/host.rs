//! The machine on which the figures were taken, and above all what its clock is worth.

use std::arch::x86_64::__cpuid;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::Instant;

use cinderbox_sandbox::Result;
use cinderbox_sandbox::testing::bench::{BenchStore, Platform};
use rustix::fs::{AtFlags, StatxFlags};
use serde::Serialize;

use crate::family::numbers;

const CPUS: &str = "/sys/devices/system/cpu";

#[derive(Serialize)]
#[cfg_attr(test, derive(Default))]
pub struct Host {
    pub clock: Clock,
    /// What the figures are and are not.
    pub statement: String,
    pub cpu: String,
    pub cpus: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    pub transparent_huge_pages: String,
    /// The cpufreq governors that are in use.
    pub governor: String,
    pub smt: String,
    /// The kernel's words on each of the CPU's vulnerabilities.
    pub mitigations: BTreeMap<String, String>,
    pub store_in_memory: bool,
    /// That of the store, where Firecracker's files are too.
    pub file_system: String,
    pub store_device: String,
    pub cinderbox: String,
    pub commit: String,
    pub guest_kernel: String,
    pub image: String,
    pub firecracker: Option<String>,
    /// Seconds since 1970.
    pub measured_at: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(Default))]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    #[cfg_attr(test, default)]
    Hardware,
    Nested,
    Emulated,
    Counted,
}

impl Host {
    pub fn describe(bench_store: &BenchStore, commit: Option<&str>, firecracker: Option<String>) -> Result<Self> {
        let (clock, store) = (Clock::detect(), bench_store.store.root());
        let [file_system, store_device] = mount_of(store).unwrap_or(["unknown"; 2].map(String::from));
        let (cpuinfo, huge_pages) = (read("/proc/cpuinfo"), read("/sys/kernel/mm/transparent_hugepage/enabled"));
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Ok(Self {
            clock,
            statement: clock.statement().into(),
            cpu: model.map_or("unknown", |(_, name)| name).into(),
            cpus: rustix::thread::sched_getaffinity(None).map_or(0, |set| set.count() as usize),
            memory_bytes: memory("MemTotal:") << 10,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            transparent_huge_pages: huge_pages.split(['[', ']']).nth(1).unwrap_or("absent").into(),
            governor: governors(),
            smt: read(format!("{CPUS}/smt/control")).lines().next().unwrap_or("unknown").into(),
            mitigations: mitigations(),
            store_in_memory: is_in_memory(store),
            file_system,
            store_device,
            commit: commit.unwrap_or("unknown").into(),
            guest_kernel: bench_store.kernel_hash()?,
            image: bench_store.image_hash(),
            cinderbox: env!("CARGO_PKG_VERSION").into(),
            firecracker,
            measured_at: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        })
    }

    /// A few lines.
    pub fn summary(&self) -> String {
        let Self { cpu, cpus, kernel, transparent_huge_pages, governor, smt, file_system, store_device, .. } = self;
        let Self { cinderbox, commit, guest_kernel, image, .. } = self;
        let count = |state: &str| self.mitigations.values().filter(|words| words.contains(state)).count();
        let (mitigated, open) = (count("Mitigation"), count("Vulnerable"));
        let firecracker = self.firecracker.as_ref().map(|version| format!(", {version}")).unwrap_or_default();
        format!(
            "Host: {cpus} × {cpu}, {} MiB, Linux {kernel}, transparent huge pages: {transparent_huge_pages}.\n\
             Governor: {governor}. SMT: {smt}. CPU vulnerabilities: {mitigated} with a mitigation, {open} open. \
             Store: {file_system} on {store_device}.\n\
             cinderbox {cinderbox}, commit {commit}{firecracker}. Guest kernel {guest_kernel:.23}, image {image}.",
            self.memory_bytes >> 20,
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

fn governors() -> String {
    let policies = fs::read_dir(format!("{CPUS}/cpufreq")).into_iter().flatten().flatten();
    let texts: BTreeSet<String> = policies.map(|policy| read(policy.path().join("scaling_governor"))).collect();
    let names: Vec<&str> = texts.iter().flat_map(|text| text.lines()).collect();
    if names.is_empty() { "none".into() } else { names.join(" and ") }
}

fn mitigations() -> BTreeMap<String, String> {
    let files = fs::read_dir(format!("{CPUS}/vulnerabilities")).into_iter().flatten().flatten();
    files.map(|file| (file.file_name().to_string_lossy().into(), read(file.path()).trim().into())).collect()
}

/// The type and the source of the mount that holds `path`. `statfs` could not tell ext4 from ext2.
fn mount_of(path: &Path) -> Option<[String; 2]> {
    let id = rustix::fs::statx(rustix::fs::CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?.stx_mnt_id;
    let (mounts, prefix) = (read("/proc/self/mountinfo"), format!("{id} "));
    let (_, tail) = mounts.lines().find(|line| line.starts_with(&prefix))?.split_once(" - ")?;
    let mut words = tail.split(' ').map(String::from);
    Some([words.next()?, words.next()?])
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

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
