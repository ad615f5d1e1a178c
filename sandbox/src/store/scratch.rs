//! A named sandbox's scratch files. They lie in its folder, so that its disk can be read after it has died.
//!
//! Each save begins a new one. The disk is the folder's `state` with all of them laid over it, oldest first. One that
//! the state has taken in already changes nothing by that, so a crash at any point of a save leaves the disk whole.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::entries;
use crate::base::{Context, Result};

const PREFIX: &str = "scratch-";

pub fn create(folder: &Path) -> Result<File> {
    let next = list(folder)?.last().and_then(|path| number(path)).map_or(0, |last| last + 1);
    let path = folder.join(format!("{PREFIX}{next:020}"));
    File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .on("create the scratch disk in", folder)
}

/// Oldest first.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(folder)?.into_iter().filter(|path| number(path).is_some()).collect())
}

/// Removes all but the newest `kept`.
pub fn remove_old(folder: &Path, kept: usize) -> Result<()> {
    let paths = list(folder)?;
    paths[..paths.len().saturating_sub(kept)].iter().try_for_each(|path| fs::remove_file(path).on("remove", path))
}

fn number(path: &Path) -> Option<u64> {
    path.file_name()?.to_str()?.strip_prefix(PREFIX)?.parse().ok()
}
