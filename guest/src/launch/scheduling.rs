//! The agent's share of the CPU, and that of its children.

use rustix::io;

use crate::error::check;

/// The greatest weight keeps the agent responsive beside busy commands. As a batch task it still does not preempt
/// them on waking: a writer fills its pipe first, and a short command ends in time for one packet to say it all.
pub fn become_agent() -> io::Result<()> {
    set(libc::SCHED_BATCH, -20, 0)
}

pub fn become_ordinary() -> io::Result<()> {
    set(libc::SCHED_OTHER, 0, 0)
}

/// The highest priority, which preempts every command at once.
pub fn become_real_time() -> io::Result<()> {
    set(libc::SCHED_FIFO, 0, 99)
}

fn set(policy: i32, nice: i32, priority: u32) -> io::Result<()> {
    let attributes = libc::sched_attr {
        size: 0, // the first version of the structure
        sched_policy: policy.cast_unsigned(),
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: priority,
        sched_runtime: 0,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call reads one `sched_attr`.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) }).map(drop)
}
