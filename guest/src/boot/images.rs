//! Mounting the images that the host has attached as further disks, after a boot or a restore.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::time::{Duration, Instant};

use cinderbox_protocol::{Mount, is_reserved_path};
use rustix::mount::MountFlags;

use crate::error::{Context, Result};

/// The image, the scratch disk and vsock have the slots before those of the mounts.
const FIRST_SLOT: u32 = 3;
const BIND: &str = "/sys/bus/platform/drivers/virtio-mmio/bind";
const EROFS_MAGIC: rustix::fs::FsWord = 0xe0f5_e1e2;
const RESIZE_TIMEOUT: Duration = Duration::from_secs(20);

#[cold]
pub fn mount_image(Mount { slot, path }: &Mount) -> Result<()> {
    // Disks are named in the order in which they are found, and slots are filled in order.
    let disk = format!("/dev/vd{}", char::from(b'c'.saturating_add(*slot)));
    let opened = open_disk(&disk, *slot).or_cannot(format_args!("open the disk {disk} for {path}"))?;
    let mounted = mount_disk(&disk, path).or_cannot(format_args!("mount an image at {path}"));
    // The last close would make the kernel flush the disk, and the mount open it anew.
    drop(opened);
    mounted
}

fn open_disk(path: &str, slot: u8) -> io::Result<File> {
    let mut disk = match File::open(path) {
        // The slot was empty when the kernel looked at it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            fs::write(BIND, format!("virtio-mmio.{}", FIRST_SLOT + u32::from(slot)))?;
            File::open(path)?
        }
        other => other?,
    };
    // A template's disk is empty until a kernel thread has read its new size.
    let deadline = Instant::now() + RESIZE_TIMEOUT;
    while disk.seek(SeekFrom::End(0))? == 0 {
        if Instant::now() > deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::yield_now();
    }
    Ok(disk)
}

fn mount_disk(disk: &str, path: &str) -> io::Result<()> {
    fs::create_dir_all(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::Error::other("something that is not a folder is there"),
        _ => error,
    })?;
    // The host has checked the path, but cannot know where symbolic links lead.
    let target = fs::canonicalize(path)?;
    if is_reserved_path(&target) {
        return Err(io::Error::other(format!("it leads to {}, which the guest needs", target.display())));
    }
    if rustix::fs::statfs(&target)?.f_type == EROFS_MAGIC {
        return Err(io::Error::other("it leads into another mount"));
    }
    // A data set must not give root to a command that runs without it.
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(rustix::mount::mount(disk, &target, "erofs", flags, c"")?)
}
