//! Listing and removing images.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use cinderbox_snapshot::IMAGE_FILE;
use serde::Serialize;

use super::INFO_FILE;
use crate::base::{Context, ErrorKind, Result, one_line};
use crate::store::{Store, entries};

/// An image in the store.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// In its shortest spelling.
    pub name: String,
    /// That of its manifest for linux/amd64, or after `docker save` of its configuration. That of a build
    /// stands for its steps. A bare root and a commit have none.
    pub digest: Option<String>,
    /// Disk use of the image itself, which sandboxes and snapshots share.
    pub image_bytes: u64,
    /// Disk use of its templates.
    pub template_bytes: u64,
    /// Seconds since 1970.
    pub stored_at: u64,
}

/// How commands start in an image. Its maker chose these words, so make them [`printable`](crate::printable).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImageSettings {
    /// Each is `NAME=value`.
    pub env: Vec<String>,
    /// `USER[:GROUP]`; root if unset.
    pub user: Option<String>,
    /// The root if unset.
    pub workdir: Option<String>,
    /// Unset if the release that stored the image did not note it. It is then the beginning of `cmd`.
    pub entrypoint: Option<Vec<String>>,
    /// What follows the entry point when no command is given.
    pub cmd: Vec<String>,
}

impl Store {
    /// The settings of the image `name`.
    pub fn image_settings(&self, name: &str) -> Result<ImageSettings> {
        let image = super::info(&super::find(self, name)?)?;
        let (entrypoint, cmd) = image.split_command().unzip();
        let (entrypoint, cmd) = (entrypoint.map(<[_]>::to_vec), cmd.unwrap_or(&image.command).to_vec());
        Ok(ImageSettings { env: image.env, user: image.user, workdir: image.workdir, entrypoint, cmd })
    }

    /// All images, in the order of their names.
    pub fn images(&self) -> Result<Vec<ImageInfo>> {
        let tags = entries(&self.root().join("tags"))?;
        let mut names: Vec<_> = tags.iter().filter_map(|tag| tag.file_name()?.to_str()).map(unescape).collect();
        names.sort();
        let described = names.iter().map(|name| self.image(name));
        // It was removed meanwhile.
        described.filter(|info| !info.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)).collect()
    }

    /// Removes an image and its templates. Sandboxes and snapshots that came from it stay whole.
    pub fn remove_image(&self, name: &str) -> Result<()> {
        super::find(self, name).map_err(|error| error.with_remedy("`cinderbox image ls` lists them"))?;
        let _turn = super::lock(self)?;
        let tag = super::tag(self, name);
        fs::remove_file(&tag).on("remove", &tag)?;
        super::remove_untagged(self).map(drop)
    }

    /// A damaged image is described too, so that its user can see it and remove it.
    pub fn image(&self, name: &str) -> Result<ImageInfo> {
        let folder = super::find(self, name)?;
        let disk_use = |metadata: io::Result<fs::Metadata>| metadata.map_or(0, |metadata| metadata.blocks() * 512);
        let templates = entries(&folder.join("templates"))?;
        let files = templates.iter().flat_map(|template| entries(template).unwrap_or_default());
        let stored_at = folder.join(INFO_FILE).metadata().map_or(0, |info| info.mtime().try_into().unwrap_or(0));
        Ok(ImageInfo {
            name: one_line(name),
            digest: super::digest(&folder).map(|digest| one_line(&digest)),
            image_bytes: disk_use(folder.join(IMAGE_FILE).metadata()),
            template_bytes: files
                .filter(|file| !file.ends_with(IMAGE_FILE))
                .map(|file| disk_use(file.metadata()))
                .sum(),
            stored_at,
        })
    }
}

/// Valid names are ASCII.
fn unescape(tag: &str) -> String {
    let mut parts = tag.split('%');
    let mut name = parts.next().unwrap_or_default().to_owned();
    for (hex, rest) in parts.filter_map(|part| part.split_at_checked(2)) {
        name.extend(u8::from_str_radix(hex, 16).map(char::from));
        name.push_str(rest);
    }
    name
}
