//! Pulling: a snapshot is put together out of sight, from the store's own files where it can, and checked whole.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use cinderbox_rootfs::source::artifact::{Packed, Repository, Resolved};
use cinderbox_rootfs::source::{Digest, Reference};
use cinderbox_snapshot::{Caps, Error as Damage, Manifest, Snapshot, read_manifest};

use super::notes::{Note, artifact_of, note_artifact};
use super::{Part, Reader, copies, digest_of, files, holders, mounts, parts};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::image::{ImageOptions, ImageProgress, Turn};
use crate::store::staging::Staging;
use crate::store::{Store, archive, entries, image, link, snapshots, staging};

impl Store {
    /// Stores what [`push_snapshot`](Self::push_snapshot) sent to `reference` as the snapshot `name`, after checking
    /// all of it. It is not trusted. Files that the store has are shared, and not downloaded. If it was pushed without
    /// its mounts, the store must have images with the same bytes, under any name.
    ///
    /// If `name` is that very snapshot already, it is only checked, and mended if it is damaged. If it is another, that is an error.
    /// For a digest that this store has pulled or pushed before, and still has, the registry is not asked.
    pub fn pull_snapshot(&self, reference: &str, name: &str, options: &ImageOptions) -> Result<()> {
        let (reference, target) = (Reference::parse(reference)?, snapshots::folder(self, name)?);
        if reference.digest.as_ref().is_some_and(|digest| take_from_store(self, digest, name, &target)) {
            return Ok(());
        }
        let pulled = image::outside_any_runtime(|| {
            // A HEAD request is enough for a tag that has not moved.
            if artifact_of(self, &target).is_some()
                && let Some(digest) = Repository::connect(&reference, options.registry_settings())?.current_digest()?
                && take_from_store(self, &digest, name, &target)
            {
                return Ok(digest);
            }
            let pull = Pull::resolve(self, &reference, options)?;
            pull.store_as(name, &target).map(|()| pull.digest)
        });
        let digest = pulled.map_err(|error| error.prefixed(format_args!("cannot pull {reference}")))?;
        note_artifact(self, &target, reference.digest.as_ref().unwrap_or(&digest));
        Ok(())
    }
}

/// Makes `target` the snapshot whose artifact has `digest`, if the store has a whole copy. An outage of the registry
/// then fails no task.
fn take_from_store(store: &Store, digest: &Digest, name: &str, target: &Path) -> bool {
    let take = |folder: &PathBuf| -> Result<()> {
        let snapshot = Snapshot::open(folder)?;
        snapshot.verify()?;
        if folder != target {
            let staging = Staging::new(store)?;
            snapshot.manifest.shared_files().try_for_each(|file| link(folder, &staging.path(), &file))?;
            snapshot.manifest.write(&staging.path()).on("write to", &staging.path())?;
            snapshots::publish(&staging, target, name)?;
            note_artifact(store, target, digest);
        }
        Ok(())
    };
    let folders = if target.exists() {
        vec![target.into()]
    } else {
        entries(&store.root().join("snapshots")).unwrap_or_default()
    };
    folders
        .iter()
        .filter(|folder| artifact_of(store, folder).as_ref() == Some(digest))
        .any(|folder| take(folder).is_ok())
}

struct Pull<'a> {
    store: &'a Store,
    options: &'a ImageOptions,
    repository: Repository,
    digest: Digest,
    manifest: Manifest,
    /// The image comes first.
    wanted: Vec<(Part, Packed)>,
    /// The digests of the mounts, if the artifact has left them out.
    left_out: Vec<Digest>,
}

impl<'a> Pull<'a> {
    /// Refuses all that can be refused before a large download.
    fn resolve(store: &'a Store, reference: &Reference, options: &'a ImageOptions) -> Result<Self> {
        let repository = Repository::connect(reference, options.registry_settings())?;
        let Resolved { artifact, state, digest } = repository.resolve()?;
        let mut manifest = Manifest::from_bytes(&state)?;
        snapshots::check_agent(&manifest)?;
        let (parts, mut left_out) = (parts(&manifest), mounts::take_digests(&mut manifest)?);
        let malformed = |fault: &str| Err(Damage::Malformed(fault.into()).into());
        if parts.len() == artifact.files.len() {
            left_out.clear();
        } else if parts.len() != artifact.files.len() + left_out.len() {
            return malformed("its manifest and its state list different layers");
        }
        // The state holds each layer to the size of its machine.
        if manifest.layers.len() > Caps::SAVED.layers || archive::has_oversized_image(&manifest) {
            return malformed("it has more layers than a save leaves, or an image is over 256G");
        }
        let wanted: Vec<_> = parts.into_iter().zip(artifact.files).collect();
        // Zstandard adds less than this to what it cannot shrink.
        if wanted.iter().any(|(part, packed)| packed.blob.size > part.len + part.len / 128 + 1024) {
            return malformed("a blob is larger than the file that it holds");
        }
        Ok(Self { store, options, repository, digest, manifest, wanted, left_out })
    }

