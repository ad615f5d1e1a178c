//! The monitor's jail, with a seccomp filter of the relay's own.

use std::collections::BTreeMap;
use std::error::Error;

use libc::c_long;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

/// The event loop, sockets that it was handed, the allocator, time and randomness.
const ALLOWED: [c_long; 19] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_ctl,
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_shutdown,
    libc::SYS_close,
    libc::SYS_futex,
    libc::SYS_brk,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
    libc::SYS_sigaltstack,
    libc::SYS_restart_syscall,
    libc::SYS_exit_group,
];

/// The process must have one thread.
pub fn enter() -> Result<(), Box<dyn Error + Send + Sync>> {
    cinderbox_vmm::jail::enter(Default::default(), 0, 0).map_err(|error| error.to_string())?;
    let mut calls: BTreeMap<_, _> = ALLOWED.into_iter().map(|call| (call, Vec::new())).collect();
    let bits = |value: i32| u64::from(value.unsigned_abs());
    let private_data =
        [(2, MaskedEq(bits(libc::PROT_EXEC)), 0), (3, MaskedEq(bits(libc::MAP_TYPE)), bits(libc::MAP_PRIVATE))];
    for (call, conditions) in [
        (libc::SYS_mmap, &private_data[..]),
        // With an address, TCP Fast Open could connect a socket elsewhere.
        (libc::SYS_sendto, &[(5, Eq, 0)]),
        (libc::SYS_ioctl, &[(1, Eq, libc::FIONREAD)]),
    ] {
        let conditions = conditions.iter().cloned().map(|(argument, operator, value)| {
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value)
        });
        calls.insert(call, vec![SeccompRule::new(conditions.collect::<Result<_, _>>()?)?]);
    }
    let filter = SeccompFilter::new(calls, SeccompAction::KillProcess, SeccompAction::Allow, TargetArch::x86_64)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
