//! Starts the calling program again in another role, and takes over such a copy before its `main`.
//!
//! A fork alone would leave the caller's memory, secrets included, within reach of a guest that breaks out.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

pub const MONITOR: &str = "cinderbox-monitor";
pub const SUPERVISOR: &str = "cinderbox-supervisor";

/// Starts `role` with a socket as its standard input, no other stream and no environment. It has a process group
/// of its own, so that a terminal's signals do not reach it.
pub fn spawn(role: &str) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0(role).env_clear().process_group(0);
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
    let main: fn() -> ! = match role.to_str() {
        Ok(MONITOR) => || cinderbox_vmm::main(crate::vm::INITRAMFS),
        Ok(SUPERVISOR) => crate::lasting::supervisor::main,
        _ => return,
    };
    close_leaked_descriptors();
    for signal in [libc::SIGPIPE, libc::SIGXFSZ] {
        // SAFETY: ignoring a signal installs no handler. The write that would have raised it fails instead.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    // SAFETY: the default action is no handler. A supervisor has to reap its monitor itself.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let _ = rustix::thread::set_name(role);
    main()
}

fn close_leaked_descriptors() {
    // SAFETY: no descriptor above the standard three is owned yet: any that is open leaked from the caller.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } == 0 {
        return;
    }
    // Linux before 5.9 lacks that call, and the seccomp profiles of older containers deny it.
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: as above. The listing's own descriptor is closed already, and its number is unused.
        unsafe { libc::close(descriptor) };
    }
}
