//! Pulling and importing: an image is converted out of sight, and named only when it is whole.

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use cinderbox_rootfs::source::{self, Config, Digest, Imported, Lookup, Reference, Work, registry};
use cinderbox_rootfs::{self as rootfs, Builder};
use cinderbox_snapshot::{IMAGE_FILE, Image};

use super::{DIGEST_FILE, ImageInfo};
use crate::base::{Context, Error, ErrorKind, Result, format_size};
use crate::store::staging::Staging;
use crate::store::{Store, staging, wait_for_lock};
use crate::types::{DEFAULT_IMAGE, Options};

/// In the folder of an image that came from an index: the digests of that index and of the image's manifest in it.
const INDEX_FILE: &str = "index";

/// How an image is pulled or imported, or a snapshot pushed or pulled.
///
/// Begin with `ImageOptions::default()` and set what you need.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ImageOptions {
    /// Use no TLS. A registry on loopback does not need this.
    pub plain_http: bool,
    /// Push a snapshot's mounts with it.
    pub with_mounts: bool,
    listener: Option<Arc<dyn Fn(ImageProgress) + Send + Sync>>,
}

/// How far a pull, an import or a push is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ImageProgress {
    /// Stays 0 for an import.
    pub downloaded_bytes: u64,
    /// How much has been converted, counted like `total_bytes`.
    pub converted_bytes: u64,
    /// Stays 0 but for a push, which first converts and then uploads.
    pub uploaded_bytes: u64,
    /// Where they end. That of a root tarball or folder is not known, nor that of a push until it uploads.
    pub total_bytes: Option<u64>,
}

impl ImageProgress {
    pub(crate) const NONE: Self =
        Self { downloaded_bytes: 0, converted_bytes: 0, uploaded_bytes: 0, total_bytes: None };
}

impl ImageOptions {
    /// Tells `listener` of each advance: often, and from several threads.
    pub fn on_progress(&mut self, listener: impl Fn(ImageProgress) + Send + Sync + 'static) {
        self.listener = Some(Arc::new(listener));
    }

    pub(crate) fn report(&self, progress: ImageProgress) {
        if let Some(listener) = &self.listener {
            listener(progress);
        }
    }

    pub(crate) fn registry_settings(&self) -> registry::Settings {
        registry::Settings { plain_http: self.plain_http, ..Default::default() }
    }
}

impl fmt::Debug for ImageOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageOptions").field("plain_http", &self.plain_http).finish_non_exhaustive()
    }
}

impl Store {
    /// Stores what `reference`, such as `python:3.12-slim`, stands for in its registry now, in place of any image of
    /// that name. If it has not changed, no layer is downloaded and its templates stay.
    ///
    /// Logins, certificates and mirrors come from the files of Docker and podman, and proxies from the usual variables.
    pub fn pull_image(&self, reference: &str, options: &ImageOptions) -> Result<ImageInfo> {
        let name = super::shortest(reference);
        if name == DEFAULT_IMAGE {
            let remedy = "build it with `cinderbox setup`, or replace it with `cinderbox image import`";
            return Err(Error::invalid("the default image is in no registry", remedy));
        }
        pull(self, &Reference::parse(reference)?, &super::new_name(&name)?, options)?;
        self.image(&name)
    }

    /// Stores an OCI layout or archive, the output of `docker save`, a root tarball or a root folder, in place of any
    /// image called `name`. Archives may be compressed with gzip or zstd. Among several images, `name` chooses.
    /// If it ends in a digest, the source must hold the image with that digest.
    pub fn import_image(&self, path: impl AsRef<Path>, name: &str, options: &ImageOptions) -> Result<ImageInfo> {
        let path = path.as_ref();
        // The image would be read while it is written.
        if fs::canonicalize(path).is_ok_and(|path| real_path(self.root()).starts_with(path)) {
            let remedy = "set CINDERBOX_HOME to a folder outside it, or import a tarball of it";
            return Err(Error::invalid(format!("cannot import {}: it holds the store", path.display()), remedy));
        }
        let imported = import(self, name, options, |builder, work| source::import_path(path, name, builder, work));
        imported.map_err(|error| error.prefixed(format_args!("cannot import {}", path.display())))
    }

    /// Like [`import_image`](Self::import_image), for an archive in a stream.
    pub fn import_image_from(&self, from: impl Read + Send, name: &str, options: &ImageOptions) -> Result<ImageInfo> {
        let imported = import(self, name, options, |builder, work| source::import_stream(from, name, builder, work));
        imported.map_err(|error| error.prefixed("cannot import the image"))
    }
}

/// `path` without links, though its end may not exist yet.
fn real_path(path: &Path) -> PathBuf {
    path.ancestors().find_map(|path| fs::canonicalize(path).ok()).unwrap_or_default()
}

