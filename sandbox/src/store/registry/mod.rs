//! Snapshots through a registry. Each of a snapshot's files is one blob, so what snapshots share travels once.

mod copies;
pub mod mounts;
mod notes;
mod pull;
mod push;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cinderbox_rootfs::source::Digest;
use cinderbox_snapshot::{IMAGE_FILE, Manifest, Mount, PAGE, Snapshot};
pub use notes::remove_unused_notes;

use super::{Store, entries};
use crate::base::Result;

/// A file that snapshots share, as a state describes it.
struct Part {
    name: String,
    len: u64,
    crc32: u32,
}

/// In the artifact's order. That may end before the mounts.
fn parts(manifest: &Manifest) -> Vec<Part> {
    let image = Part { name: IMAGE_FILE.into(), len: manifest.guest.image.len, crc32: manifest.guest.image.crc32 };
    let layers =
        manifest.layers.iter().map(|it| Part { name: it.id.file_name(), len: it.pages * PAGE, crc32: it.crc32 });
    [image].into_iter().chain(layers).chain(mount_parts(manifest)).collect()
}

fn mount_parts(manifest: &Manifest) -> impl Iterator<Item = Part> {
    let mounts = manifest.guest.mounts().iter().enumerate();
    mounts.map(|(index, it)| Part { name: Mount::file_name(index), len: it.len, crc32: it.crc32 })
}

/// In the order of [`parts`].
fn files(snapshot: &Snapshot) -> impl Iterator<Item = &File> {
    [&snapshot.image].into_iter().chain(snapshot.contents.files()).chain(&snapshot.mounts)
}

/// The folders that hold images and layers. Any of them may vanish at any time.
fn holders(store: &Store) -> Result<Vec<PathBuf>> {
    let inside = |folder: &Path, name: &str| entries(&folder.join(name));
    let images = inside(store.root(), "images")?;
    let templates = images.iter().flat_map(|image| inside(image, "templates").unwrap_or_default()).collect();
    Ok([inside(store.root(), "snapshots")?, images, templates, inside(store.root(), "sandboxes")?].concat())
}

fn digest_of(file: &File) -> io::Result<Digest> {
    Digest::of_stream(Reader::new(file, |_| {}))
}

/// Reads a file from its start, and tells of each gain in bytes.
struct Reader<'a, F> {
    file: &'a File,
    at: u64,
    report: F,
}

impl<'a, F: Fn(u64)> Reader<'a, F> {
    fn new(file: &'a File, report: F) -> Self {
        Self { file, at: 0, report }
    }
}

impl<F: Fn(u64)> Read for Reader<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.at)?;
        self.at += len as u64;
        (self.report)(len as u64);
        Ok(len)
    }
}
