//! Images in the store: `images/ID` holds one with its templates, and `tags/NAME` is a link to that.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{IMAGE_FILE, Image};

use crate::error::Context;
use crate::staging::{self, Staging};
use crate::store::{entries, open_lock};
use crate::{Error, ErrorKind, Result, Store, host};

pub const DEFAULT: &str = "default";
const INFO_FILE: &str = "info";

/// The folder of the image that has `name` now. What is in it never changes, even if the name moves on.
pub fn find(store: &Store, name: &str) -> Result<PathBuf> {
    let tag = tag(store, name);
    match fs::read_link(&tag) {
        Ok(target) => Ok(store.root().join("images").join(target.file_name().unwrap_or_default())),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename) => {
            let remedy = if name == DEFAULT { "build it with `cinderbox setup`" } else { "leave out --image" };
            Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no image {name} in {}", store.root().display()),
                remedy,
            ))
        }
        Err(error) => Err(error).on("read", &tag),
    }
}

pub fn info(folder: &Path) -> Result<Image> {
    let path = folder.join(INFO_FILE);
    minicbor::decode(&fs::read(&path).on("read", &path)?).map_err(io::Error::other).on("read", &path)
}

/// Names the EROFS file that `staging` holds, in place of any image of that name. `info` gets its length and checksum.
pub fn install(store: &Store, staging: &Staging, mut info: Image) -> Result<()> {
    let (file_path, info_path) = (staging.path().join(IMAGE_FILE), staging.path().join(INFO_FILE));
    let file = File::open(&file_path).on("open", &file_path)?;
    info.len = file.metadata().on("inspect", &file_path)?.len();
    info.crc32 = cinderbox_snapshot::checksum(&file).on("read", &file_path)?;
    fs::write(&info_path, minicbor::to_vec(&info).expect("a Vec accepts every write")).on("write", &info_path)?;

    let _turn = lock(store)?;
    let id = host::random_name();
    staging.publish(&store.root().join("images").join(&id))?;
    let (new_tag, tag) = (staging.path().with_file_name("tag"), tag(store, &info.name));
    std::os::unix::fs::symlink(Path::new("../images").join(&id), &new_tag).on("create", &new_tag)?;
    let tags = store.folder("tags")?;
    fs::rename(&new_tag, &tag).and_then(|()| staging::sync(&tags)).on("create", &tag)?;
    remove_untagged(store).map(drop)
}

/// Removes the images that have lost their name, and returns how many there were.
pub fn remove_unused(store: &Store) -> Result<usize> {
    if !store.root().join("images").exists() {
        return Ok(0);
    }
    let _turn = lock(store)?;
    remove_untagged(store)
}

fn remove_untagged(store: &Store) -> Result<usize> {
    let target = |tag: &PathBuf| fs::read_link(tag).on("read", tag);
    let tagged = entries(&store.root().join("tags"))?.iter().map(target).collect::<Result<Vec<_>>>()?;
    let mut untagged = entries(&store.root().join("images"))?;
    untagged.retain(|folder| !tagged.iter().any(|target| target.file_name() == folder.file_name()));
    untagged.iter().try_for_each(|folder| staging::discard(store, folder))?;
    Ok(untagged.len())
}

/// Whoever changes the names of images holds this, so that a new image is never taken for an unnamed one.
fn lock(store: &Store) -> Result<File> {
    let path = store.root().join("images.lock");
    open_lock(&path).and_then(|lock| lock.lock().map(|()| lock)).on("lock", &path)
}

pub fn tag(store: &Store, name: &str) -> PathBuf {
    let escape =
        |(index, byte): (usize, u8)| match byte.is_ascii_alphanumeric() || index > 0 && b"._-:@".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02x}"),
        };
    store.root().join("tags").join(name.bytes().enumerate().map(escape).collect::<String>())
}
