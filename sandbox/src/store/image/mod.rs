//! Images in the store: `images/ID` holds one with its templates, and `tags/NAME` is a link to that.

mod assembly;
mod convert;
mod list;
mod verify;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub use assembly::Assembly;
use cinderbox_rootfs::source::Reference;
use cinderbox_snapshot::{IMAGE_FILE, Image};
pub use convert::{ImageOptions, ImageProgress, Turn, convert, find_or_pull, outside_any_runtime};
pub use list::{ImageInfo, ImageSettings};
pub use verify::is_whole;

use super::{Store, check_name, entries, sealed, staging, wait_for_lock};
use crate::base::{Context, Error, ErrorKind, Result, random_name};
use crate::store::staging::{Staging, Swept};
use crate::types::DEFAULT_IMAGE;

pub const INFO_FILE: &str = "info";
/// The digest of what the image was made from, if that has one.
const DIGEST_FILE: &str = "digest";
/// It is there if the image has ONBUILD lines.
pub const TRIGGERS_FILE: &str = "triggers";

/// The folder of the image that has `name` now. What is in it never changes, even if the name moves on.
pub fn find(store: &Store, name: &str) -> Result<PathBuf> {
    if name.is_empty() {
        return Err(Error::invalid("the image's name is empty", "`cinderbox image ls` lists them"));
    }
    let tag = tag(store, name);
    match fs::read_link(&tag) {
        Ok(target) => Ok(store.root().join("images").join(target.file_name().unwrap_or_default())),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename) => {
            let remedy = remedy(name);
            Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no image {name} in {}", store.root().display()),
                remedy,
            ))
        }
        Err(error) => Err(error).on("read", &tag),
    }
}

/// How to get the image `name` anew.
pub fn remedy(name: &str) -> &'static str {
    if shortest(name) == DEFAULT_IMAGE { "build it with `cinderbox setup`" } else { "pull or import it again" }
}

/// The spelling of `name` that all equivalent ones share.
fn shortest(name: &str) -> String {
    if name == DEFAULT_IMAGE {
        return name.into();
    }
    Reference::parse(name).map_or_else(|_| name.into(), |reference| reference.to_string())
}

/// An image may have a registry's kind of name, or a sandbox's.
fn new_name(name: &str) -> Result<String> {
    if check_name("image", name).is_err() {
        Reference::parse(name)?;
    }
    let name = shortest(name);
    if escape(&name).len() > 255 {
        return Err(Error::invalid("the image's name is too long", "use at most 255 characters, with each / as 3"));
    }
    Ok(name)
}

/// The name of an image that is made here, and so has no digest of a registry's.
pub fn own_name(name: &str) -> Result<String> {
    match new_name(name)? {
        name if name.contains('@') => {
            Err(Error::invalid("a new image's name cannot have a digest", "use NAME or NAME:TAG"))
        }
        name => Ok(name),
    }
}

pub fn digest(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(DIGEST_FILE)).ok()
}

/// Whether the image `name` was made from `wanted`, and is still whole.
pub fn is_current(store: &Store, name: &str, wanted: &str) -> bool {
    let Ok(folder) = find(store, name) else { return false };
    // Converting it again is the only way to learn its entry point.
    let is_complete = info(&folder).is_ok_and(|info| info.entrypoint_len.is_some());
    digest(&folder).is_some_and(|digest| digest == wanted) && is_complete && is_whole(store, &folder)
}

pub fn info(folder: &Path) -> Result<Image> {
    let path = folder.join(INFO_FILE);
    let info = fs::read(&path).and_then(|bytes| sealed::decode(&bytes)).on("read", &path);
    info.map_err(|error| {
        error.with_remedy("pull or import the image again; for the default one, run `cinderbox setup`")
    })
}

/// Names the EROFS file that `staging` holds, in place of any image of that name. `info` gets its length and checksum.
pub fn install(store: &Store, staging: &Staging, mut info: Image) -> Result<()> {
    let (file_path, info_path) = (staging.path().join(IMAGE_FILE), staging.path().join(INFO_FILE));
    let file = File::open(&file_path).on("open", &file_path)?;
    info.len = file.metadata().on("inspect", &file_path)?.len();
    info.crc32 = cinderbox_snapshot::checksum(&file).on("read", &file_path)?;
    fs::write(&info_path, sealed::encode(&info)).on("write", &info_path)?;

    let _turn = lock(store)?;
    // The same image again must not cost its templates.
    if digest(&staging.path()).is_some_and(|digest| is_current(store, &info.name, &digest)) {
        return Ok(());
    }
    let id = random_name();
    staging.publish(&store.root().join("images").join(&id))?;
    let (new_tag, tag) = (staging.path().with_file_name("tag"), tag(store, &info.name));
    std::os::unix::fs::symlink(Path::new("../images").join(&id), &new_tag).on("create", &new_tag)?;
    let tags = store.folder("tags")?;
    fs::rename(&new_tag, &tag).and_then(|()| staging::sync(&tags)).on("create", &tag)?;
    // The folders of images and of tags may be new as well.
    staging::sync(store.root()).on("write to", store.root())?;
    remove_untagged(store).map(drop)
}

/// Removes the images that have lost their name.
pub fn remove_unused(store: &Store) -> Result<Swept> {
    if !store.root().join("images").exists() {
        return Ok(Swept::default());
    }
    let _turn = lock(store)?;
    remove_untagged(store)
}

fn remove_untagged(store: &Store) -> Result<Swept> {
    let target = |tag: &PathBuf| fs::read_link(tag).on("read", tag);
    let tagged = entries(&store.root().join("tags"))?.iter().map(target).collect::<Result<Vec<_>>>()?;
    let mut untagged = entries(&store.root().join("images"))?;
    untagged.retain(|folder| !tagged.iter().any(|target| target.file_name() == folder.file_name()));
    // One that cannot be removed has no name, so it is in nobody's way.
    Ok(untagged.iter().map(|folder| staging::discard(store, folder)).collect())
}

/// Whoever changes the names of images holds this, so that a new image is never taken for an unnamed one.
fn lock(store: &Store) -> Result<File> {
    let path = store.root().join("images.lock");
    wait_for_lock(&path)
}

pub fn tag(store: &Store, name: &str) -> PathBuf {
    store.root().join("tags").join(escape(&shortest(name)))
}

fn escape(name: &str) -> String {
    let escape =
        |(index, byte): (usize, u8)| match byte.is_ascii_alphanumeric() || index > 0 && b"._-:@".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02x}"),
        };
    name.bytes().enumerate().map(escape).collect()
}
