//! Reaps the agent's children: the commands' main processes, and every orphan. Nothing else waits for a child
//! that runs a program, so no exit status is taken from its owner.

use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use cinderbox_protocol::{Exit, Status};
use rustix::process::Pid;

use crate::error::{Context, Result, check};

/// Readable when a child may have ended.
pub struct Children(OwnedFd);

impl Children {
    pub fn new() -> Result<Self> {
        // SAFETY: a signal set is plain bits, and empty when they are zero.
        let mut signals: libc::sigset_t = unsafe { zeroed() };
        // SAFETY: each call gets a pointer to that set and keeps none.
        let fd = unsafe {
            libc::sigaddset(&raw mut signals, libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
            libc::signalfd(-1, &raw const signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
        };
        let fd = check(fd).or_cannot("listen for SIGCHLD")?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Clears the notification. Call it before reaping, so that a child that ends meanwhile raises a new one.
    pub fn acknowledge(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]);
    }

    /// Reaps one child that has ended, if there is any.
    pub fn reap(&self) -> Option<(Pid, Exit)> {
        loop {
            let mut status = 0;
            // SAFETY: the structure is plain numbers.
            let mut usage: libc::rusage = unsafe { zeroed() };
            // SAFETY: both pointers are to values of the right type.
            let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG | libc::__WALL, &raw mut usage) };
            let pid = Pid::from_raw(pid.max(0))?;
            // A child that asked to be traced also reports its stops.
            if !libc::WIFSTOPPED(status) {
                return Some((pid, describe(status, &usage)));
            }
        }
    }
}

impl AsFd for Children {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn describe(status: i32, usage: &libc::rusage) -> Exit {
    let byte = |number| u8::try_from(number).unwrap_or(u8::MAX);
    let microseconds = |time: libc::timeval| (time.tv_sec * 1_000_000 + time.tv_usec).unsigned_abs();
    Exit {
        status: match libc::WIFSIGNALED(status) {
            true => Status::Signal(byte(libc::WTERMSIG(status))),
            false => Status::Code(byte(libc::WEXITSTATUS(status))),
        },
        out_of_memory: false,
        cpu_us: microseconds(usage.ru_utime) + microseconds(usage.ru_stime),
        peak_memory: usage.ru_maxrss.unsigned_abs() * 1024,
    }
}
