//! Creates a process directly in its cgroup, without copying the agent's address space.
//!
//! Moving a process into a cgroup afterwards would wait for an RCU grace period.

use std::arch::asm;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{self, Errno};
use rustix::process::Pid;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Returns once the `child` has called `execve`, or has returned and so exits. Until then it borrows the agent's
/// memory and stack, so it may only make system calls: it must never allocate, lock or unwind.
pub fn vfork_into(cgroup: BorrowedFd, more_flags: i32, mut child: &mut dyn FnMut()) -> io::Result<Pid> {
    extern "C" fn enter(child: &mut &mut dyn FnMut()) -> ! {
        child();
        // SAFETY: `_exit` runs none of the agent's exit handlers.
        unsafe { libc::_exit(127) }
    }

    // SAFETY: the structure is plain numbers, and zero is the default of each.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = u64::from((libc::CLONE_VM | libc::CLONE_VFORK | more_flags).cast_unsigned()) | CLONE_INTO_CGROUP;
    arguments.exit_signal = libc::SIGCHLD.cast_unsigned().into();
    arguments.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
    let returned: i64;
    // SAFETY: this thread sleeps until the child has called `execve` or died, so the child has `child` and the
    // stack below this frame to itself. It never returns into this frame, and without `nostack` the compiler
    // keeps the stack aligned for a call and the red zone empty.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call r8",
            "2:",
            inout("rax") libc::SYS_clone3 => returned,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("rdx") &raw mut child,
            in("r8") enter as extern "C" fn(&mut &mut dyn FnMut()) -> !,
            out("rcx") _,
            out("r11") _,
        );
    }
    match i32::try_from(returned) {
        Ok(errno @ ..0) => Err(Errno::from_raw_os_error(-errno)),
        pid => pid.ok().and_then(Pid::from_raw).ok_or(Errno::RANGE),
    }
}
