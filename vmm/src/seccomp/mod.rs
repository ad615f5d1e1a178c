//! The system calls that the monitor's threads may make. Any other kills the process.

mod filter;

use std::collections::BTreeMap;

use libc::{c_int, c_long};

use self::filter::{Check, Rule};
use crate::error::{Context, Result};
use crate::fault_around::UFFDIO_REGISTER;
use crate::pagemap::PAGEMAP_SCAN;

/// Filters only ever add up, so each later stage is within `Setup`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Building the machine, which includes parsing a snapshot. No guest runs yet.
    Setup,
    /// Devices, commands and saves.
    Main,
    Vcpu,
    /// The thread that only [asks for core scheduling](crate::core_scheduling).
    CoreScheduling,
}

const KVM_RUN: u64 = 0xae80;
/// The type byte of every ioctl of KVM.
const KVM_TYPE: u64 = 0xae00;

const SAVE_IOCTLS: [u64; 12] = [
    0x8090_ae81, // KVM_GET_REGS
    0x8138_ae83, // KVM_GET_SREGS
    0xc008_ae88, // KVM_GET_MSRS
    0x8400_ae8e, // KVM_GET_LAPIC
    0x8004_ae98, // KVM_GET_MP_STATE
    0x8040_ae9f, // KVM_GET_VCPU_EVENTS
    0x8080_aea1, // KVM_GET_DEBUGREGS
    0x9000_aea4, // KVM_GET_XSAVE
    0x8188_aea6, // KVM_GET_XCRS
    0xc208_ae62, // KVM_GET_IRQCHIP
    0x8030_ae7c, // KVM_GET_CLOCK
    PAGEMAP_SCAN,
];

/// Locks, the allocator, eventfds, events to the supervisor, and the end.
const EVERY_THREAD: &[c_long] = &[
    libc::SYS_futex,
    libc::SYS_write,
    libc::SYS_sendmsg,
    libc::SYS_brk,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_rt_sigreturn,
    libc::SYS_exit_group,
];

/// The event loop, sockets and files that the monitor was handed, and remapping memory after a save.
const MAIN_THREAD: &[c_long] = &[
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_ctl,
    libc::SYS_recvmsg,
    libc::SYS_writev,
    libc::SYS_shutdown,
    libc::SYS_preadv,
    libc::SYS_pwritev,
    libc::SYS_pread64,
    libc::SYS_close,
];

/// Loading a kernel, making the event loop, and starting threads that confine themselves.
const SETUP: &[c_long] = &[
    libc::SYS_read,
    libc::SYS_lseek,
    libc::SYS_eventfd2,
    libc::SYS_epoll_create1,
    libc::SYS_getrandom,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sigaltstack,
    libc::SYS_set_robust_list,
    libc::SYS_rseq,
    libc::SYS_sched_getaffinity,
    libc::SYS_gettid,
    libc::SYS_getpid,
    libc::SYS_seccomp,
];

/// For guest memory after a save.
const MAIN_ADVICE: [c_int; 2] = [libc::MADV_DONTNEED, libc::MADV_HUGEPAGE];
/// For the memory that a guest gives back.
const VCPU_ADVICE: [c_int; 4] = [libc::MADV_DONTNEED, libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE, libc::MADV_COLD];
const SETUP_ADVICE: [c_int; 4] = [
    libc::MADV_RANDOM,
    libc::MADV_POPULATE_READ,
    libc::MADV_POPULATE_WRITE,
    102, // MADV_GUARD_INSTALL, with which glibc 2.42 guards a thread's stack
];

