//! Folders under the store's `tmp`, in which things are built or taken apart out of sight.
//!
//! Each is locked by its user, so one whose lock is free was left by a process that died.

pub mod replace;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

use super::{Store, create_folder, entries, ignore_missing, open_lock};
use crate::base::{Context, Error, ErrorKind, Result, path_from_bytes, random_name};

const LOCK: &str = "lock";

/// Removed when dropped, with whatever was not published.
#[derive(Debug)]
pub struct Staging {
    root: PathBuf,
    lock: File,
}

impl Staging {
    pub fn new(store: &Store) -> Result<Self> {
        let tmp = store.folder("tmp")?;
        loop {
            let root = tmp.join(random_name());
            create_folder(&root)?;
            // Until it is locked, a sweep may take the new folder for an abandoned one.
            let lock = match open_lock(&root.join(LOCK)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                other => other.on("write to", &root)?,
            };
            lock.lock().on("lock", &root)?;
            if lock.metadata().on("inspect", &root)?.nlink() > 0 {
                let staging = Self { root, lock };
                create_folder(&staging.path())?;
                return Ok(staging);
            }
        }
    }

    /// The folder to fill.
    pub fn path(&self) -> PathBuf {
        self.root.join("work")
    }

    /// Another process that works in the folder holds this too, so that no sweep takes it away meanwhile.
    pub fn lock(&self) -> &File {
        &self.lock
    }

    /// Syncs the folder and its files, and then gives it its name, durably.
    pub fn publish(&self, to: &Path) -> Result<()> {
        for path in entries(&self.path())?.iter().chain([&self.path()]) {
            sync(path).on("write", path)?;
        }
        rename(&self.path(), to)?;
        sync(to.parent().unwrap_or(to)).on("create", to)
    }
}

/// Names a folder. A name that is taken stays as it is, because its folder is never empty.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    create_folder(to.parent().unwrap_or(to))?;
    match fs::rename(from, to) {
        Err(error) if matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists) => {
            Err(Error::new(ErrorKind::Exists, format!("{} exists already", to.display()), ""))
        }
        other => other.on("create", to),
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = remove_all(&self.root);
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Removes `folder` so that it is whole or unusable at every moment. It needs no free space.
pub fn discard(store: &Store, folder: &Path) -> Result<()> {
    let doomed = store.folder("tmp")?.join(random_name());
    match fs::rename(folder, &doomed) {
        // overlayfs cannot rename a folder of a lower layer. Nothing opens it once the file that describes it is gone.
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            for name in ["state", "record", "info"] {
                ignore_missing(fs::remove_file(folder.join(name))).on("remove", folder)?;
            }
            remove_all(folder).on("remove", folder)
        }
        renamed => {
            renamed.on("remove", folder)?;
            // If this fails or a sweep got there first, a sweep finishes it.
            let _ = remove_all(&doomed);
            Ok(())
        }
    }
}

/// What came of removing several things.
#[derive(Default)]
pub struct Swept {
    pub removed: usize,
    /// Why each of the others could not be removed.
    pub stuck: Vec<Error>,
}

impl FromIterator<Result<()>> for Swept {
    fn from_iter<T: IntoIterator<Item = Result<()>>>(removals: T) -> Self {
        let mut swept = Self::default();
        for removal in removals {
            swept.removed += usize::from(removal.is_ok());
            swept.stuck.extend(removal.err());
        }
        swept
    }
}

/// Removes what dead processes left under `tmp`. What it cannot remove, such as a busy file on NFS, stays for later.
pub fn sweep(store: &Store) -> Swept {
    let mut swept = Swept::default();
    for path in entries(&store.root().join("tmp")).unwrap_or_default() {
        let lock = path.is_dir().then(|| open_lock(&path.join(LOCK)));
        let is_in_use = match &lock {
            Some(Ok(lock)) => lock.try_lock().is_err(),
            Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                swept.stuck.push(Error::io(format_args!("remove {}", path.display()), error));
                continue;
            }
            // A full disk may have no room for a lock file, and then the folder had none.
            Some(Err(error)) => error.kind() != io::ErrorKind::StorageFull,
            None => false,
        };
        if is_in_use {
            continue;
        }
        match remove_all(&path) {
            Ok(()) => swept.removed += 1,
            // Someone else is at work on the same remains.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            Err(error) => swept.stuck.push(Error::io(format_args!("remove {}", path.display()), &error)),
        }
    }
    swept
}

/// Unlike `fs::remove_dir_all` it goes on after a failure, so that one busy file keeps no large one beside it.
fn remove_all(path: &Path) -> io::Result<()> {
    ignore_missing(remove_at(CWD, path))
}

/// It works from folder to folder, since a guest's tree may be deeper than a path can say.
fn remove_at(parent: BorrowedFd<'_>, name: &Path) -> io::Result<()> {
    let Err(not_a_file) = rustix::fs::unlinkat(parent, name, AtFlags::empty()) else { return Ok(()) };
    let open =
        || rustix::fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    // An unpacked archive may have folders that not even their owner can read or write to.
    let folder = match open() {
        Err(Errno::NOTDIR | Errno::LOOP) => return Err(not_a_file.into()),
        Err(Errno::ACCESS) => rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty()).and_then(|()| open())?,
        other => other?,
    };
    let _ = rustix::fs::fchmod(&folder, Mode::RWXU);
    let entries: Vec<_> = Dir::read_from(&folder)?.map_while(rustix::io::Result::ok).collect();
    let names = entries.iter().map(|entry| entry.file_name().to_bytes()).filter(|name| !matches!(*name, b"." | b".."));
    let inside = names.map(|name| ignore_missing(remove_at(folder.as_fd(), path_from_bytes(name))));
    inside.fold(Ok(()), io::Result::and)?;
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_goes_however_deep_and_closed_it_is_and_no_link_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let script = "mkdir kept tree; touch kept/file; ln -s ../kept tree; cd tree; name=$(printf %0200d 0)
            for _ in {1..30}; do mkdir $name; cd $name; done; mkdir -p closed/inner; chmod 0 closed";
        assert!(
            std::process::Command::new("bash").args(["-ec", script]).current_dir(&folder).status().unwrap().success()
        );
        remove_all(&folder.path().join("tree")).unwrap();
        assert_eq!(entries(folder.path()).unwrap(), [folder.path().join("kept")]);
        assert!(folder.path().join("kept/file").exists());
    }
}
