//! Folders under the store's `tmp`, in which things are built or taken apart out of sight.
//!
//! Each is locked by its user, so one whose lock is free was left by a process that died.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Store, create_folder, entries, ignore_missing, open_lock};
use crate::base::{Context, Error, ErrorKind, Result, random_name};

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
        let _ = fs::remove_dir_all(&self.root);
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Removes `folder` so that it is whole or absent at every moment. It needs no free space.
pub fn discard(store: &Store, folder: &Path) -> Result<()> {
    let doomed = store.folder("tmp")?.join(random_name());
    fs::rename(folder, &doomed).on("remove", folder)?;
    // If this fails or a sweep got there first, a sweep finishes it.
    let _ = fs::remove_dir_all(&doomed);
    Ok(())
}

/// Removes what dead processes left under `tmp`, and returns how many things that was.
pub fn sweep(store: &Store) -> Result<usize> {
    let mut removed = 0;
    for path in entries(&store.root().join("tmp"))? {
        if !path.is_dir() {
            removed += usize::from(fs::remove_file(&path).is_ok());
            continue;
        }
        let lock = open_lock(&path.join(LOCK));
        // A full disk may have no room for a lock file, and then the folder had none.
        if lock.as_ref().map_or_else(|error| error.kind() == io::ErrorKind::StorageFull, |lock| lock.try_lock().is_ok())
        {
            match ignore_missing(fs::remove_dir_all(&path)) {
                // Someone else is at work on the same remains.
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                other => removed += other.map(|()| 1).on("remove", &path)?,
            }
        }
    }
    Ok(removed)
}
