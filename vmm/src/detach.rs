//! The first step of a process that cinderbox starts: shedding what it inherited.

use std::ffi::{CStr, c_int};

/// Closes all but the standard streams, resets the signals that matter, and takes `name`.
/// Call it before anything has opened a file.
pub fn detach(name: &CStr) {
    close_leaked_descriptors();
    for signal in [libc::SIGPIPE, libc::SIGXFSZ] {
        // SAFETY: ignoring a signal installs no handler. The write that would have raised it fails instead.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    // SAFETY: the default action is no handler. A supervisor has to reap its monitor itself.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let _ = rustix::thread::set_name(name);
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
