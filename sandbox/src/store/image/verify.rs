//! Checking an image and its templates against their checksums.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{IMAGE_FILE, Image, STATE_FILE, Snapshot, checksum};

use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::{Store, entries, staging};

impl Store {
    /// Reads all of an image and of its templates, and compares them with their checksums. It removes the templates
    /// that are damaged, which the next start builds again, and returns how many those were.
    ///
    /// Damage to the image itself is an error. Pulling or importing it again mends that.
    pub fn verify_image(&self, name: &str) -> Result<usize> {
        let folder = super::find(self, name)?;
        let info = verify_file(&folder).map_err(|error| {
            if error.is_shortage() || error.io_source().is_some_and(|it| it.kind() == io::ErrorKind::PermissionDenied) {
                return error;
            }
            let message = format!("the image {name} is damaged: {}", error.message());
            Error::new(ErrorKind::Host, message, super::remedy(name))
        })?;
        remove_damaged_templates(self, &folder, &info)
    }
}

/// Whether the image in `folder` need not be fetched again. It removes its damaged templates, as far as it can.
pub fn is_whole(store: &Store, folder: &Path) -> bool {
    let Ok(info) = verify_file(folder) else { return false };
    let _ = remove_damaged_templates(store, folder, &info);
    true
}

fn verify_file(folder: &Path) -> Result<Image> {
    let (info, path) = (super::info(folder)?, folder.join(IMAGE_FILE));
    let file = File::open(&path).on("open", &path)?;
    if file.metadata().on("inspect", &path)?.len() != info.len || checksum(&file).on("read", &path)? != info.crc32 {
        return Err(Error::new(ErrorKind::Host, "it does not match its checksum", ""));
    }
    Ok(info)
}

fn remove_damaged_templates(store: &Store, folder: &Path, info: &Image) -> Result<usize> {
    let templates = entries(&folder.join("templates"))?;
    let damaged: Vec<&PathBuf> = templates.iter().filter(|path| path.is_dir() && is_damaged(path, info)).collect();
    for template in &damaged {
        staging::discard(store, template).map_err(|error| error.prefixed("a template is damaged"))?;
    }
    Ok(damaged.len())
}

fn is_damaged(template: &Path, image: &Image) -> bool {
    match Snapshot::open(template) {
        Ok(snapshot) if snapshot.manifest.guest.image != *image => true,
        // Its image is a hard link to the one that was just read, unless the store has been copied.
        Ok(snapshot) if is_same_file(&snapshot.image, &template.join("../..").join(IMAGE_FILE)) => {
            snapshot.contents.verify().is_err()
        }
        Ok(snapshot) => snapshot.verify().is_err(),
        // Without a state it is being removed, or else the next start replaces it.
        Err(_) => template.join(STATE_FILE).exists(),
    }
}

fn is_same_file(file: &File, path: &Path) -> bool {
    match (rustix::fs::fstat(file), rustix::fs::stat(path)) {
        (Ok(one), Ok(other)) => (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino),
        _ => false,
    }
}
