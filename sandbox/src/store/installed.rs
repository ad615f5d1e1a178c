//! The kernel and the default image that a package installs beside the program, in `../lib/cinderbox`.
//!
//! The store's kernel is a symbolic link to that one. An upgrade therefore outdates every template, and only a start
//! that finds no template has to look here.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use cinderbox_rootfs::source;

use super::{Store, create_folder, image, wait_for_lock};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::image::ImageOptions;
use crate::store::setup::{ORIGIN_FILE, Proof, stamp};
use crate::store::staging::Staging;
use crate::types::{DEFAULT_IMAGE, Options};

const KERNEL: &str = "vmlinux";
const IMAGE: &str = "default-image.tar.zst";
/// Begins the origin of a default image that came from a package.
const ORIGIN: &str = "installed";

/// The package's folder, if the program came in one.
pub fn folder(store: &Store) -> Option<PathBuf> {
    let program = store.supervisor.clone().or_else(|| std::env::current_exe().ok())?;
    let folder = program.parent()?.parent()?.join("lib/cinderbox");
    [KERNEL, IMAGE].iter().all(|name| folder.join(name).is_file()).then_some(folder)
}

/// Brings the store up to date with the package, and returns whether there is one. A kernel or a default image that
/// came from elsewhere stays.
pub fn adopt(store: &Store, options: &Options) -> Result<bool> {
    let Some(package) = folder(store) else { return Ok(false) };
    create_folder(store.root())?;
    // Of many first runs, one converts the image.
    let path = store.root().join("installed.lock");
    let _turn = wait_for_lock(&path)?;
    let is_ours = match image::find(store, DEFAULT_IMAGE) {
        Ok(folder) => fs::read_to_string(folder.join(ORIGIN_FILE)).is_ok_and(|origin| origin.starts_with(ORIGIN)),
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    if is_ours {
        let (mut unpacking, options) = (ImageOptions::default(), options.clone());
        unpacking.on_progress(move |_| options.progress("unpacking the default image"));
        take_image(store, &package, Proof::Stamp, &unpacking)?;
    }
    let is_packaged =
        fs::read_link(store.kernel()).is_ok_and(|to| to.ends_with(Path::new("lib/cinderbox").join(KERNEL)));
    if is_packaged || !store.kernel().exists() {
        take_kernel(store, &package)?;
    }
    Ok(true)
}

pub fn take_kernel(store: &Store, package: &Path) -> Result<()> {
    let kernel = package.join(KERNEL);
    if fs::read_link(store.kernel()).is_ok_and(|target| target == kernel) {
        return Ok(());
    }
    let staging = Staging::new(store)?;
    let link = staging.path().join(KERNEL);
    store.folder("kernel")?;
    std::os::unix::fs::symlink(kernel, &link)
        .and_then(|()| fs::rename(&link, store.kernel()))
        .on("create", &store.kernel())
}

pub fn take_image(store: &Store, package: &Path, proof: Proof, options: &ImageOptions) -> Result<()> {
    let path = package.join(IMAGE);
    store.install_default_image(&format!("{ORIGIN} {:?}", stamp(&path)), proof, options, |builder, work| {
        let imported = source::import_stream(File::open(&path).on("open", &path)?, DEFAULT_IMAGE, builder, work);
        imported.map_err(|error| Error::from(error).prefixed(format_args!("cannot unpack {}", path.display())))
    })
}
