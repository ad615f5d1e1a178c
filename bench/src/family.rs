//! Every process that the benchmark causes, orphans included: waiting for them, what they use, and ending them.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cinderbox_sandbox::Result;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use crate::{Context, failure};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Dropping it kills whatever is left.
pub struct Family {
    /// Children that the shell left to this process. They are none of its business.
    inherited: Vec<Pid>,
}

/// What all processes that have been reaped used.
#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu: Duration,
    pub page_faults: u64,
}

impl Family {
    /// From now on, orphans become children of this process, and a signal ends it only after it has cleaned up.
    pub fn adopt() -> Result<Self> {
        let own = rustix::process::getpid();
        fs::read(format!("/proc/self/task/{own}/children")).to("list child processes (CONFIG_PROC_CHILDREN)")?;
        rustix::process::set_child_subreaper(Some(own)).to("become a subreaper")?;
        [libc::SIGHUP, libc::SIGINT, libc::SIGTERM].into_iter().for_each(defer);
        Ok(Self { inherited: children_of(own) })
    }

    pub fn children(&self) -> Vec<Pid> {
        let mut children = children_of(rustix::process::getpid());
        children.retain(|child| !self.inherited.contains(child));
        children
    }

    /// Waits until all children but the `spared` have ended, and with them the kernel's teardown of their guests.
    pub fn reap_except(&self, spared: &[Pid]) -> Result<()> {
        while let Some(child) = self.children().into_iter().find(|child| !spared.contains(child)) {
            reap(child)?;
        }
        Ok(())
    }

    /// A way for another thread to kill the children. That thread does not reap them, so it pins them all first.
    pub fn killer(&self) -> impl Fn() + Send + use<> {
        let inherited = self.inherited.clone();
        move || {
            let children =
                children_of(rustix::process::getpid()).into_iter().filter(|child| !inherited.contains(child));
            let pinned: Vec<_> =
                children.flat_map(|child| rustix::process::pidfd_open(child, PidfdFlags::empty())).collect();
            for child in pinned {
                let _ = rustix::process::pidfd_send_signal(child, Signal::KILL);
            }
        }
    }

    /// The children and all their descendants.
    pub fn members(&self) -> Vec<Pid> {
        let (mut members, mut pending) = (Vec::new(), self.children());
        while let Some(member) = pending.pop() {
            pending.extend(children_of(member));
            members.push(member);
        }
        members
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        // A child keeps its id until it is reaped, so no stranger is signalled.
        while let Some(&child) = self.children().first() {
            if rustix::process::kill_process(child, Signal::KILL).is_err() || reap(child).is_err() {
                return;
            }
        }
    }
}

fn reap(child: Pid) -> Result<()> {
    let wait = || rustix::process::waitpid(Some(child), WaitOptions::empty());
    rustix::io::retry_on_intr(wait).map(drop).to("wait for a process")
}

/// The first `signal` only sets a flag, and a second one ends the process. One that the caller ignores stays ignored.
fn defer(signal: libc::c_int) {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: zeros are a valid `sigaction`, with an empty mask.
    let (mut action, mut before): (libc::sigaction, libc::sigaction) = unsafe { std::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (note as *const () as usize, libc::SA_RESTART | libc::SA_RESETHAND);
    // SAFETY: the first call only writes `before`, and the handler only stores to an atomic.
    unsafe {
        if libc::sigaction(signal, std::ptr::null(), &mut before) == 0 && before.sa_sigaction != libc::SIG_IGN {
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

pub fn check_interrupt() -> Result<()> {
    if INTERRUPTED.load(Ordering::Relaxed) { Err(failure("the benchmark was interrupted", "")) } else { Ok(()) }
}

pub fn reaped_usage() -> Usage {
    // SAFETY: zeros are a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes only to `usage`.
    unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage) };
    let time = |time: libc::timeval| Duration::from_micros((time.tv_sec * 1_000_000 + time.tv_usec).unsigned_abs());
    let page_faults = (usage.ru_minflt + usage.ru_majflt).unsigned_abs();
    Usage { cpu: time(usage.ru_utime) + time(usage.ru_stime), page_faults }
}

/// In bytes. A page that several processes share counts for each in proportion.
pub fn proportional_set_size(process: Pid) -> Result<u64> {
    let rollup = match fs::read_to_string(format!("/proc/{process}/smaps_rollup")) {
        // A process that has ended has no memory.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => return Ok(0),
        other => other.to("read a process's memory use")?,
    };
    Ok(numbers(&rollup, "Pss:").sum::<u64>() << 10)
}

/// In bytes, with the pages that other processes share.
pub struct ResidentSet {
    pub now: u64,
    pub peak: u64,
}

pub fn resident_set(process: u32) -> Result<ResidentSet> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).to("read a process's memory use")?;
    let bytes = |label| numbers(&status, label).next().map(|kib| kib << 10);
    let (now, peak) =
        bytes("VmRSS:").zip(bytes("VmHWM:")).ok_or_else(|| failure("a measured process has ended", ""))?;
    Ok(ResidentSet { now, peak })
}

/// Whether `process` has a thread for a vCPU, as both monitors name them.
pub fn runs_a_guest(process: Pid) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads.any(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.contains("vcpu")))
}

/// How often the threads of `process` have left a CPU.
pub fn context_switches(process: Pid) -> u64 {
    let of_thread = |status: String| -> u64 {
        numbers(&status, "voluntary_ctxt_switches:").chain(numbers(&status, "nonvoluntary_ctxt_switches:")).sum()
    };
    read_threads(process, "status").map(of_thread).sum()
}

/// The number after `label`, on each line of `text` that begins with it.
pub fn numbers<'a>(text: &'a str, label: &'a str) -> impl Iterator<Item = u64> + 'a {
    text.lines().filter_map(move |line| line.trim_start().strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

fn children_of(process: Pid) -> Vec<Pid> {
    let lists: String = read_threads(process, "children").collect();
    lists.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
}

fn read_threads(process: Pid, file: &str) -> impl Iterator<Item = String> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads.filter_map(move |thread| fs::read_to_string(thread.path().join(file)).ok())
}
