//! The monitor's only voice: events on the control socket, from any thread.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::control::{self, Event};
use crate::{Cause, lock};

/// A guest can cause log lines at will.
const MAX_LOG_LINES: u32 = 200;

static SOCKET: Mutex<Option<&'static UnixStream>> = Mutex::new(None);

/// Sends events, log lines and panics to `socket` from now on.
pub fn direct_to(socket: &'static UnixStream) {
    *lock(&SOCKET) = Some(socket);
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    std::panic::set_hook(Box::new(|panic| exit(&Event::Failed(Cause::Host.error(format!("the monitor {panic}"))))));
}

/// If the supervisor has gone, the event loop learns of it and exits.
pub fn send(event: &Event) {
    send_with(event, &[]);
}

pub fn send_with(event: &Event, files: &[BorrowedFd<'_>]) {
    if let Some(socket) = *lock(&SOCKET) {
        let _ = control::send(socket, event, files);
    }
}

/// Ends the monitor, and says why first: the supervisor does not wait for the kernel to take the guest apart.
pub fn exit(event: &Event) -> ! {
    send(event);
    exit_silently()
}

pub fn exit_silently() -> ! {
    // SAFETY: `_exit` runs no handler that could race with the other threads.
    unsafe { libc::_exit(0) }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        static LINES: AtomicU32 = AtomicU32::new(0);
        let count = |lines: u32| (lines <= MAX_LOG_LINES).then_some(lines + 1);
        match LINES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count) {
            Ok(MAX_LOG_LINES) => send(&Event::Log("further lines are dropped".into())),
            Ok(_) => send(&Event::Log(record.args().to_string())),
            Err(_) => {}
        }
    }

    fn flush(&self) {}
}