/// The folder of the image that `options` name. One that the store lacks is pulled first.
pub fn find_or_pull(store: &Store, options: &Options) -> Result<PathBuf> {
    let name = options.image_name();
    match super::find(store, name) {
        Err(error) if error.kind() == ErrorKind::NotFound && super::shortest(name) != DEFAULT_IMAGE => {
            if Reference::parse(name).is_err() {
                return Err(error.with_remedy("give --image a name from `cinderbox image ls`, or one like python:3.12"));
            }
            if options.no_pull {
                return Err(error.with_remedy("get it with `cinderbox image pull` or `cinderbox image import`"));
            }
        }
        found => return found,
    }
    let step = format!("pulling {name}");
    options.progress(&step);
    let (mut pull, options) = (ImageOptions::default(), options.clone());
    pull.on_progress(move |ImageProgress { downloaded_bytes, converted_bytes, total_bytes, .. }| {
        let [downloaded, converted, total] =
            [downloaded_bytes, converted_bytes, total_bytes.unwrap_or(0)].map(format_size);
        options.progress(&format!("{step}: {downloaded} of {total} downloaded, {converted} converted"));
    });
    store.pull_image(name, &pull)?;
    super::find(store, name)
}

fn pull(store: &Store, reference: &Reference, name: &str, options: &ImageOptions) -> Result<()> {
    let pulled = outside_any_runtime(|| {
        let lookup = Lookup::new(reference, options.registry_settings())?;
        if is_unchanged(store, name, &lookup)? {
            return Ok(());
        }
        let remote = lookup.resolve()?;
        let _turn = Turn::wait(store, name)?;
        if !super::is_current(store, name, &remote.digest().to_string()) {
            convert_as(store, name, options, |builder, work| {
                Ok(Imported { config: remote.add_to(builder, work)?, digest: Some(remote.digest().clone()) })
            })?;
        }
        if remote.named_digest() != remote.digest() {
            // Without this note the next pull only asks for more.
            let note = format!("{} {}", remote.named_digest(), remote.digest());
            let _ = fs::write(super::find(store, name)?.join(INDEX_FILE), note);
        }
        Ok(())
    });
    pulled.map_err(|error| error.prefixed(format_args!("cannot pull {reference}")))
}

/// Whether a HEAD request shows that the store has what `name` stands for.
fn is_unchanged(store: &Store, name: &str, lookup: &Lookup) -> Result<bool> {
    let Some(folder) = super::find(store, name).ok().filter(|it| it.join(DIGEST_FILE).exists()) else {
        return Ok(false);
    };
    let Some(current) = lookup.current_digest()?.map(|digest| digest.to_string()) else { return Ok(false) };
    let note = fs::read_to_string(folder.join(INDEX_FILE)).unwrap_or_default();
    let manifest = note.strip_prefix(&format!("{current} ")).unwrap_or(&current);
    Ok(super::is_current(store, name, manifest))
}

/// A pull starts an async runtime, which it cannot do on a thread that belongs to the caller's.
pub fn outside_any_runtime<T: Send>(pull: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let puller = thread::Builder::new().name("pull".into()).spawn_scoped(scope, pull).to("start a thread")?;
        puller.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn import(
    store: &Store,
    name: &str,
    options: &ImageOptions,
    fill: impl FnOnce(&mut Builder, &Work) -> rootfs::Result<Imported>,
) -> Result<ImageInfo> {
    let name = super::new_name(name)?;
    convert_as(store, &name, options, fill)?;
    store.image(&name)
}

fn convert_as(
    store: &Store,
    name: &str,
    options: &ImageOptions,
    fill: impl FnOnce(&mut Builder, &Work) -> rootfs::Result<Imported>,
) -> Result<()> {
    let (staging, info) = convert(store, options, |builder, work| Ok(fill(builder, work)?))?;
    super::install(store, &staging, Image { name: name.into(), ..info })?;
    // An interrupted pull may have left gigabytes.
    staging::sweep(store);
    Ok(())
}

/// Writes the image that `fill` gives, which is then ready to be named and installed.
pub fn convert(
    store: &Store,
    options: &ImageOptions,
    fill: impl FnOnce(&mut Builder, &Work) -> Result<Imported>,
) -> Result<(Staging, Image)> {
    let staging = Staging::new(store)?;
    let (folder, path) = (staging.path(), staging.path().join(IMAGE_FILE));
    let mut builder = Builder::new(File::create_new(&path).on("create", &path)?);
    let report = |source::Progress { downloaded: downloaded_bytes, converted: converted_bytes, total: total_bytes }| {
        options.report(ImageProgress { downloaded_bytes, converted_bytes, total_bytes, uploaded_bytes: 0 });
    };
    let Imported { config, digest } = fill(&mut builder, &Work::new(&folder, &report))?;
    builder.finish()?;
    if let Some(digest) = digest {
        fs::write(folder.join(DIGEST_FILE), digest.to_string()).on("write to", &folder)?;
    }
    if config.has_triggers {
        fs::write(folder.join(super::TRIGGERS_FILE), "").on("write to", &folder)?;
    }
    let Config { env, user, workdir, command, entrypoint_len, shell, .. } = config;
    Ok((
        staging,
        Image { env, user, workdir, command, entrypoint_len: Some(entrypoint_len), shell, ..Image::default() },
    ))
}

/// Makes pulls of one name take turns, so that only the first downloads. Nothing breaks if a sweep removes its file.
pub struct Turn(PathBuf, #[expect(dead_code, reason = "closing it ends the turn")] File);

impl Turn {
    pub fn wait(store: &Store, name: &str) -> Result<Self> {
        let path = store.folder("tmp")?.join(Digest::of(name.as_bytes()).to_string().replace(':', "-"));
        let lock = wait_for_lock(&path)?;
        Ok(Self(path, lock))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
