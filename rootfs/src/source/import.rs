//! Images on this machine, recognised by their content.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use super::archive::Archive;
use super::config::absolute;
use super::stream::{self, Counted, Section};
use super::{Config, Digest, MAX_DOCUMENT, Work, cannot_read, damaged, invalid, layer, manifest, quoted, saved};
use crate::{Builder, Result};

#[derive(Default)]
pub struct Imported {
    pub config: Config,
    /// That of its manifest, or in Docker's older format of its configuration. A bare root has none.
    pub digest: Option<Digest>,
}

pub(super) enum Files<'a> {
    Folder(&'a Path),
    Archive(&'a Archive<'a>),
}

/// Adds the image at `path` to `builder`. Where there are several, `name` chooses. A digest in it must be
/// that of the image.
pub fn import_path(path: &Path, name: &str, builder: &mut Builder, work: &Work) -> Result<Imported> {
    let failed = |error| cannot_read(path.display(), &error);
    let file = File::open(path).map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    if metadata.is_dir() {
        return match Files::Folder(path).import(name, builder, work)? {
            Some(imported) => Ok(imported),
            None if fs::read_dir(path).map_err(failed)?.next().is_none() => {
                Err(invalid("it is an empty folder", "check the path, and that its file system is mounted"))
            }
            None => {
                saved::check_unpinned(name)?;
                builder.add_folder(path).map(|()| Imported::default())
            }
        };
    }
    if !metadata.is_file() {
        return import_stream(file, name, builder, work);
    }
    let whole = Section { file: Arc::new(file), start: 0, len: metadata.len() };
    let archive = match stream::decompress("the archive", whole.clone())? {
        (tar, true) => Archive::in_stream(tar, work)?,
        (_, false) => Archive::in_file(whole),
    };
    import_archive(archive, name, builder, work)
}

/// Like [`import_path`], for an archive that can be read only once.
pub fn import_stream(input: impl Read + Send, name: &str, builder: &mut Builder, work: &Work) -> Result<Imported> {
    import_archive(Archive::in_stream(stream::decompress("the archive", input)?.0, work)?, name, builder, work)
}

fn import_archive(mut archive: Archive, name: &str, builder: &mut Builder, work: &Work) -> Result<Imported> {
    archive.scan()?;
    if let Some(imported) = Files::Archive(&archive).import(name, builder, work)? {
        return Ok(imported);
    }
    // `docker save` writes its manifest last, so this is what a cut between two files leaves.
    if archive.has_only_blobs() {
        return Err(damaged("it has an image's layers, but is cut short or has no valid manifest"));
    }
    saved::check_unpinned(name)?;
    let counted = Counted(archive.into_stream(), |len| work.advance(|progress| progress.converted += len));
    stream::read_ahead(Box::new(counted), |tar| {
        builder.add_layer(tar)?;
        // The checksum of a compressed archive comes after the padding, and nothing else vouches for this one.
        io::copy(&mut tar.take(MAX_DOCUMENT), &mut io::sink()).map_err(|error| cannot_read("the archive", &error))
    })?;
    Ok(Imported::default())
}

impl Files<'_> {
    /// `None` means that these are no image's files.
    fn import(&self, name: &str, builder: &mut Builder, work: &Work) -> Result<Option<Imported>> {
        let Some(saved::Image { imported, layers }) = saved::find(self, name)? else { return Ok(None) };
        let mut total = 0u64;
        for (path, _) in &layers {
            total = total.saturating_add(self.open(path)?.len);
        }
        work.advance(|progress| progress.total = Some(total));
        for (index, (path, check)) in layers.iter().enumerate() {
            layer::add(builder, index, self.open(path)?, check, work)?;
        }
        imported.config.add_workdir(builder)?;
        Ok(Some(imported))
    }

    pub(super) fn open(&self, name: &str) -> Result<Section> {
        let missing = || damaged(format!("its file {} is missing", quoted(name)));
        let path = match self {
            Self::Archive(archive) => return archive.member(name).ok_or_else(missing),
            Self::Folder(root) => root.join(&absolute(name)[1..]),
        };
        let failed = |error| cannot_read(quoted(&path.to_string_lossy()), &error);
        // Opening a FIFO would wait for ever.
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() => {
                Ok(Section { file: Arc::new(File::open(&path).map_err(failed)?), start: 0, len: metadata.len() })
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed(error)),
            _ => Err(missing()),
        }
    }

    pub(super) fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (mut section, mut bytes) = (self.open(name)?, Vec::new());
        if section.len > MAX_DOCUMENT {
            return Err(manifest::too_large(&quoted(name)));
        }
        section.read_to_end(&mut bytes).map_err(|error| cannot_read(quoted(name), &error))?;
        Ok(bytes)
    }
}
