//! What a guest uses, as its own kernel counts it.

use minicbor::{Decode, Encode};

/// Times are in the kernel's ticks, of all CPUs together since the boot. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct GuestUsage {
    #[n(0)]
    pub busy_ticks: u64,
    #[n(1)]
    pub idle_ticks: u64,
    #[n(2)]
    pub memory_total: u64,
    #[n(3)]
    pub memory_available: u64,
    #[n(4)]
    pub memory_cached: u64,
    #[n(5)]
    pub disk_total: u64,
    #[n(6)]
    pub disk_free: u64,
}

impl GuestUsage {
    /// `text` has lines of `/proc/stat` and `/proc/meminfo`, and the line `disk BLOCK_SIZE BLOCKS FREE_BLOCKS`.
    /// The host reads such text itself where an agent is too old.
    pub fn parse(text: &str) -> Option<Self> {
        let row = |label: &str| {
            let words = text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace();
            Some(words.map_while(|word| word.parse().ok()).take(8).collect::<Vec<u64>>())
        };
        let memory = |label| row(label)?.first()?.checked_mul(1024);
        let [user, nice, system, idle, waiting, irq, softirq, stolen] = row("cpu ")?[..] else { return None };
        let [block, blocks, free] = row("disk ")?[..] else { return None };
        Some(Self {
            busy_ticks: [user, nice, system, irq, softirq, stolen].into_iter().try_fold(0, u64::checked_add)?,
            idle_ticks: idle.checked_add(waiting)?,
            memory_total: memory("MemTotal:")?,
            memory_available: memory("MemAvailable:")?,
            memory_cached: memory("Cached:")?,
            disk_total: blocks.checked_mul(block)?,
            disk_free: free.checked_mul(block)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_rows_are_read_and_impossible_ones_refused() {
        let text = "cpu  1 2 3 40 50 6 7 8 9 9\ncpu0 0\nMemTotal: 4 kB\nMemAvailable: 2 kB\nCached: 1 kB\ndisk 512 8 1";
        let usage = GuestUsage::parse(text).unwrap();
        assert_eq!((usage.busy_ticks, usage.idle_ticks, usage.disk_total, usage.disk_free), (27, 90, 4096, 512));
        assert_eq!((usage.memory_total, usage.memory_available, usage.memory_cached), (4096, 2048, 1024));
        for (good, bad) in [("512", "18446744073709551615"), (" 8 9 9", ""), ("Cached", "Other")] {
            assert_eq!(GuestUsage::parse(&text.replace(good, bad)), None, "{good}");
        }
    }
}
