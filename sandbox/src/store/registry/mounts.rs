//! The mounts of a snapshot that travels, in an export or an artifact. They may stay behind, so its state gives each
//! one's digest. A stored state has none: a save would have to read a whole data set for it.

use std::fs::File;
use std::path::Path;

use cinderbox_rootfs::source::Digest;
use cinderbox_snapshot::{Error as Damage, Manifest, Snapshot, checksum};

use super::notes::Note;
use super::{copies, digest_of, holders, mount_parts};
use crate::base::{Context, Error, ErrorKind, Result, format_size};
use crate::store::Store;
use crate::types::Mount;

/// The manifest with which `snapshot` leaves the store.
pub fn with_digests(store: &Store, snapshot: &Snapshot) -> Result<Manifest> {
    let mut manifest = snapshot.manifest.clone();
    let mounts = manifest.guest.mounts.iter_mut().flatten();
    for ((mount, file), part) in mounts.zip(&snapshot.mounts).zip(mount_parts(&snapshot.manifest)) {
        let note = match Note::find(store, file) {
            Some(note) => note,
            None => {
                let note = Note { content: digest_of(file).to("read its mounts")?, blob: None };
                // The digest of a damaged file must not stand for the image.
                if checksum(file).to("read its mounts")? != part.crc32 {
                    return Err(Damage::Altered(format!("its {}", part.name)).into());
                }
                note.keep(store, file);
                note
            }
        };
        mount.digest = Some(note.content.to_string());
    }
    Ok(manifest)
}

/// Makes a manifest that has arrived the one to store.
pub fn take_digests(manifest: &mut Manifest) -> Result<Vec<Digest>> {
    let digests = manifest.guest.mounts.iter_mut().flatten().map(|mount| Digest::parse(&mount.digest.take()?).ok());
    digests.collect::<Option<_>>().ok_or_else(|| Damage::Malformed("a mount has no digest".into()).into())
}

/// Links the mounts into `folder`, from whatever has the same bytes in the store.
pub fn link_from_store(store: &Store, manifest: &Manifest, digests: &[Digest], folder: &Path) -> Result<()> {
    if digests.is_empty() {
        return Ok(());
    }
    let (holders, mut missing) = (holders(store)?, Vec::new());
    for ((mount, part), digest) in manifest.guest.mounts().iter().zip(mount_parts(manifest)).zip(digests) {
        match (copies::link(store, &holders, &part, digest, folder), File::open(folder.join(&part.name))) {
            (Some(note), Ok(file)) => note.keep(store, &file),
            _ => missing.push(format!("{} ({})", Mount::describe(mount), format_size(mount.len))),
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let message =
        format!("it came without its mounts, and no image here has the same bytes as {}", missing.join(" or "));
    let remedy = "import or pull that same image first, or have the snapshot exported or pushed with --with-mounts";
    Err(Error::new(ErrorKind::NotFound, message, remedy))
}
