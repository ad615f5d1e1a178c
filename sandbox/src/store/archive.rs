//! A snapshot as one file: a Zstandard stream of its state, its layers, its image and perhaps its mounts, one after
//! another. The state gives every length, so the file names no path.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use cinderbox_snapshot::{Error as Damage, IMAGE_FILE, Manifest, Mount, PAGE, Snapshot, Space};

use super::image::ImageOptions;
use super::registry::mounts;
use super::{Store, new_layer, snapshots};
use crate::base::{Context, Error, Result};
use crate::store::staging::Staging;

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// Most of an export is the image, which higher levels shrink little more in several times as long.
pub const LEVEL: i32 = 1;
pub const MAX_IMAGE: u64 = 256 << 30;

impl Store {
    /// Writes the snapshot `name` and its image to `to`, for [`import_snapshot`](Self::import_snapshot) in any store.
    /// Pages that later saves replaced are left out. So are its mounts, whose images that store must have.
    pub fn export_snapshot(&self, name: &str, to: impl Write) -> Result<()> {
        self.export_snapshot_with(name, to, &ImageOptions::default())
    }

    /// Like [`export_snapshot`](Self::export_snapshot), and with the mounts if [`ImageOptions::with_mounts`] is set.
    pub fn export_snapshot_with(&self, name: &str, to: impl Write, options: &ImageOptions) -> Result<()> {
        let (_, snapshot) = snapshots::open(self, name)?;
        let staging = Staging::new(self)?;
        let flat = snapshot.contents.flatten(new_layer(&staging.path())?).on("write to", &staging.path())?;
        // The copy has fresh checksums, so what it was read from is checked after the reading.
        snapshot.verify().map_err(|error| snapshots::refusal(name, error.into()))?;
        let [memory, disk] = [Space::Memory, Space::Disk].map(|space| flat.table(space).clone());
        let (layers, added_pages) = (flat.layers(), flat.layers().iter().map(|layer| layer.pages).sum());
        let manifest = Manifest { layers, added_pages, memory, disk, ..mounts::with_digests(self, &snapshot)? };
        let mounts = if options.with_mounts { &snapshot.mounts[..] } else { &[] };

        let write = || -> io::Result<()> {
            let mut encoder = zstd::Encoder::new(to, LEVEL)?;
            encoder.include_checksum(true)?;
            encoder.write_all(&manifest.to_bytes())?;
            for file in flat.files().chain([&snapshot.image]).chain(mounts) {
                io::copy(&mut BufReader::with_capacity(256 << 10, file), &mut encoder)?;
            }
            encoder.finish()?.flush()
        };
        write().to("write the export")
    }

    /// Stores an export as the snapshot `name`, after checking all of it. The export is not trusted.
    ///
    /// If it came without its mounts, the store must have images with the same bytes, under any name.
    pub fn import_snapshot(&self, from: impl Read, name: &str) -> Result<()> {
        let target = snapshots::vacancy(self, name)?;
        let staging = Staging::new(self)?;
        import(self, from, &staging.path()).map_err(|error| error.prefixed("cannot import the snapshot"))?;
        snapshots::publish(&staging, &target, name)
    }
}

fn import(store: &Store, from: impl Read, folder: &Path) -> Result<()> {
    let failed = |error| match error {
        Damage::Io(error) => Error::io("store it", &error),
        damage => damage.into(),
    };
    let Unpacked { mut manifest, has_mounts } = unpack(from, folder).map_err(failed)?;
    snapshots::check_agent(&manifest)?;
    let digests = mounts::take_digests(&mut manifest)?;
    if !has_mounts {
        mounts::link_from_store(store, &manifest, &digests, folder)?;
    }
    manifest.write(folder).to("store it")?;
    Snapshot::open(folder).and_then(|snapshot| snapshot.verify()).map_err(failed)
}

struct Unpacked {
    manifest: Manifest,
    has_mounts: bool,
}

fn unpack(mut from: impl Read, folder: &Path) -> cinderbox_snapshot::Result<Unpacked> {
    let mut magic = Vec::new();
    from.by_ref().take(4).read_to_end(&mut magic)?;
    if !ZSTD_MAGIC.starts_with(&magic) {
        return Err(Damage::Foreign);
    }
    let mut stream = BufReader::new(zstd::Decoder::new(magic.chain(from))?);
    let manifest = Manifest::read_from(&mut stream).map_err(|error| match error {
        Damage::Io(error) => damage(error),
        other => other,
    })?;
    let (shape, image_len) = (manifest.shape, manifest.guest.image.len);
    let layers = manifest.layers.iter().map(|layer| (layer.id.file_name(), layer.pages * PAGE));
    if layers.clone().map(|(_, len)| len).sum::<u64>() > shape.memory + shape.disk || has_oversized_image(&manifest) {
        return Err(Damage::Malformed("its layers are larger than its machine, or an image is over 256G".into()));
    }
    for (name, len) in layers.chain([(IMAGE_FILE.into(), image_len)]) {
        extract(&mut stream, len, File::create_new(folder.join(name))?)?;
    }
    let has_mounts = !stream.fill_buf().map_err(damage)?.is_empty();
    if has_mounts {
        for (index, mount) in manifest.guest.mounts().iter().enumerate() {
            extract(&mut stream, mount.len, File::create_new(folder.join(Mount::file_name(index)))?)?;
        }
    }
    // Reading the end also checks the stream's own checksum.
    if stream.read(&mut [0]).map_err(damage)? != 0 {
        return Err(Damage::Malformed("it goes on after its last file".into()));
    }
    Ok(Unpacked { manifest, has_mounts })
}

pub fn has_oversized_image(manifest: &Manifest) -> bool {
    manifest.guest.image.len > MAX_IMAGE || manifest.guest.mounts().iter().any(|mount| mount.len > MAX_IMAGE)
}

/// Zeros become holes, so that a small export cannot fill the disk with them.
pub fn extract(from: &mut impl Read, len: u64, to: File) -> cinderbox_snapshot::Result<()> {
    const CHUNK: usize = 256 << 10;
    let (mut buffer, zeros) = (vec![0; CHUNK], vec![0; CHUNK]);
    for at in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..usize::try_from(len - at).map_or(CHUNK, |left| left.min(CHUNK))];
        from.read_exact(chunk).map_err(damage)?;
        if !zeros.starts_with(chunk) {
            to.write_all_at(chunk, at)?;
        }
    }
    Ok(to.set_len(len)?)
}

/// What an error while decompressing says of the export.
pub fn damage(error: io::Error) -> Damage {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Damage::Truncated("the file ends too soon".into()),
        _ if error.raw_os_error().is_some() => Damage::Io(error),
        _ => Damage::Altered("its compressed data".into()),
    }
}
