//! The cgroups: one for the whole workload, which limits and freezes it, and in that one per command, to kill it.
//!
//! Commands see the workload's as the root. So the cgroups that a container engine makes are within it too.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};
use rustix::process::WaitOptions;

use crate::error::{Context, Result};
use crate::events::{Poller, Source};
use crate::launch::vfork::vfork_into;

/// All user processes.
pub struct Workload {
    folder: OwnedFd,
    memory_events: OwnedFd,
    max_processes: Option<u32>,
    frozen: bool,
}

impl Workload {
    pub fn create(memory_limit: usize) -> Result<Self> {
        let root = open_root().or_cannot("open the root cgroup")?;
        // A kernel of the user's, or of an earlier release, may have only those that the agent needs.
        write(&root, c"cgroup.subtree_control", "+memory +pids +cpu +cpuset +io")
            .or_else(|_| write(&root, c"cgroup.subtree_control", "+memory +pids"))?;
        let folder = make(&root, c"workload")?;
        // Closing it would unmount, and so wait for an RCU grace period.
        std::mem::forget(root);
        show_as_root(folder.as_fd()).or_cannot("mount the workload's cgroup")?;
        write(&folder, c"memory.max", &memory_limit.to_string())?;
        let memory_events = open(&folder, c"memory.events", OFlags::RDONLY).or_cannot("open memory.events")?;
        Ok(Self { folder, memory_events, max_processes: None, frozen: false })
    }

    pub fn limit_processes(&mut self, max: Option<u32>) -> Result<()> {
        if max != self.max_processes {
            // The kernel refuses numbers beyond the most process ids that it can have.
            let reachable = max.filter(|&max| max <= 1 << 22);
            write(&self.folder, c"pids.max", &reachable.map_or("max".into(), |max| max.to_string()))?;
            self.max_processes = max;
        }
        Ok(())
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    pub fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        if frozen != self.frozen {
            write(&self.folder, c"cgroup.freeze", if frozen { "1" } else { "0" })?;
            self.frozen = frozen;
        }
        Ok(())
    }

    pub fn watch(&self, poller: &Poller) -> Result<Watch> {
        Watch::new(&self.folder, poller, Source::AwaitedCgroup)
    }

    /// Sends `SIGKILL` to all, which ends frozen ones too.
    pub fn kill(&self, poller: &Poller) -> Result<Watch> {
        write(&self.folder, c"cgroup.kill", "1")?;
        self.watch(poller)
    }

    /// How many user processes the kernel has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        read_counter(&self.memory_events, b"oom_kill ").unwrap_or(0)
    }

    /// The line that begins with `key` in the file `name`.
    pub fn counter(&self, name: &CStr, key: &'static [u8]) -> Result<Counter> {
        Ok(Counter { file: open(&self.folder, name, OFlags::RDONLY).or_cannot(format_args!("open {name:?}"))?, key })
    }

    pub fn add_command(&self, id: u64) -> Result<CommandGroup> {
        let name = CString::new(format!("command-{id}")).or_cannot("name a cgroup")?;
        Ok(CommandGroup { folder: make(&self.folder, &name)?, name, watch: None })
    }
}

/// One command and all its descendants. It has no controllers, which makes it cheap to create and remove.
pub struct CommandGroup {
    folder: OwnedFd,
    name: CString,
    watch: Option<Watch>,
}

impl CommandGroup {
    /// Sends `SIGKILL` to every member, and returns a watch that tells when they are gone.
    pub fn kill(&self, poller: &Poller) -> Result<Watch> {
        write(&self.folder, c"cgroup.kill", "1")?;
        Watch::new(&self.folder, poller, Source::AwaitedCgroup)
    }

    /// Removes the cgroup and says whether it is gone.
    pub fn remove(&self, workload: &Workload) -> bool {
        remove_tree(workload.folder.as_fd(), &self.name) != Err(Errno::BUSY)
    }

