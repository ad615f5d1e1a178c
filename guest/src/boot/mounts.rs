//! The guest's file systems. The image may lack any folder, or have something else in its place.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::OwnedFd;

use rustix::fs::{CWD, FileType, Mode};
use rustix::io;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};

use super::ext4;
use crate::error::{Context, Result};
use crate::memory::Budget;

const IMAGE_DISK: &str = "/dev/vda";
pub const SCRATCH_DISK: &str = "/dev/vdb";
/// No background threads, and no cache to flush. A deleted file's blocks go back to the host at once.
const SCRATCH_OPTIONS: &CStr = c"discard,noinit_itable,no_prefetch_block_bitmaps,nobarrier,noblock_validity";
const OVERLAY_OPTIONS: &CStr =
    c"lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on,index=on,xino=on";
/// Where container engines keep their layers, under `/var/lib`.
pub const ENGINES: [&str; 3] = ["containerd", "containers", "docker"];

/// Lays the scratch disk over the image and makes the result the root.
pub fn enter_root() -> Result<()> {
    mount("devtmpfs", "devtmpfs", c"/dev", MountFlags::NOSUID, c"")?;
    mount(IMAGE_DISK, "erofs", c"/image", MountFlags::RDONLY, c"")?;
    match std::env::var_os(cinderbox_protocol::RECOVERY_VARIABLE) {
        Some(_) => merge_used_disk()?,
        None => merge_scratch_disk(std::env::var_os(cinderbox_protocol::REBOOT_VARIABLE).is_none())?,
    }
    // After a chroot alone, the kernel would refuse to create user namespaces.
    rustix::process::chdir(c"/merged")
        .and_then(|()| rustix::mount::mount_move(c".", c"/"))
        .and_then(|()| rustix::process::chroot(c"."))
        .or_cannot("switch to the new root")
}

fn merge_scratch_disk(is_blank: bool) -> Result<()> {
    if is_blank {
        format_scratch_disk().or_cannot(format_args!("format the scratch disk {SCRATCH_DISK}"))?;
    }
    // With access times, merely running a program would write to the disk.
    mount(SCRATCH_DISK, "ext4", c"/scratch", MountFlags::NOATIME, SCRATCH_OPTIONS)?;
    stop_bitmap_prefetch();
    mount("overlay", "overlay", c"/merged", MountFlags::NOATIME, OVERLAY_OPTIONS)?;
    ENGINES.into_iter().for_each(|engine| _ = bypass_overlay(engine));
    Ok(())
}

/// The disk of a guest that died has no journal, and its bitmaps may be behind. A write could hit a file's blocks, so
/// it becomes one more lower layer.
#[cold]
fn merge_used_disk() -> Result<()> {
    mount(SCRATCH_DISK, "ext4", c"/scratch", MountFlags::RDONLY, c"noblock_validity")?;
    mount("tmpfs", "tmpfs", c"/memory", MountFlags::empty(), c"")?;
    [c"/memory/upper", c"/memory/work"].into_iter().try_for_each(|folder| ensure_folder(folder).map(drop))?;
    let options = c"lowerdir=/scratch/upper:/image,upperdir=/memory/upper,workdir=/memory/work,redirect_dir=on";
    mount("overlay", "overlay", c"/merged", MountFlags::NOATIME, options)?;
    for engine in ENGINES {
        let _ = rustix::mount::mount_bind(format!("/scratch/work/{engine}"), format!("/merged/var/lib/{engine}"));
    }
    Ok(())
}

/// At its first allocation ext4 would prepare the bitmaps of 32 block groups, to save seeks. Here there is nothing to
/// read, since it makes them up, and most guests never leave the first group. No mount option says so.
fn stop_bitmap_prefetch() {
    if mount("sysfs", "sysfs", c"/sys", MountFlags::empty(), c"").is_ok() {
        let _ = std::fs::write("/sys/fs/ext4/vdb/mb_prefetch", "1");
    }
}