/// Each allowed call, with rules of which its arguments must meet one. No rules allow any arguments.
pub fn allowed(stage: Stage) -> BTreeMap<c_long, Vec<Rule>> {
    let bits = |value: c_int| u64::from(value.unsigned_abs());
    let masked = |argument, mask, value| Check::new(argument, bits(mask), [bits(value)]);
    let one_of = |argument, values: &[c_int]| Check::new(argument, u64::MAX, values.iter().copied().map(bits));
    let requests = |numbers: &[u64]| vec![Check::new(1, u64::MAX, numbers.iter().copied())];
    let not_executable = || masked(2, libc::PROT_EXEC, 0);
    let mapping = |mask, flags| vec![not_executable(), masked(3, mask, flags)];
    let (plain, ioctls) = match stage {
        Stage::Vcpu => (vec![EVERY_THREAD, &[libc::SYS_pread64]], vec![requests(&[KVM_RUN, PAGEMAP_SCAN])]),
        Stage::CoreScheduling => (vec![EVERY_THREAD], Vec::new()),
        Stage::Main => (vec![EVERY_THREAD, MAIN_THREAD], vec![requests(&SAVE_IOCTLS)]),
        Stage::Setup => {
            let ioctls = vec![vec![Check::new(1, 0xff00, [KVM_TYPE])], requests(&[PAGEMAP_SCAN, UFFDIO_REGISTER])];
            (vec![EVERY_THREAD, MAIN_THREAD, SETUP], ioctls)
        }
    };
    let mut calls: BTreeMap<_, _> = plain.concat().into_iter().map(|call| (call, Vec::new())).collect();
    // Its third argument names the process, which must be this one.
    let core_scheduling = || vec![one_of(0, &[libc::PR_SCHED_CORE]), one_of(2, &[0])];
    if stage == Stage::CoreScheduling {
        calls.insert(libc::SYS_prctl, vec![core_scheduling()]);
    } else {
        calls.insert(libc::SYS_ioctl, ioctls);
    }
    // Shared anonymous memory outlives its mappings, and so would escape the limit on address space.
    let mut mappings = vec![mapping(libc::MAP_TYPE, libc::MAP_PRIVATE)];
    // Each vCPU shares a page with KVM.
    mappings.extend((stage == Stage::Setup).then(|| mapping(libc::MAP_TYPE | libc::MAP_ANONYMOUS, libc::MAP_SHARED)));
    calls.insert(libc::SYS_mmap, mappings);
    if matches!(stage, Stage::Setup | Stage::Main) {
        // Only its own threads, to pause them.
        calls.insert(libc::SYS_tgkill, vec![vec![Check::new(0, u64::MAX, [std::process::id().into()])]]);
        // A debug build checks each descriptor before it closes it.
        calls.insert(libc::SYS_fcntl, vec![vec![one_of(1, &[libc::F_GETFD])]]);
        calls.insert(libc::SYS_madvise, vec![vec![one_of(2, &MAIN_ADVICE)]]);
        // Only to free blocks of the scratch file.
        let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        calls.insert(libc::SYS_fallocate, vec![vec![one_of(1, &[punch])]]);
    }
    if stage == Stage::Vcpu {
        calls.insert(libc::SYS_madvise, vec![vec![one_of(2, &VCPU_ADVICE)]]);
    }
    if stage == Stage::Setup {
        // Only threads. A process would outlive the monitor, and have no limit on its CPU time.
        calls.insert(libc::SYS_clone, vec![vec![masked(0, libc::CLONE_THREAD, libc::CLONE_THREAD)]]);
        calls.insert(libc::SYS_mprotect, vec![vec![not_executable()]]);
        let controls = vec![one_of(0, &[libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS])];
        calls.insert(libc::SYS_prctl, vec![controls, core_scheduling()]);
        calls.insert(libc::SYS_madvise, vec![vec![one_of(2, &[&VCPU_ADVICE[..], &SETUP_ADVICE].concat())]]);
    }
    calls
}

/// Confines the calling thread, and those that it starts, to `stage`.
pub fn confine(stage: Stage) -> Result<()> {
    // No filter can read the flags of `clone3`. When it seems not to exist, glibc uses `clone`.
    let hidden = (stage == Stage::Setup).then_some(libc::SYS_clone3);
    seccompiler::apply_filter(&filter::assemble(&allowed(stage), hidden)).host("confine the monitor with seccomp")
}

#[cfg(test)]
mod tests {
    use rustix::process::{DumpableBehavior, Pid, WaitOptions, WaitStatus};

    use super::*;
    use crate::report::exit_silently;

    /// How a process ends that does `work` in the setup stage. It exits with 1 if `work` returns.
    fn during_setup(work: fn()) -> WaitStatus {
        // SAFETY: the child needs no lock but the allocator's, which glibc hands over, and never returns.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
            if confine(Stage::Setup).is_ok() {
                work();
            }
            // SAFETY: it must not return into the test harness.
            unsafe { libc::_exit(1) }
        };
        rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1
    }

    #[test]
    fn setup_can_start_a_thread() {
        extern "C" fn succeed(_: *mut libc::c_void) -> *mut libc::c_void {
            exit_silently()
        }
        let status = during_setup(|| {
            let (mut thread, none) = (0, std::ptr::null_mut());
            // SAFETY: the thread uses nothing of this one's, and is joined only if it started.
            unsafe {
                if libc::pthread_create(&mut thread, std::ptr::null(), succeed, none) == 0 {
                    libc::pthread_join(thread, std::ptr::null_mut());
                }
            }
        });
        assert_eq!(status.exit_status(), Some(0));
    }

    #[test]
    fn setup_gets_no_shared_or_executable_memory_and_no_other_advice_or_control() {
        fn map(flags: c_int) -> *mut libc::c_void {
            // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
            unsafe { libc::mmap(std::ptr::null_mut(), 4096, libc::PROT_READ, flags | libc::MAP_ANONYMOUS, -1, 0) }
        }
        assert_eq!(during_setup(|| _ = map(libc::MAP_PRIVATE)).exit_status(), Some(1));
        let attempts: [fn(); 4] = [
            || _ = map(libc::MAP_SHARED),
            // SAFETY: nothing else uses the page.
            || _ = unsafe { libc::mprotect(map(libc::MAP_PRIVATE), 4096, libc::PROT_EXEC) },
            // SAFETY: as above.
            || _ = unsafe { libc::madvise(map(libc::MAP_PRIVATE), 4096, libc::MADV_MERGEABLE) },
            || _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable),
        ];
        assert_eq!(attempts.map(|attempt| during_setup(attempt).terminating_signal()), [Some(libc::SIGSYS); 4]);
    }

    #[test]
    fn setup_cannot_start_a_process() {
        let status = during_setup(|| {
            // SAFETY: both sides would exit at once.
            unsafe { libc::fork() };
        });
        assert_eq!(status.terminating_signal(), Some(libc::SIGSYS));
    }
}
