//! Notices when the workload runs into a limit that the guest's kernel enforces.

use cinderbox_protocol::Limit;

use crate::cgroup::{Counter, Workload};
use crate::error::Result;
use crate::events::{Poller, Source};

/// ext4 refuses writes while it still has a few blocks.
const FULL_BELOW: u64 = 1 << 20;

pub struct Limits {
    /// Each with its value at the last check.
    counters: [(Limit, Counter, u64); 2],
    was_disk_full: bool,
}

impl Limits {
    /// What happened earlier, such as before a snapshot, does not count.
    #[cold]
    #[inline(never)]
    pub fn from_now(workload: &Workload) -> Result<Self> {
        let counters = [
            (Limit::Memory, workload.counter(c"memory.events", b"oom_kill ")?),
            (Limit::Pids, workload.counter(c"pids.events", b"max ")?),
        ];
        let counters = counters.map(|(limit, counter)| {
            let value = counter.read();
            (limit, counter, value)
        });
        Ok(Self { counters, was_disk_full: is_disk_full() })
    }

    pub fn register(&self, poller: &Poller) -> Result<()> {
        self.counters.iter().try_for_each(|(_, counter, _)| poller.watch(counter, Source::AwaitedCgroup))
    }

    /// Calls `hit` for each limit that was hit since the last check, with how often.
    pub fn check(&mut self, mut hit: impl FnMut(Limit, u64)) {
        for (limit, counter, seen) in &mut self.counters {
            if let count @ 1.. = counter.read().saturating_sub(*seen) {
                *seen += count;
                hit(*limit, count);
            }
        }
        let is_full = is_disk_full();
        if is_full && !self.was_disk_full {
            hit(Limit::Disk, 1);
        }
        self.was_disk_full = is_full;
    }
}

/// The root reports the figures of the scratch disk.
fn is_disk_full() -> bool {
    rustix::fs::statvfs(c"/").is_ok_and(|disk| disk.f_bavail * disk.f_frsize < FULL_BELOW || disk.f_ffree == 0)
}
