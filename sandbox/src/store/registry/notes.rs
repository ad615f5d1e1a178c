//! The digests of stored files, noted in `digests/` so that no file is hashed or compressed twice.
//!
//! A note holds only what this store has computed itself. Stored files never change, so a note is named after its
//! file's inode, length and time, which all its links share. Losing one costs only time.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cinderbox_rootfs::source::{Blob, Digest};
use cinderbox_snapshot::STATE_FILE;

use crate::base::{Result, random_name};
use crate::store::{Store, entries, sealed};

const FOLDER: &str = "digests";

pub struct Note {
    pub content: Digest,
    /// A blob that is known to unpack to the file.
    pub blob: Option<Blob>,
}

impl Note {
    pub fn find(store: &Store, file: &File) -> Option<Self> {
        let bytes = fs::read(path(store, &file.metadata().ok()?)).ok()?;
        let (content, blob): (String, Option<(String, u64)>) = sealed::decode(&bytes).ok()?;
        let blob = blob.and_then(|(digest, size)| Some(Blob { digest: Digest::parse(&digest).ok()?, size }));
        Some(Self { content: Digest::parse(&content).ok()?, blob })
    }

    /// Reads all of `file` if it has no note.
    pub fn find_or_compute(store: &Store, file: &File) -> io::Result<Self> {
        Self::find(store, file).map_or_else(|| Ok(Self { content: super::digest_of(file)?, blob: None }), Ok)
    }

    pub fn keep(&self, store: &Store, file: &File) {
        let blob = self.blob.as_ref().map(|blob| (blob.digest.to_string(), blob.size));
        let (Ok(about), Ok(tmp), Ok(_)) = (file.metadata(), store.folder("tmp"), store.folder(FOLDER)) else { return };
        let draft = tmp.join(random_name());
        let written = fs::write(&draft, sealed::encode(&(self.content.to_string(), blob)));
        if written.and_then(|()| fs::rename(&draft, path(store, &about))).is_err() {
            let _ = fs::remove_file(draft);
        }
    }
}

/// Notes the `digest` that the snapshot in `folder` has in a registry. It is kept as the note of its state file.
pub fn note_artifact(store: &Store, folder: &Path, digest: &Digest) {
    if artifact_of(store, folder).as_ref() != Some(digest)
        && let Ok(state) = File::open(folder.join(STATE_FILE))
    {
        Note { content: digest.clone(), blob: None }.keep(store, &state);
    }
}

pub fn artifact_of(store: &Store, folder: &Path) -> Option<Digest> {
    Some(Note::find(store, &File::open(folder.join(STATE_FILE)).ok()?)?.content)
}

fn path(store: &Store, file: &Metadata) -> PathBuf {
    store.root().join(format!("{FOLDER}/{}-{}-{}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

/// Removes the notes whose files are gone, and returns how many there were.
pub fn remove_unused_notes(store: &Store) -> Result<usize> {
    let notes = entries(&store.root().join(FOLDER))?;
    if notes.is_empty() {
        return Ok(0);
    }
    let files = super::holders(store)?.into_iter().flat_map(|folder| entries(&folder).unwrap_or_default());
    let used: HashSet<_> = files.filter_map(|file| Some(path(store, &file.metadata().ok()?))).collect();
    Ok(notes.iter().filter(|note| !used.contains(*note) && fs::remove_file(note).is_ok()).count())
}