    /// Removes the cgroup and returns true, or arranges for `retry` to fire when that may have become possible.
    pub fn remove_or_watch(&mut self, workload: &Workload, poller: &Poller, retry: Source) -> bool {
        if self.watch.is_none() {
            if self.remove(workload) {
                return true;
            }
            self.watch = Watch::new(&self.folder, poller, retry).ok();
        }
        self.watch.as_ref().is_some_and(Watch::is_empty) && self.remove(workload)
    }
}

impl AsFd for CommandGroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

/// A number in a file of events, which wakes a poller when it changes.
pub struct Counter {
    file: OwnedFd,
    key: &'static [u8],
}

impl Counter {
    pub fn read(&self) -> u64 {
        read_counter(&self.file, self.key).unwrap_or(0)
    }
}

impl AsFd for Counter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// An open `cgroup.events`, which wakes the agent when it changes.
pub struct Watch(OwnedFd);

impl Watch {
    fn new(folder: &OwnedFd, poller: &Poller, source: Source) -> Result<Self> {
        let file = open(folder, c"cgroup.events", OFlags::RDONLY).or_cannot("open cgroup.events")?;
        poller.watch(&file, source)?;
        Ok(Self(file))
    }

    /// Also true of a cgroup that was removed, whose files can no longer be read.
    pub fn is_empty(&self) -> bool {
        read_counter(&self.0, b"populated ") != Some(1)
    }

    pub fn is_frozen(&self) -> bool {
        read_counter(&self.0, b"frozen ") == Some(1)
    }
}

/// The whole hierarchy, in a mount that is attached nowhere.
fn open_root() -> io::Result<OwnedFd> {
    let file_system = rustix::mount::fsopen("cgroup2", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&file_system)?;
    rustix::mount::fsmount(&file_system, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// Enters a cgroup namespace whose root is `cgroup`, and mounts that. Only a member of `cgroup` can create one.
fn show_as_root(cgroup: BorrowedFd) -> io::Result<()> {
    let mut namespace = Err(Errno::CHILD);
    let mut create = || namespace = open(rustix::fs::CWD, c"/proc/self/ns/cgroup", OFlags::RDONLY);
    let child = vfork_into(cgroup, libc::CLONE_NEWCGROUP | libc::CLONE_FILES, &mut create)?;
    rustix::process::waitpid(Some(child), WaitOptions::empty())?;
    rustix::thread::move_into_link_name_space(namespace?.as_fd(), None)?;
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount(c"cgroup2", c"/sys/fs/cgroup", c"cgroup2", inert, c"")
}

fn open(folder: impl AsFd, name: &CStr, flags: OFlags) -> io::Result<OwnedFd> {
    rustix::fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())
}

fn make(parent: &OwnedFd, name: &CStr) -> Result<OwnedFd> {
    rustix::fs::mkdirat(parent, name, Mode::from(0o755))
        .and_then(|()| open(parent, name, OFlags::DIRECTORY))
        .or_cannot(format_args!("create the cgroup {name:?}"))
}

fn write(folder: &OwnedFd, name: &CStr, value: &str) -> Result<()> {
    let written = open(folder, name, OFlags::WRONLY).and_then(|file| io::write(file, value.as_bytes()));
    written.map(drop).or_cannot(format_args!("write {value:?} to {name:?}"))
}

fn read_counter(file: &OwnedFd, key: &[u8]) -> Option<u64> {
    let mut text = [0; 256];
    let len = io::pread(file, &mut text, 0).ok()?;
    let value = text[..len].split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(key))?;
    str::from_utf8(value).ok()?.parse().ok()
}

/// Commands may have made cgroups of their own inside theirs.
fn remove_tree(parent: BorrowedFd, name: &CStr) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Err(Errno::BUSY) => {}
        outcome => return outcome,
    }
    let folder = open(parent, name, OFlags::DIRECTORY)?;
    if read_counter(&open(&folder, c"cgroup.events", OFlags::RDONLY)?, b"populated ") == Some(1) {
        return Err(Errno::BUSY);
    }
    for entry in Dir::read_from(&folder)?.flatten() {
        if entry.file_type() == FileType::Directory && ![c".", c".."].contains(&entry.file_name()) {
            remove_tree(folder.as_fd(), entry.file_name())?;
        }
    }
    rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
}
