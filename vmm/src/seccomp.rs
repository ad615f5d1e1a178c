//! The system calls that the monitor's threads may make. Any other kills the process.

use std::collections::BTreeMap;

use libc::{c_int, c_long};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch, sock_filter,
};

use crate::error::{Context, Result};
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
const SETUP_ADVICE: [c_int; 5] = [
    libc::MADV_RANDOM,
    libc::MADV_NOHUGEPAGE,
    libc::MADV_POPULATE_READ,
    libc::MADV_POPULATE_WRITE,
    102, // MADV_GUARD_INSTALL, with which glibc 2.42 guards a thread's stack
];

/// Each allowed call, with rules of which its arguments must meet one. No rules allow any arguments.
pub fn allowed(stage: Stage) -> BTreeMap<c_long, Vec<SeccompRule>> {
    let condition = |argument: u8, operator: SeccompCmpOp, value: u64| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value).expect("the argument exists")
    };
    let all = |conditions| SeccompRule::new(conditions).expect("it has a condition");
    let rule = |argument, operator, value| all(vec![condition(argument, operator, value)]);
    let equal = |argument: u8, value: u64| rule(argument, SeccompCmpOp::Eq, value);
    let bits = |value: c_int| u64::from(value.unsigned_abs());
    let one_of = |argument: u8, values: &[c_int]| values.iter().map(|value| equal(argument, bits(*value))).collect();
    let not_executable = || condition(2, SeccompCmpOp::MaskedEq(bits(libc::PROT_EXEC)), 0);
    let mapping =
        |mask, flags| all(vec![not_executable(), condition(3, SeccompCmpOp::MaskedEq(bits(mask)), bits(flags))]);
    let (plain, ioctls) = match stage {
        Stage::Vcpu => (vec![EVERY_THREAD], vec![equal(1, KVM_RUN)]),
        Stage::CoreScheduling => (vec![EVERY_THREAD], Vec::new()),
        Stage::Main => (vec![EVERY_THREAD, MAIN_THREAD], SAVE_IOCTLS.map(|number| equal(1, number)).into()),
        Stage::Setup => {
            let ioctls = vec![rule(1, SeccompCmpOp::MaskedEq(0xff00), KVM_TYPE), equal(1, PAGEMAP_SCAN)];
            (vec![EVERY_THREAD, MAIN_THREAD, SETUP], ioctls)
        }
    };
    let mut calls: BTreeMap<_, _> = plain.concat().into_iter().map(|call| (call, Vec::new())).collect();
    // Its third argument names the process, which must be this one.
    let core_scheduling =
        || all(vec![condition(0, SeccompCmpOp::Eq, bits(libc::PR_SCHED_CORE)), condition(2, SeccompCmpOp::Eq, 0)]);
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
        calls.insert(libc::SYS_tgkill, vec![equal(0, std::process::id().into())]);
        // A debug build checks each descriptor before it closes it.
        calls.insert(libc::SYS_fcntl, one_of(1, &[libc::F_GETFD]));
        calls.insert(libc::SYS_madvise, one_of(2, &MAIN_ADVICE));
    }
    if stage == Stage::Setup {
        // Only threads. A process would outlive the monitor, and have no limit on its CPU time.
        let thread = bits(libc::CLONE_THREAD);
        calls.insert(libc::SYS_clone, vec![rule(0, SeccompCmpOp::MaskedEq(thread), thread)]);
        calls.insert(libc::SYS_mprotect, vec![all(vec![not_executable()])]);
        let mut controls: Vec<_> = one_of(0, &[libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS]);
        controls.push(core_scheduling());
        calls.insert(libc::SYS_prctl, controls);
        calls.insert(libc::SYS_madvise, one_of(2, &[&MAIN_ADVICE[..], &SETUP_ADVICE].concat()));
    }
    calls
}

/// No filter can read the flags of `clone3`. When it seems not to exist, glibc uses `clone`.
fn hide_clone3() -> [sock_filter; 3] {
    const LOAD_NUMBER: sock_filter = sock_filter { code: 0x20, jt: 0, jf: 0, k: 0 };
    let number = libc::SYS_clone3.try_into().expect("it is small");
    let skip_unless_equal = sock_filter { code: 0x15, jt: 0, jf: 1, k: number };
    let fail = sock_filter { code: 0x06, jt: 0, jf: 0, k: libc::SECCOMP_RET_ERRNO | libc::ENOSYS.unsigned_abs() };
    [LOAD_NUMBER, skip_unless_equal, fail]
}

/// Allows `calls` with any arguments, and passes the others on to what follows. It takes one instruction for each
/// where seccompiler takes five, and the kernel's time to install a filter follows its length.
fn allow_outright(calls: &[c_long]) -> Vec<sock_filter> {
    const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
    let jump = |distance: usize| u8::try_from(distance).expect("the lists are short");
    let load = |offset: u32| sock_filter { code: 0x20, jt: 0, jf: 0, k: offset };
    let mut program = vec![load(4), sock_filter { code: 0x15, jt: 0, jf: jump(calls.len() + 3), k: AUDIT_ARCH_X86_64 }];
    program.push(load(0));
    for (index, &call) in calls.iter().enumerate() {
        let k = call.try_into().expect("it is small");
        program.push(sock_filter { code: 0x15, jt: jump(calls.len() - index), jf: 0, k });
    }
    let skip_next = sock_filter { code: 0x05, jt: 0, jf: 0, k: 1 };
    program.extend([skip_next, sock_filter { code: 0x06, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW }]);
    program
}

/// Confines the calling thread, and those that it starts, to `stage`.
pub fn confine(stage: Stage) -> Result<()> {
    // Linux runs a new filter for every system call number, to cache the verdicts, unless it reads more than the
    // number. Loading the instruction pointer first saves that time, which the monitor would never earn back.
    const LOAD_INSTRUCTION_POINTER: sock_filter = sock_filter { code: 0x20, jt: 0, jf: 0, k: 8 };
    const ACTION: &str = "confine the monitor with seccomp";
    let mut checked = allowed(stage);
    let plain: Vec<c_long> = checked.extract_if(.., |_, rules| rules.is_empty()).map(|(call, _)| call).collect();
    let filter = SeccompFilter::new(checked, SeccompAction::KillProcess, SeccompAction::Allow, TargetArch::x86_64);
    let mut program = vec![LOAD_INSTRUCTION_POINTER];
    program.extend(allow_outright(&plain));
    if stage == Stage::Setup {
        program.extend(hide_clone3());
    }
    program.extend(BpfProgram::try_from(filter.host(ACTION)?).host(ACTION)?);
    seccompiler::apply_filter(&program).host(ACTION)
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