    fn store_as(&self, name: &str, target: &Path) -> Result<()> {
        if self.is_stored(name, target)? {
            return Ok(());
        }
        // Pulls with an image in common take turns, so that only the first downloads it.
        let _turn = Turn::wait(self.store, &self.wanted[0].1.content.to_string())?;
        if self.is_stored(name, target)? {
            return Ok(());
        }
        let staging = Staging::new(self.store)?;
        mounts::link_from_store(self.store, &self.manifest, &self.left_out, &staging.path())?;
        let notes = self.fill(&staging.path())?;
        self.manifest.write(&staging.path()).on("write to", &staging.path())?;
        let snapshot = Snapshot::open(&staging.path())?;
        snapshot.verify()?;
        if self.is_damaged_copy(target) {
            staging::discard(self.store, target)?;
        }
        match snapshots::publish(&staging, target, name) {
            Err(error) if error.kind() == ErrorKind::Exists => return self.check_is(name),
            published => published?,
        }
        notes.iter().zip(files(&snapshot)).for_each(|(note, file)| note.keep(self.store, file));
        // An interrupted pull may have left gigabytes.
        staging::sweep(self.store);
        Ok(())
    }

    /// False if the name is free, or holds a damaged copy of this very snapshot.
    fn is_stored(&self, name: &str, target: &Path) -> Result<bool> {
        if !target.exists() || self.is_damaged_copy(target) {
            return Ok(false);
        }
        self.check_is(name).map(|()| true)
    }

    fn is_damaged_copy(&self, folder: &Path) -> bool {
        let verified = || Snapshot::open(folder)?.verify();
        read_manifest(folder).is_ok_and(|manifest| manifest == self.manifest)
            && verified().is_err_and(|error| !matches!(error, Damage::Io(_)))
    }

    /// Fails unless the snapshot `name` is the one that is being pulled.
    fn check_is(&self, name: &str) -> Result<()> {
        let (_, snapshot) = snapshots::open(self.store, name)?;
        let mut is_same = snapshot.manifest == self.manifest;
        let digests = self.wanted.iter().map(|(_, packed)| &packed.content).chain(&self.left_out);
        for (file, digest) in files(&snapshot).zip(digests) {
            is_same = is_same && Note::find_or_compute(self.store, file).to("read the store")?.content == *digest;
        }
        if is_same {
            return Ok(());
        }
        let remedy = format!("choose another name, or remove it with `cinderbox snapshot rm {name}`");
        Err(Error::new(ErrorKind::Exists, format!("there is a snapshot {name} already, with other content"), remedy))
    }

    /// Puts the artifact's files into `folder`, and returns a note for each.
    fn fill(&self, folder: &Path) -> Result<Vec<Note>> {
        let holders = holders(self.store)?;
        let share = |(part, packed): &(Part, Packed)| copies::link(self.store, &holders, part, &packed.content, folder);
        let shared: Vec<_> = self.wanted.iter().map(share).collect();
        let lacking = self.wanted.iter().zip(&shared).filter(|(_, note)| note.is_none());
        let total_bytes = Some(lacking.map(|((_, packed), _)| packed.blob.size).sum());
        let progress = Cell::new(ImageProgress { total_bytes, ..ImageProgress::NONE });
        let advance = |downloaded: u64, converted: u64| {
            let mut now = progress.get();
            now.downloaded_bytes += downloaded;
            now.converted_bytes += converted;
            progress.set(now);
            self.options.report(now);
        };
        let download = |(part, Packed { blob, content }): &(Part, Packed)| -> Result<Note> {
            let packed = self.store.scratch_file()?;
            self.repository.download(&format!("its {}", part.name), blob, &packed, |len| advance(len, 0))?;
            unpack(Reader::new(&packed, |len| advance(0, len)), &folder.join(&part.name), part, content)?;
            Ok(Note { content: content.clone(), blob: Some(blob.clone()) })
        };
        self.wanted.iter().zip(shared).map(|(wanted, note)| note.map_or_else(|| download(wanted), Ok)).collect()
    }
}

/// Writes no more than the state says, whatever the blob holds.
fn unpack(from: impl Read, to: &Path, part: &Part, content: &Digest) -> cinderbox_snapshot::Result<()> {
    let mut stream = zstd::Decoder::new(from)?;
    archive::extract(&mut stream, part.len, File::create_new(to)?)?;
    if stream.read(&mut [0]).map_err(archive::damage)? != 0 {
        return Err(Damage::Malformed(format!("its {} is longer than its state says", part.name)));
    }
    match digest_of(&File::open(to)?)? == *content {
        true => Ok(()),
        false => Err(Damage::Altered(format!("its {}", part.name))),
    }
}
