//! Kernel settings whose defaults suit neither a small machine nor the programs that are written for containers.

use rustix::fs::{Mode, OFlags};

const SYSCTLS: [(&str, &str); 8] = [
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // The kernel derives these from the size of the memory. The workload's cgroup bounds what they can use.
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_watches", "1048576"),
    ("fs/inotify/max_user_instances", "8192"),
    ("fs/fanotify/max_user_marks", "1048576"),
    ("kernel/threads-max", "32768"),
    // Elasticsearch and Wine need more than the default.
    ("vm/max_map_count", "1048576"),
];

/// Elsewhere udev opens these to every user.
const SHARED_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

/// A kernel of the user's, or of an earlier release, may lack any of them.
pub fn apply() {
    let flags = OFlags::CLOEXEC | OFlags::DIRECTORY;
    if let Ok(folder) = rustix::fs::open(c"/proc/sys", flags, Mode::empty()) {
        for (name, value) in SYSCTLS {
            let file = rustix::fs::openat(&folder, name, OFlags::CLOEXEC | OFlags::WRONLY, Mode::empty());
            let _ = file.and_then(|file| rustix::io::write(file, value.as_bytes()));
        }
    }
    for device in SHARED_DEVICES {
        let _ = rustix::fs::chmod(device, Mode::from(0o666));
    }
    // It would tell programs that they can use vsock. CPython's tests then wait for ever for a connection.
    let _ = rustix::fs::unlink(c"/dev/vsock");
}
