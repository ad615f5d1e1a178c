//! The files that an emulated host sees, and the template that it hands back.
//!
//! It gets a store of its own on a throw-away disk, so no lock has to reach it. That store holds only symbolic links
//! into a read-only folder of hard links to what this run needs.

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{Error as Damage, IMAGE_FILE, Manifest, Mount, PAGE, STATE_FILE, Shape, Snapshot};

use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::staging::Staging;
use crate::store::{
    Store, archive, check_name, create_folder, entries, image, installed, link, mounts, setup, snapshots, staging,
};
use crate::types::{DEFAULT_IMAGE, Options};
use crate::vm::Boot;

/// Begins the names of emulated hosts' templates, so that a run on real KVM never restores one.
const PREFIX: &str = "emulated-";
const IMAGE_FOLDER: &str = "images/only";

pub struct Shown {
    pub shape: Shape,
    /// To be shared read-only, at the same path.
    pub links: PathBuf,
    /// To be copied, as that host's store.
    pub store: PathBuf,
    /// The image's folder here, unless the run starts from a snapshot.
    image: Option<PathBuf>,
    _staging: Staging,
}

impl Shown {
    pub fn gather(store: &Store, options: &Options) -> Result<Self> {
        if let Some(name) = &options.snapshot {
            return staging::replace::read_whole(&snapshots::folder(store, name)?, || {
                let (folder, Snapshot { manifest, .. }) = snapshots::open(store, name)?;
                options.check_fits(name, &manifest)?;
                mounts::attach_to(store, &options.mounts, name, &manifest)?;
                let shown = Self::new(store, manifest.shape, None)?;
                shown.add_mounts(store, options)?;
                shown.add_snapshot(&folder, &manifest, &Path::new("snapshots").join(name))?;
                Ok(shown)
            });
        }
        let shape = options.shape()?;
        mounts::attach(store, &options.mounts, &[])?;
        installed::adopt(store, options)?;
        store.open_kernel(options.kernel.as_deref())?;
        Boot::verify_programs(store, options)?;
        let folder = image::find_or_pull(store, options)?;
        let shown = Self::new(store, shape, Some(folder.clone()))?;
        shown.add(&options.kernel.clone().unwrap_or_else(|| store.kernel()), "kernel/vmlinux".as_ref())?;
        shown.add_image(&folder, IMAGE_FOLDER.as_ref(), DEFAULT_IMAGE)?;
        shown.add_mounts(store, options)?;

        for template in entries(&folder.join("templates"))? {
            let name = template.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
            if let Some(name) = name
                && let Ok(Snapshot { manifest, .. }) = Snapshot::open(&template)
                && manifest.shape == shape
            {
                // One that is being removed arrives incomplete, and is built again.
                let _ = shown.add_snapshot(&template, &manifest, &Path::new(IMAGE_FOLDER).join("templates").join(name));
            }
        }
        Ok(shown)
    }

    fn new(store: &Store, shape: Shape, image: Option<PathBuf>) -> Result<Self> {
        let staging = Staging::new(store)?;
        let root = fs::canonicalize(staging.path()).on("find", &staging.path())?;
        Ok(Self { shape, links: root.join("links"), store: root.join("store"), image, _staging: staging })
    }

    fn add_image(&self, folder: &Path, place: &Path, name: &str) -> Result<()> {
        for file in [IMAGE_FILE, image::INFO_FILE] {
            self.add(&folder.join(file), &place.join(file))?;
        }
        let tag = image::tag(&Store::at(&self.store)?, name);
        create_folder(tag.parent().unwrap_or(&tag))?;
        symlink(Path::new("..").join(place), &tag).on("create", &tag)
    }

    fn add_mounts(&self, store: &Store, options: &Options) -> Result<()> {
        for (index, mount) in options.mounts.iter().enumerate() {
            let name = Mount::file_name(index);
            self.add_image(&image::find(store, &mount.image)?, &Path::new("images").join(&name), &name)?;
        }
        Ok(())
    }

    fn add_snapshot(&self, folder: &Path, manifest: &Manifest, place: &Path) -> Result<()> {
        let mut names = manifest.shared_files().chain([STATE_FILE.into()]);
        names.try_for_each(|name| self.add(&folder.join(&name), &place.join(name)))
    }

    /// Makes `file` appear at `place` in that host's store.
    fn add(&self, file: &Path, place: &Path) -> Result<()> {
        let (hard, soft) = (self.links.join(place), self.store.join(place));
        [&hard, &soft].into_iter().filter_map(|path| path.parent()).try_for_each(create_folder)?;
        let file = fs::canonicalize(file).on("open", file)?;
        // A kernel may be on another file system, or belong to root.
        if fs::hard_link(&file, &hard).is_err() {
            setup::copy_with_time(&file, &hard)?;
        }
        symlink(&hard, &soft).on("create", &soft)
    }

    /// Reads a template's state and layers, checks them like an import, and stores them for later runs.
    pub fn keep_template(&self, store: &Store, name: &str, from: &mut impl Read) -> Result<()> {
        let refused =
            |error: Error| error.prefixed("cannot keep the emulated host's template").with_remedy("use --cold");
        let image_folder = self.image.as_ref().ok_or_else(|| refused(Damage::Foreign.into()))?;
        check_name("template", name).map_err(refused)?;
        let (staging, shown_image) = (Staging::new(store)?, self.links.join(IMAGE_FOLDER));
        let (folder, info) = (staging.path(), image::info(&shown_image)?);
        link(&shown_image, &folder, IMAGE_FILE)?;
        let mut unpack = || {
            let manifest = Manifest::read_from(from)?;
            let len: u64 = manifest.layers.iter().map(|layer| layer.pages * PAGE).sum();
            if manifest.shape != self.shape || manifest.guest.image != info || len > self.shape.memory + self.shape.disk
            {
                return Err(Damage::Malformed("it is of another machine or image".into()));
            }
            for layer in &manifest.layers {
                archive::extract(from, layer.pages * PAGE, fs::File::create_new(folder.join(layer.id.file_name()))?)?;
            }
            manifest.write(&folder)?;
            Snapshot::open(&folder)?.verify()
        };
        unpack().map_err(|damage| refused(damage.into()))?;

        // An image that was removed meanwhile needs no template.
        if !image_folder.exists() {
            return Ok(());
        }
        let target = image_folder.join(format!("templates/{PREFIX}{name}"));
        // What is there is damaged, or else another run's and just as good.
        let _ = staging::discard(store, &target);
        staging.publish(&target).or_else(|error| if error.kind() == ErrorKind::Exists { Ok(()) } else { Err(error) })
    }
}
