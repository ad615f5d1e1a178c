//! An image that is being put together from another and some layers, for a build or a commit.

use std::fs::{self, File};
use std::path::PathBuf;

use cinderbox_rootfs::Builder;
use cinderbox_snapshot::{IMAGE_FILE, Image, checksum};

use super::{DIGEST_FILE, INFO_FILE};
use crate::base::{Context, Error, ErrorKind, Result, one_line};
use crate::store::staging::Staging;
use crate::store::{Store, sealed};

/// Removed when dropped.
pub struct Assembly {
    pub builder: Builder,
    staging: Staging,
}

impl Assembly {
    /// It checks `base`, whose damage would otherwise get a new checksum.
    pub fn new(store: &Store, base: Option<(&File, &Image)>) -> Result<Self> {
        let staging = Staging::new(store)?;
        let path = staging.path().join(IMAGE_FILE);
        let mut builder = Builder::new(File::create_new(&path).on("create", &path)?);
        if let Some((file, info)) = base {
            if checksum(file).to("read the image")? != info.crc32 {
                let message = format!("the image {} is damaged", one_line(&info.name));
                return Err(Error::new(ErrorKind::Host, message, super::remedy(&info.name)));
            }
            builder.add_image(file)?;
        }
        Ok(Self { builder, staging })
    }

    pub fn folder(&self) -> PathBuf {
        self.staging.path()
    }

    /// Lets a guest boot from the [folder](Self::folder), until the next change. Only it sees what `extend` adds.
    pub fn preview(&mut self, extend: impl FnOnce(&mut Builder) -> Result<()>) -> Result<()> {
        self.builder.preview(extend)?;
        let folder = self.folder();
        let len = folder.join(IMAGE_FILE).metadata().on("inspect", &folder)?.len();
        let info = Image { name: "build".into(), len, ..Image::default() };
        fs::write(folder.join(INFO_FILE), sealed::encode(&info)).on("write to", &folder)
    }

    pub fn install(self, store: &Store, name: &str, settings: &Image, digest: Option<&str>) -> Result<()> {
        let Self { mut builder, staging } = self;
        builder.make_folder(settings.workdir.as_deref().unwrap_or_default().as_bytes())?;
        builder.finish()?;
        if let Some(digest) = digest {
            fs::write(staging.path().join(DIGEST_FILE), digest).on("write to", &staging.path())?;
        }
        super::install(store, &staging, Image { name: name.into(), ..settings.clone() })
    }
}
