//! From a bare initramfs to the environment that Linux programs take for granted.

mod ext4;
mod images;
mod mounts;
mod settings;

use std::io::Write;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};

pub use self::images::mount_image;
pub use self::mounts::{ENGINES, SCRATCH_DISK};
use crate::error::{Context, Result, check};
use crate::identity::Identity;
use crate::network::OWN_ADDRESS;

pub fn boot() -> Result<Identity> {
    rustix::process::umask(0o022.into());
    let hosts = mounts::MemoryFile::create("/hosts")?;
    let hostname = mounts::MemoryFile::create("/hostname")?;
    let resolver = mounts::MemoryFile::create("/resolv.conf")?;
    mounts::enter_root()?;
    mounts::furnish_root()?;
    raise_loopback().or_cannot("bring up the loopback interface")?;
    set_limits().or_cannot("set resource limits")?;
    settings::apply();
    let name_server = format!("nameserver {OWN_ADDRESS}\n");
    resolver.mount_at("/etc/resolv.conf")?.write_all(name_server.as_bytes()).or_cannot("write /etc/resolv.conf")?;
    Identity::new(hosts.mount_at("/etc/hosts")?, hostname.mount_at("/etc/hostname")?)
}

/// The kernel assigns 127.0.0.1 and ::1 by itself.
fn raise_loopback() -> rustix::io::Result<()> {
    const IFF_UP: libc::c_short = 1;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: IFF_UP } };
    // SAFETY: this request reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) }).map(drop)
}

/// Commands inherit these.
fn set_limits() -> rustix::io::Result<()> {
    // Enough for bundlers and databases, yet quick for programs that close every possible descriptor.
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?;
    // The workload's cgroup limits processes, for all users alike.
    rustix::process::setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })
}
