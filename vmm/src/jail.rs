//! Leaves a guest that takes the monitor over with nothing to use. Each layer holds without the others.

use std::io;
use std::time::Duration;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};
use minicbor::{Decode, Encode};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use crate::error::{Cause, Context, Result};

/// The user and group that Linux itself uses for "nobody".
const NOBODY: u32 = 65_534;
/// Room for every vsock connection, vCPU and layer. The relay has this jail too, and three for each connection.
const OPEN_FILES: u64 = 4096;
/// Address space beyond the guest's memory: room for the program, and for the buffer of every connection.
const OWN_MEMORY: u64 = 2 << 30;

/// What the supervisor asks of the jail.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Terms {
    /// Refuse to go on without every layer.
    #[n(0)]
    pub strict: bool,
    /// The kernel kills the monitor when its threads together have used this much.
    #[n(1)]
    pub cpu_time: Option<Duration>,
}

/// The layers that a host may deny. The others, seccomp among them, are in force or the monitor does not start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Layers {
    /// It does not run as root. Root of a user namespace with no other user cannot stop being root.
    #[n(0)]
    pub not_root: bool,
    /// It has user and mount namespaces of its own, and an empty root folder.
    #[n(1)]
    pub namespaces: bool,
    #[n(2)]
    pub landlock: bool,
}

impl Layers {
    pub fn missing(self) -> Vec<&'static str> {
        let all =
            [(self.not_root, "a user other than root"), (self.namespaces, "namespaces"), (self.landlock, "Landlock")];
        all.into_iter().filter(|(present, _)| !present).map(|(_, name)| name).collect()
    }
}

/// Applies every layer but [seccomp](crate::seccomp) to this process, which has one thread.
/// It can then map little more than the guest's `memory`, and write no file past `file_size`.
pub fn enter(terms: Terms, memory: u64, file_size: u64) -> Result<Layers> {
    set_limits(memory, file_size).host("limit the monitor's resources")?;
    if let Some(limit) = terms.cpu_time {
        limit_cpu_time(limit).host("limit the monitor's CPU time")?;
    }
    let not_root = give_up_root().is_ok();
    let namespaces = enter_empty_root().is_ok();
    let none = CapabilitySet::empty();
    let capabilities = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, capabilities).host("drop the monitor's capabilities")?;
    rustix::thread::set_no_new_privs(true).host("set no_new_privs")?;
    let layers = Layers { not_root, namespaces, landlock: enter_landlock() };
    match layers.missing() {
        missing if terms.strict && !missing.is_empty() => {
            Err(Cause::Jail.error(format!("a strict jail needs what this host denies: {}", missing.join(", "))))
        }
        _ => Ok(layers),
    }
}

fn set_limits(memory: u64, file_size: u64) -> io::Result<()> {
    // A core dump would hold the guest's memory. Where dumps go to a program, Linux ignores every limit but 1.
    let limits = [
        (Resource::Core, 1),
        (Resource::Fsize, file_size),
        (Resource::Nofile, OPEN_FILES),
        (Resource::As, memory.saturating_add(OWN_MEMORY)),
    ];
    for (resource, wanted) in limits {
        let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(wanted, |most| most.min(wanted)));
        rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}

/// A timer needs no polling, is finer than `RLIMIT_CPU`, and cannot be deleted once seccomp is on.
fn limit_cpu_time(limit: Duration) -> io::Result<()> {
    // SAFETY: zeros are valid for both C structures.
    let (mut event, mut time): (libc::sigevent, libc::itimerspec) = unsafe { std::mem::zeroed() };
    (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
    // A zero would disarm it.
    let limit = limit.max(Duration::from_nanos(1));
    time.it_value.tv_sec = limit.as_secs().try_into().unwrap_or(i64::MAX);
    time.it_value.tv_nsec = limit.subsec_nanos().into();
    let mut timer = std::ptr::null_mut();
    // SAFETY: the calls read `event` and `time`, and write only `timer`.
    let failed = unsafe {
        libc::timer_create(libc::CLOCK_PROCESS_CPUTIME_ID, &mut event, &mut timer) != 0
            || libc::timer_settime(timer, 0, &time, std::ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// It keeps the one capability that [`enter_empty_root`] may need.
fn give_up_root() -> io::Result<()> {
    if rustix::process::geteuid().is_root() || rustix::process::getuid().is_root() {
        let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(group, group, group)?;
        rustix::thread::set_keep_capabilities(true)?;
        rustix::thread::set_thread_res_uid(user, user, user)?;
        // Ubuntu's AppArmor and Debian's sysctl can reserve user namespaces for whoever has this one.
        let admin = rustix::thread::capabilities(None)?.permitted & CapabilitySet::SYS_ADMIN;
        let kept = CapabilitySets { effective: admin, permitted: admin, inheritable: CapabilitySet::empty() };
        rustix::thread::set_capabilities(None, kept)?;
    }
    Ok(())
}

/// The new root is a read-only tmpfs that is attached to no tree, so there is nothing above it. `pivot_root` would
/// give no more, and its unmount waits for an RCU grace period.
fn enter_empty_root() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table could surprise other code, and that stays.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
    let tmpfs = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&tmpfs)?;
    let root = rustix::mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    rustix::process::fchdir(&root)?;
    // Closing it would unmount, and so wait too.
    std::mem::forget(root);
    Ok(rustix::process::chroot(".")?)
}

/// Grants nothing, of all that this kernel's Landlock can deny.
fn enter_landlock() -> bool {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))
        .and_then(|ruleset| ruleset.handle_access(AccessNet::from_all(ABI::V6)))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(ABI::V6)));
    let status = ruleset.and_then(Ruleset::create).and_then(landlock::RulesetCreated::restrict_self);
    status.is_ok_and(|status| status.ruleset != RulesetStatus::NotEnforced)
}
