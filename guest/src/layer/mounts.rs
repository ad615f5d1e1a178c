//! The mounts of one RUN line. The host has put their contents and their mount points into the image.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_protocol::layer::HIDDEN;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::{Context, Result};

pub fn mount_all(arguments: &[OsString]) -> Result<()> {
    let root = super::bare_root()?;
    for [kind, source, target] in arguments.as_chunks().0 {
        let target = Path::new(target);
        match kind.as_bytes() {
            b"tmpfs" => mount_tmpfs(source.as_bytes(), target),
            kind => bind(&root.join(HIDDEN).join(source), target, kind == b"rw"),
        }
        .or_cannot(format_args!("mount {}", target.display()))?;
    }
    rustix::mount::unmount(&root, UnmountFlags::DETACH).or_cannot("unmount the second root")?;
    fs::remove_dir(&root).or_cannot("remove its folder")
}

fn mount_tmpfs(options: &[u8], target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(rustix::mount::mount("tmpfs", target, "tmpfs", MountFlags::NOSUID, &*CString::new(options)?)?)
}

fn bind(source: &Path, target: &Path, is_writable: bool) -> io::Result<()> {
    // It is missing where another file system covers the image, as in /dev.
    if !target.exists() {
        fs::create_dir_all(if source.is_dir() { target } else { target.parent().unwrap_or(target) })?;
        if !source.is_dir() {
            File::create(target)?;
        }
    }
    rustix::mount::mount_bind(source, target)?;
    if !is_writable {
        rustix::mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, c"")?;
    }
    Ok(())
}
