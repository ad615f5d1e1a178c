//! Starts the monitor and the supervisor.
//!
//! Neither is a fork, which would leave the caller's memory, secrets included, within reach of a guest that breaks out.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::Store;
use crate::carried::MONITOR;

const SUPERVISOR: &str = "cinderbox-supervisor";

/// Starts the store's copy of the monitor, or one in memory where the store is full or forbids programs.
pub fn spawn_monitor(store: Option<&Store>) -> io::Result<(Child, UnixStream)> {
    let stored = store.and_then(|store| MONITOR.stored(store).ok());
    if let Some(Ok(started)) = stored.map(|path| spawn(&path, MONITOR.name)) {
        return Ok(started);
    }
    let copy = MONITOR.in_memory()?;
    spawn(format!("/proc/self/fd/{}", copy.as_raw_fd()).as_ref(), MONITOR.name)
}

/// Starts the calling program again, which [`take_over`] turns into a supervisor.
pub fn spawn_supervisor() -> io::Result<(Child, UnixStream)> {
    spawn("/proc/self/exe".as_ref(), SUPERVISOR)
}

/// Starts `program` with a socket as its standard input, no other stream and no environment. It has a process group
/// of its own, so that a terminal's signals do not reach it.
fn spawn(program: &Path, name: &str) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(program);
    command.arg0(name).env_clear().process_group(0);
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    Ok((command.spawn()?, ours))
}

/// glibc calls each entry of this section with the program's arguments.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn(c_int, *const *const c_char) = take_over;

extern "C" fn take_over(count: c_int, arguments: *const *const c_char) {
    // SAFETY: the first of `count` arguments is a C string that lives as long as the process.
    let role = if count == 1 { unsafe { CStr::from_ptr(*arguments) } } else { return };
    if role.to_str() == Ok(SUPERVISOR) {
        cinderbox_vmm::detach(role);
        crate::lasting::supervisor::main()
    }
    if role.to_str() == Ok(crate::emulated::inside::PROGRAM) {
        crate::emulated::inside::main()
    }
}
