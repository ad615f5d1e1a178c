//! The host's process table.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Signal};

#[derive(Debug)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub session: i32,
    /// In hundredths of a second.
    pub cpu_ticks: u64,
    pub resident_bytes: u64,
}

impl Process {
    /// Leaves out zombies, which hold nothing and are for init to reap.
    pub fn all() -> impl Iterator<Item = Self> {
        fs::read_dir("/proc").unwrap().filter_map(|entry| Self::read(entry.ok()?.file_name().to_str()?.parse().ok()?))
    }

    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields[number - 3];
        let count = |number: usize| field(number).parse::<u64>().unwrap();
        let is_zombie = matches!(field(3), "Z" | "X") && count(20) <= 1;
        (!is_zombie).then(|| Self {
            pid: Pid::from_raw(pid).unwrap(),
            name: name.into(),
            session: field(6).parse().unwrap(),
            cpu_ticks: count(14) + count(15),
            resident_bytes: count(24) * 4096,
        })
    }

    /// The kernel keeps 15 bytes of a name.
    pub fn is_monitor(&self) -> bool {
        self.name == "cinderbox-monitor"[..15]
    }

    /// What its descriptors lead to. Empty if it has ended, or is someone else's.
    pub fn open_files(&self) -> Vec<PathBuf> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten().flatten();
        descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid, signal).unwrap();
    }
}