/// An overlay cannot be the upper layer of another, so the folder gets a part of the scratch disk itself. It stays as
/// it is if the image has files in it, or has no `/var/lib`.
fn bypass_overlay(engine: &str) -> std::io::Result<()> {
    // The overlay keeps to `work/work` and `work/index`. At the top of the disk, each would open a block group.
    let (source, target) = (format!("/scratch/work/{engine}"), format!("/merged/var/lib/{engine}"));
    if std::fs::create_dir(&target).is_ok() || std::fs::read_dir(&target)?.next().is_none() {
        std::fs::create_dir_all(&source)?;
        rustix::mount::mount_bind(source, target)?;
    }
    Ok(())
}

fn format_scratch_disk() -> std::io::Result<()> {
    let mut disk = File::options().write(true).open(SCRATCH_DISK)?;
    let size = disk.seek(SeekFrom::End(0))?;
    ext4::format(&disk, size)
}

/// Adds the kernel's file systems and the usual folders to the root.
pub fn furnish_root() -> Result<()> {
    let no_devices = MountFlags::NOSUID | MountFlags::NODEV;
    let inert = no_devices | MountFlags::NOEXEC;
    let shm_options = CString::new(format!("mode=1777,size={}", Budget::measure().shared_memory));
    mount("proc", "proc", c"/proc", inert, c"")?;
    mount("sysfs", "sysfs", c"/sys", inert, c"")?;
    // Small, so that output to a misspelt device cannot use up the memory.
    mount("devtmpfs", "devtmpfs", c"/dev", MountFlags::NOSUID, c"size=4m")?;
    mount("devpts", "devpts", c"/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, c"gid=5,mode=620,ptmxmode=666")?;
    mount("shm", "tmpfs", c"/dev/shm", no_devices, &shm_options.or_cannot("size /dev/shm")?)?;
    mount("mqueue", "mqueue", c"/dev/mqueue", inert, c"")?;
    for (link, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        rustix::fs::symlink(target, link).or_cannot(format_args!("create {link}"))?;
    }
    ensure_folder(c"/etc")?;
    let shared = Mode::from(0o1777);
    if ensure_folder(c"/tmp")? != shared {
        rustix::fs::chmod(c"/tmp", shared).or_cannot("open /tmp to all users")?;
    }
    Ok(())
}

/// A file in the initramfs that will cover one in the root, so that rewriting it never touches a disk.
pub struct MemoryFile {
    file: File,
    detached_mount: OwnedFd,
}

impl MemoryFile {
    /// Must be called while the initramfs is the root.
    pub fn create(path: &str) -> Result<Self> {
        let file = File::create_new(path).or_cannot(format_args!("create {path}"))?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let detached_mount = rustix::mount::open_tree(CWD, path, flags).or_cannot(format_args!("bind {path}"))?;
        Ok(Self { file, detached_mount })
    }

    pub fn mount_at(self, path: &str) -> Result<File> {
        match rustix::fs::lstat(path).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Ok(FileType::RegularFile) => Ok(()),
            Ok(FileType::Directory) => std::fs::remove_dir_all(path).and_then(|()| File::create_new(path).map(drop)),
            Ok(_) => std::fs::remove_file(path).and_then(|()| File::create_new(path).map(drop)),
            Err(_) => File::create_new(path).map(drop),
        }
        .or_cannot(format_args!("create {path}"))?;
        rustix::mount::move_mount(&self.detached_mount, c"", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .or_cannot(format_args!("mount {path}"))?;
        Ok(self.file)
    }
}

fn mount(source: &str, file_system: &str, target: &CStr, flags: MountFlags, options: &CStr) -> Result<()> {
    ensure_folder(target)?;
    rustix::mount::mount(source, target, file_system, flags, options)
        .or_cannot(format_args!("mount {source} as {file_system} on {target:?}"))
}

/// Makes `path` a folder unless it leads to one, and returns its permissions.
fn ensure_folder(path: &CStr) -> Result<Mode> {
    if let Ok(stat) = rustix::fs::stat(path)
        && FileType::from_raw_mode(stat.st_mode).is_dir()
    {
        return Ok(Mode::from_raw_mode(stat.st_mode));
    }
    let mode = Mode::from(0o755);
    match rustix::fs::mkdir(path, mode) {
        Err(io::Errno::EXIST) => rustix::fs::unlink(path).and_then(|()| rustix::fs::mkdir(path, mode)),
        outcome => outcome,
    }
    .or_cannot(format_args!("create the folder {path:?}"))?;
    Ok(mode)
}
