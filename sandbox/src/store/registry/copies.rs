//! Finding a file in the store by its contents, so that it need not travel.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use cinderbox_rootfs::source::Digest;
use cinderbox_snapshot::{IMAGE_FILE, checksum, read_manifest};

use super::notes::Note;
use super::{Part, parts};
use crate::store::{Store, image};

/// Links `part` into `folder`, if one of the `holders` has a whole copy with the digest `content`.
pub fn link(store: &Store, holders: &[PathBuf], part: &Part, content: &Digest, folder: &Path) -> Option<Note> {
    let mut likely = holders.iter().flat_map(|holder| likely_copies(holder, part));
    likely.find_map(|copy| link_if_same(store, &copy, &folder.join(&part.name), part, content))
}

/// The files in `holder` that have the length and checksum of `part`, by its records.
fn likely_copies(holder: &Path, part: &Part) -> Vec<PathBuf> {
    let held = match (read_manifest(holder), image::info(holder)) {
        (Ok(manifest), _) => parts(&manifest),
        (_, Ok(image)) => vec![Part { name: IMAGE_FILE.into(), len: image.len, crc32: image.crc32 }],
        _ => Vec::new(),
    };
    let alike = held.iter().filter(|held| (held.len, held.crc32) == (part.len, part.crc32));
    alike.map(|held| holder.join(&held.name)).collect()
}

/// The file is checked through the new link, which nobody else can replace.
fn link_if_same(store: &Store, copy: &Path, to: &Path, part: &Part, content: &Digest) -> Option<Note> {
    fs::hard_link(copy, to).ok()?;
    let proven = File::open(to).ok().and_then(|file| {
        let note = Note::find_or_compute(store, &file).ok()?;
        (note.content == *content && checksum(&file).ok()? == part.crc32).then_some(note)
    });
    if proven.is_none() {
        let _ = fs::remove_file(to);
    }
    proven
}
