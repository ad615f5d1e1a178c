//! Giving a snapshot's name to a new one, while others read it.
//!
//! The name leads to a whole snapshot at every moment. Readers take no lock, and begin again if its state has changed.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{STATE_FILE, checksum};
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::{Staging, sync};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::{Store, entries, snapshots, wait_for_lock, working_sets};

/// Replacements that go file by file take turns on it.
const LOCK: &str = "replace-lock";

/// Makes the snapshot in `staging` durable, and then gives it `name`, whether or not that is taken.
pub fn replace(store: &Store, staging: &Staging, name: &str) -> Result<()> {
    let target = snapshots::folder(store, name)?;
    loop {
        match snapshots::publish(staging, &target, name) {
            Err(error) if error.kind() == ErrorKind::Exists => {}
            published => return published,
        }
        // The old one goes with the staging folder.
        match rustix::fs::renameat_with(CWD, staging.path(), CWD, &target, RenameFlags::EXCHANGE) {
            // It has just been removed.
            Err(Errno::NOENT) => continue,
            // NFS has no exchange, and overlayfs none for a folder of a lower layer.
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP | Errno::XDEV) => {
                let _turn = wait_for_lock(&store.root().join(LOCK))?;
                replace_files(&staging.path(), &target, name)?;
            }
            exchanged => {
                exchanged.on("replace", &target)?;
                sync(target.parent().unwrap_or(&target)).on("replace", &target)?;
            }
        }
        working_sets::remove(store, name);
        return Ok(());
    }
}

/// Each layer has a name of its own, so both snapshots' layers can share a folder until the state is renamed.
/// Two different images cannot.
fn replace_files(from: &Path, target: &Path, name: &str) -> Result<()> {
    // If the snapshot is removed meanwhile, no file goes to a later one of its name.
    let folder = File::open(target).on("replace", target)?;
    let to = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    let files = entries(from)?;
    let names: Vec<_> = files.iter().filter_map(|path| path.file_name()).collect();
    let (present, missing): (Vec<_>, Vec<_>) = names.iter().copied().partition(|file| to.join(file).exists());
    for file in present.into_iter().filter(|file| *file != STATE_FILE) {
        if !is_same(&from.join(file), &to.join(file)).on("read", &target.join(file))? {
            let message = format!("the store's file system cannot replace {name} by a snapshot of other images");
            let remedy = format!("remove it first with `cinderbox snapshot rm {name}`, or choose another name");
            return Err(Error::new(ErrorKind::Host, message, remedy));
        }
    }
    let write = || {
        for file in missing.into_iter().filter(|file| *file != STATE_FILE) {
            fs::hard_link(from.join(file), to.join(file))?;
        }
        folder.sync_all()?;
        fs::rename(from.join(STATE_FILE), to.join(STATE_FILE))?;
        folder.sync_all()
    };
    write().on("replace", target)?;
    for path in entries(&to)?.iter().filter(|path| path.file_name().is_some_and(|file| !names.contains(&file))) {
        // What stays goes with the next replacement, or with the snapshot.
        let _ = fs::remove_file(path);
    }
    Ok(())
}

fn is_same(one: &Path, other: &Path) -> io::Result<bool> {
    let (one, other) = (File::open(one)?, File::open(other)?);
    let (about_one, about_other) = (one.metadata()?, other.metadata()?);
    Ok(about_one.len() == about_other.len()
        && (identity(&about_one) == identity(&about_other) || checksum(&one)? == checksum(&other)?))
}

/// Repeats `read` until the snapshot in `folder` was one and the same throughout.
pub fn read_whole<T>(folder: &Path, mut read: impl FnMut() -> T) -> T {
    let path = folder.join(STATE_FILE);
    loop {
        // While it is open, no other file gets its inode.
        let state = File::open(&path);
        let outcome = read();
        match (state.and_then(|state| state.metadata()), path.metadata()) {
            (Ok(before), Ok(after)) if identity(&before) != identity(&after) => {}
            _ => return outcome,
        }
    }
}

fn identity(file: &fs::Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    /// Its state names its layer.
    fn staged(store: &Store, layer: &str, image: &str) -> Staging {
        let staging = Staging::new(store).unwrap();
        for (name, contents) in [(STATE_FILE, layer), (layer, ""), ("image", image)] {
            fs::write(staging.path().join(name), contents).unwrap();
        }
        staging
    }

    fn read(folder: &Path) -> io::Result<(String, String)> {
        let layer = fs::read_to_string(folder.join(STATE_FILE))?;
        fs::read(folder.join(&layer))?;
        Ok((layer, fs::read_to_string(folder.join("image"))?))
    }

    #[test]
    fn a_reader_gets_one_whole_snapshot_while_two_others_replace_it() {
        let root = tempfile::tempdir().unwrap();
        let (store, is_done) = (Store::at(root.path()).unwrap(), AtomicBool::new(false));
        let folder = snapshots::folder(&store, "s").unwrap();
        let save = |tag: String| replace(&store, &staged(&store, &tag, &tag), "s").unwrap();
        save("first".into());
        std::thread::scope(|scope| {
            let writers = ["a", "b"].map(|who| scope.spawn(move || (0..20).for_each(|n| save(format!("{who}{n}")))));
            scope.spawn(|| {
                while !is_done.load(Ordering::SeqCst) {
                    let (layer, image) = read_whole(&folder, || read(&folder)).unwrap();
                    assert_eq!(layer, image);
                }
            });
            let outcomes = writers.map(|writer| writer.join());
            is_done.store(true, Ordering::SeqCst);
            assert!(outcomes.iter().all(|outcome| outcome.is_ok()));
        });
        assert!(read(&folder).unwrap().0.ends_with("19"));
        assert_eq!((entries(&folder).unwrap().len(), entries(&root.path().join("tmp")).unwrap().len()), (3, 0));
    }

    #[test]
    fn without_an_exchange_only_a_snapshot_of_the_same_image_takes_the_name() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::at(root.path()).unwrap();
        let folder = snapshots::folder(&store, "s").unwrap();
        replace(&store, &staged(&store, "old", "one"), "s").unwrap();
        let refusal = replace_files(&staged(&store, "other", "two").path(), &folder, "s").unwrap_err();
        assert!(refusal.message().contains("other images"));
        assert_eq!(read(&folder).unwrap(), ("old".into(), "one".into()));

        let mut next = Some(staged(&store, "new", "one"));
        let state = read_whole(&folder, || {
            let state = read(&folder).unwrap().0;
            if let Some(next) = next.take() {
                replace_files(&next.path(), &folder, "s").unwrap();
            }
            state
        });
        assert_eq!(state, "new");
        assert_eq!(entries(&folder).unwrap(), ["image", "new", STATE_FILE].map(|name| folder.join(name)));
    }
}
