//! Pushing: only what the repository lacks is compressed and sent, and the tag moves last.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Write};

use cinderbox_rootfs::source::artifact::{Artifact, EMPTY_CONFIG, Packed, Repository};
use cinderbox_rootfs::source::{Blob, Digest, Reference, registry};
use cinderbox_snapshot::{Error as Damage, Snapshot, checksum};

use super::notes::{Note, note_artifact};
use super::{Part, Reader, digest_of, files, mounts, parts};
use crate::base::{Context, Error, Result};
use crate::store::image::{ImageOptions, ImageProgress};
use crate::store::{Store, archive, image, snapshots};

impl Store {
    /// Sends the snapshot `name` and its image to a registry, under a `reference` such as `example.com/team/warm:1`.
    /// Returns the reference by digest. Layers that the repository has are not sent again.
    ///
    /// Unlike an export, it holds whole layers, with the pages in them that later saves replaced. Its mounts go
    /// too if [`ImageOptions::with_mounts`] is set.
    pub fn push_snapshot(&self, name: &str, reference: &str, options: &ImageOptions) -> Result<String> {
        let mut reference = Reference::parse(reference)?;
        if reference.digest.is_some() {
            return Err(Error::invalid("a push cannot choose its digest", "give a tag in place of the digest"));
        }
        let (folder, snapshot) = snapshots::open(self, name)?;
        let pushed = image::outside_any_runtime(|| push(self, &snapshot, &reference, options));
        let digest = pushed.map_err(|error| error.prefixed(format_args!("cannot push {name} to {reference}")))?;
        // The name may have passed to another snapshot during the push.
        if cinderbox_snapshot::read_manifest(&folder).is_ok_and(|now| now == snapshot.manifest) {
            note_artifact(self, &folder, &digest);
        }
        reference.digest = Some(digest);
        Ok(reference.to_string())
    }
}

fn push(store: &Store, snapshot: &Snapshot, reference: &Reference, options: &ImageOptions) -> Result<Digest> {
    let repository = Repository::connect(reference, registry::Settings { push: true, ..options.registry_settings() })?;
    let (state, mut outgoing) = (mounts::with_digests(store, snapshot)?.to_bytes(), Vec::new());
    for bytes in [EMPTY_CONFIG, &state] {
        if !repository.has(&Blob::of(bytes))? {
            let mut file = store.scratch_file()?;
            file.write_all(bytes).on("write to", store.root())?;
            outgoing.push((Blob::of(bytes), file));
        }
    }

    let mut artifact = Artifact { state: Blob::of(&state), files: Vec::new() };
    let converted = Cell::new(0);
    let advance = |len: u64| {
        converted.set(converted.get() + len);
        options.report(ImageProgress { converted_bytes: converted.get(), ..ImageProgress::NONE });
    };
    let mut parts = parts(&snapshot.manifest);
    if !options.with_mounts {
        parts.truncate(parts.len() - snapshot.mounts.len());
    }
    for (part, file) in parts.iter().zip(files(snapshot)) {
        let Note { content, blob } = Note::find_or_compute(store, file).to("read its files")?;
        let blob = match blob {
            Some(blob) if repository.has(&blob)? => blob,
            _ => {
                let (blob, packed) = pack(store, part, file, advance)?;
                Note { content: content.clone(), blob: Some(blob.clone()) }.keep(store, file);
                if !repository.has(&blob)? {
                    outgoing.push((blob.clone(), packed));
                }
                blob
            }
        };
        artifact.files.push(Packed { blob, content });
    }

    // Also what the registry has already: damage in such a file may have spread to the new ones.
    if !outgoing.is_empty() {
        snapshot.verify()?;
    }

    let (total_bytes, mut done) = (Some(outgoing.iter().map(|(blob, _)| blob.size).sum()), 0);
    for (blob, file) in outgoing {
        let report =
            |sent| options.report(ImageProgress { uploaded_bytes: done + sent, total_bytes, ..ImageProgress::NONE });
        repository.upload(&blob, file, report)?;
        done += blob.size;
    }
    Ok(repository.publish(&artifact)?)
}

/// One thread and a fixed level, so that the same file always gives the same blob.
fn pack(store: &Store, part: &Part, file: &File, report: impl Fn(u64)) -> Result<(Blob, File)> {
    let packed = store.scratch_file()?;
    let compress = || -> io::Result<Blob> {
        let mut encoder = zstd::Encoder::new(&packed, archive::LEVEL)?;
        io::copy(&mut BufReader::with_capacity(256 << 10, Reader::new(file, report)), &mut encoder)?;
        encoder.finish()?;
        Ok(Blob { digest: digest_of(&packed)?, size: packed.metadata()?.len() })
    };
    let blob = compress().on("write to", store.root())?;
    // The blob's digest is fresh, and the file may have changed since the first check.
    if checksum(file).to("read its files")? != part.crc32 {
        return Err(Damage::Altered(format!("its {}", part.name)).into());
    }
    Ok((blob, packed))
}
