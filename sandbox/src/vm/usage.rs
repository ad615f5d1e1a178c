//! What a monitor uses, as the host's kernel counts it.

use std::io;
use std::time::Duration;

use rustix::process::Pid;

use crate::types::Usage;

/// In bytes.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub peak: u64,
    pub resident: u64,
    /// The part of that which no other process shares.
    pub private: u64,
}

/// A process that is dying has none.
pub fn memory(pid: u32) -> io::Result<Option<Memory>> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let bytes = |label: &str| Some(status.split_once(label)?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10);
    let read = || Some(Memory { peak: bytes("VmHWM:")?, resident: bytes("VmRSS:")?, private: bytes("RssAnon:")? });
    Ok(read())
}

/// A process that is dying has no figures until it is a zombie. Where `/proc` hides it, only its CPU time is known.
pub(super) fn so_far(pid: Pid) -> Option<Usage> {
    let peak_memory_bytes = memory(pid.as_raw_pid().unsigned_abs()).unwrap_or(Some(Memory::default()))?.peak;
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid.as_raw_pid(), &mut clock) != 0 || libc::clock_gettime(clock, &mut time) != 0
    };
    let cpu = Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?);
    (!failed).then_some(Usage { cpu, peak_memory_bytes })
}

/// The signal or code with which the process ended, and what it used. It stays a zombie.
pub(super) fn wait_for_exit(pid: Pid) -> (i32, Usage) {
    // SAFETY: both are plain C structures, for which zeros are valid.
    let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { std::mem::zeroed() };
    let flags = libc::WEXITED | libc::WNOWAIT;
    // SAFETY: the kernel writes only to `info` and `usage`. libc's wrapper has no place for the latter.
    while unsafe {
        libc::syscall(libc::SYS_waitid, libc::P_PID, pid.as_raw_pid(), &raw mut info, flags, &raw mut usage)
    } < 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
    let time = |time: libc::timeval| Duration::from_micros((time.tv_sec * 1_000_000 + time.tv_usec).unsigned_abs());
    let cpu = time(usage.ru_utime) + time(usage.ru_stime);
    // SAFETY: `waitid` fills in this member, or leaves it zero.
    (unsafe { info.si_status() }, Usage { cpu, peak_memory_bytes: usage.ru_maxrss.unsigned_abs() << 10 })
}
