//! Passes this process's signals on to the command.

use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use cinderbox_sandbox::{Control, Error, Result};
use libc::c_int;

const FORWARDED: [c_int; 6] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// The pipe through which the handler wakes the forwarding thread.
static PIPE: AtomicI32 = AtomicI32::new(-1);
static OVERDUE: AtomicBool = AtomicBool::new(false);

type Handler = extern "C" fn(c_int, &libc::siginfo_t, *mut libc::c_void);

/// Makes a write to a closed pipe or past `ulimit -f` an error that can be explained, and not the end of the process.
/// A caller that ignores its children's ends would also keep this process from learning how its own ended.
pub fn prepare() {
    // SAFETY: the default action is no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    for signal in [libc::SIGPIPE, libc::SIGXFSZ] {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// With a `terminal`, changes of the window's size are passed on too.
pub fn forward(control: Control, terminal: bool) -> Result<()> {
    let deliver = move |signal: u8, to_group| {
        // A guest that does not answer has ended the sandbox, and the waiting thread says so.
        let _ = match to_group {
            _ if c_int::from(signal) == libc::SIGWINCH => control.resize(crate::terminal::size()),
            true => control.signal_group(signal.into()),
            false => control.signal(signal.into()),
        };
    };
    forward_with(deliver, terminal)
}

/// Calls `deliver` with each signal, and with whether it is for the whole foreground job, as a terminal's is.
pub fn forward_with(deliver: impl Fn(u8, bool) + Send + 'static, terminal: bool) -> Result<()> {
    extern "C" fn note(signal: c_int, info: &libc::siginfo_t, _: *mut libc::c_void) {
        let record = [signal.to_le_bytes()[0], u8::from(info.si_code == libc::SI_KERNEL)];
        // SAFETY: the pipe is never closed. rustix leaves `errno` alone, as a handler must.
        let pipe = unsafe { std::os::fd::BorrowedFd::borrow_raw(PIPE.load(Ordering::Relaxed)) };
        let _ = rustix::io::write(pipe, &record);
    }
    let failed = |error: io::Error| Error::io("forward signals", &error);
    let (mut notes, pipe) = io::pipe().map_err(failed)?;
    rustix::io::ioctl_fionbio(&pipe, true).map_err(|error| failed(error.into()))?;
    PIPE.store(pipe.into_raw_fd(), Ordering::Relaxed);
    let forwarder = std::thread::Builder::new().name("signals".into()).spawn(move || {
        let mut record = [0; 2];
        while notes.read_exact(&mut record).is_ok() {
            deliver(record[0], record[1] == 1);
        }
    });
    forwarder.map_err(failed)?;
    FORWARDED
        .into_iter()
        .chain(terminal.then_some(libc::SIGWINCH))
        .for_each(|signal| handle(signal, note, libc::SA_RESTART));
    Ok(())
}

/// From `limit` on, interrupts every write that is stuck, and makes [`overdue`] true. Otherwise a reader that has
/// stalled would keep cinderbox alive past its time limit.
pub fn interrupt_after(limit: Duration) {
    extern "C" fn expire(_: c_int, _: &libc::siginfo_t, _: *mut libc::c_void) {
        OVERDUE.store(true, Ordering::Relaxed);
    }
    handle(libc::SIGALRM, expire, 0);
    let seconds = |tv_sec: i64| libc::timeval { tv_sec, tv_usec: 0 };
    let first = seconds(i32::try_from(limit.as_secs().saturating_add(2)).unwrap_or(i32::MAX).into());
    let timer = libc::itimerval { it_value: first, it_interval: seconds(1) };
    // SAFETY: the call only reads `timer`.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) };
}

pub fn overdue() -> bool {
    OVERDUE.load(Ordering::Relaxed)
}

/// A hang-up that the caller ignores, as `nohup` does, stays ignored.
fn handle(signal: c_int, handler: Handler, flags: c_int) {
    // SAFETY: zeros are a valid `sigaction`, with an empty mask.
    let (mut action, mut before): (libc::sigaction, libc::sigaction) = unsafe { std::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO | flags);
    // SAFETY: both handlers do only what is safe in a signal handler.
    unsafe { libc::sigaction(signal, &action, &mut before) };
    if signal == libc::SIGHUP && before.sa_sigaction == libc::SIG_IGN {
        // SAFETY: this puts back what was there.
        unsafe { libc::sigaction(signal, &before, std::ptr::null_mut()) };
    }
}
