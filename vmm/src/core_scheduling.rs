//! Asks Linux to let no other process share a core with this one, where a core has several threads.

use std::io;
use std::sync::OnceLock;

use libc::{PR_SCHED_CORE_SCOPE_THREAD, PR_SCHED_CORE_SCOPE_THREAD_GROUP, c_int};

use crate::error::{Context, Result};
use crate::seccomp::{self, Stage};

const STACK_SIZE: usize = 64 << 10;

/// Whether this host's Linux has core scheduling, and its CPU has SMT.
pub fn is_offered() -> bool {
    control(libc::PR_SCHED_CORE_GET, PR_SCHED_CORE_SCOPE_THREAD, Some(&mut 0)).is_ok()
}

/// Call it once all other threads exist.
///
/// If no process on the host uses core scheduling yet, Linux first waits for an RCU grace period, which is longer
/// than a restore. No other sandbox runs in that case, so unless `strict`, a thread waits while the guest starts.
pub fn request(strict: bool) -> Result<()> {
    static CONFINED: OnceLock<Result<()>> = OnceLock::new();
    if !is_offered() {
        return Ok(());
    }
    if strict {
        return create_cookie();
    }
    let thread = std::thread::Builder::new().name("core-scheduling".into()).stack_size(STACK_SIZE);
    let spawned = thread.spawn(|| {
        let _ = CONFINED.set(seccomp::confine(Stage::CoreScheduling));
        if let Err(error) = create_cookie() {
            log::warn!("{error}");
        }
        // Its filter has no way for one thread to end.
        loop {
            std::thread::park();
        }
    });
    spawned.host("start a thread")?;
    CONFINED.wait().clone()
}

fn create_cookie() -> Result<()> {
    control(libc::PR_SCHED_CORE_CREATE, PR_SCHED_CORE_SCOPE_THREAD_GROUP, None).host("ask for core scheduling")
}

fn control(command: c_int, scope: c_int, cookie: Option<&mut u64>) -> io::Result<()> {
    let cookie = cookie.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let this_process = 0_i64;
    // SAFETY: the kernel writes only to `cookie`.
    let result =
        unsafe { libc::prctl(libc::PR_SCHED_CORE, i64::from(command), this_process, i64::from(scope), cookie) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
