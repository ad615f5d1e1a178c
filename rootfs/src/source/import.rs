//! Images on this machine, recognised by their content.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME;
use oci_client::manifest::{ImageIndexEntry, OciImageIndex};
use serde::Deserialize;

use super::archive::Archive;
use super::config::absolute;
use super::layer::{self, Check};
use super::manifest::{self, Blob, Manifest};
use super::stream::{self, Counted, Section};
use super::{Config, Digest, MAX_DOCUMENT, Reference, Work, cannot_read, damaged, invalid, parse, quoted};
use crate::{Builder, Result};

#[derive(Default)]
pub struct Imported {
    pub config: Config,
    /// That of its manifest, or in Docker's older format of its configuration. A bare root has none.
    pub digest: Option<Digest>,
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

enum Files<'a> {
    Folder(&'a Path),
    Archive(&'a Archive<'a>),
}

/// Adds the image at `path` to `builder`. Where there are several, `name` chooses.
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
            None => builder.add_folder(path).map(|()| Imported::default()),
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
        // A root may have an unrelated file of this name.
        let saved = self.read("manifest.json").ok().and_then(|json| serde_json::from_slice::<Vec<Saved>>(&json).ok());
        // Some versions of Docker write both formats, and leave the layout incomplete.
        let (imported, layers) = match saved.filter(|saved| !saved.is_empty()) {
            Some(saved) => self.docker_image(&saved, name)?,
            None if self.open("oci-layout").is_ok() => self.oci_image(name)?,
            None if self.read("version").is_ok_and(|text| text.starts_with(b"Directory Transport")) => {
                return Err(invalid(
                    "it has skopeo's dir: format",
                    "convert it: skopeo copy dir:FOLDER oci:LAYOUT:TAG",
                ));
            }
            None => return Ok(None),
        };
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

    fn oci_image(&self, name: &str) -> Result<(Imported, Vec<(String, Check)>)> {
        let path = |digest: &Digest| format!("blobs/{}", digest.to_string().replace(':', "/"));
        let fetch = |digest: &Digest| self.read(&path(digest));
        let index: OciImageIndex = parse("index", &self.read("index.json")?)?;
        let names = |entry: &ImageIndexEntry| {
            let keys = ["io.containerd.image.name", ORG_OPENCONTAINERS_IMAGE_REF_NAME];
            keys.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect()
        };
        let entry = manifest::runnable(choose(&index.manifests, name, names, |entry| &entry.digest)?)?[0];
        let manifest =
            Manifest::resolve(Blob::new(&entry.digest, entry.size)?.document("its manifest", fetch)?, fetch)?;
        let config = manifest.config(fetch)?;
        let layers = manifest.layers.into_iter().map(|layer| (path(&layer.digest), Check::Stored(layer.digest)));
        Ok((Imported { config, digest: Some(manifest.digest) }, layers.collect()))
    }

    fn docker_image(&self, saved: &[Saved], name: &str) -> Result<(Imported, Vec<(String, Check)>)> {
        let images = choose(saved, name, |image| image.repo_tags.clone().unwrap_or_default(), |image| &image.config)?;
        let image = images[0];
        if images.iter().any(|other| other.config != image.config) {
            return Err(invalid("it holds several images that no name tells apart", "save one image to it"));
        }
        let json = self.read(&image.config)?;
        // The configuration's file is named after its digest.
        let hex = image.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
        if let Ok(digest) = Digest::parse(&format!("sha256:{hex}")) {
            digest.check("its configuration", &json)?;
        }
        let (config, paths) = (Config::parse(&json)?, image.layers.clone().unwrap_or_default());
        manifest::check_layer_count(paths.len())?;
        if paths.len() != config.diff_ids.len() {
            return Err(damaged("its manifest and its configuration disagree on the number of layers"));
        }
        let checks = config.diff_ids.iter().map(|id| Digest::parse(id).map(Check::Uncompressed));
        let layers = paths.into_iter().zip(checks.collect::<Result<Vec<_>>>()?).collect();
        Ok((Imported { config, digest: Some(Digest::of(&json)) }, layers))
    }

    fn open(&self, name: &str) -> Result<Section> {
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

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (mut section, mut bytes) = (self.open(name)?, Vec::new());
        if section.len > MAX_DOCUMENT {
            return Err(manifest::too_large(&quoted(name)));
        }
        section.read_to_end(&mut bytes).map_err(|error| cannot_read(quoted(name), &error))?;
        Ok(bytes)
    }
}

/// The entries that go by `wanted` or by its tag, or else all of them if they are one image.
fn choose<'a, T>(
    entries: &'a [T],
    wanted: &str,
    names: impl Fn(&T) -> Vec<String>,
    id: impl Fn(&T) -> &String,
) -> Result<Vec<&'a T>> {
    let reference = Reference::parse(wanted).ok();
    let by_name = |name: &String| name == wanted || reference.is_some() && Reference::parse(name).ok() == reference;
    let by_tag = |name: &String| reference.as_ref().is_some_and(|reference| reference.tag == *name);
    for matches in [&by_name as &dyn Fn(&String) -> bool, &by_tag] {
        let found: Vec<_> = entries.iter().filter(|entry| names(entry).iter().any(matches)).collect();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    // Entries of one name are the platforms of one image.
    if entries.iter().all(|entry| id(entry) == id(&entries[0]) || names(entry) == names(&entries[0])) {
        return Ok(entries.iter().collect());
    }
    let all: Vec<_> = entries.iter().filter_map(|entry| names(entry).into_iter().next()).collect();
    Err(invalid(
        format!("it holds several images: {}", quoted(&all.join(", "))),
        "import it under one of these names, or with one of them as the tag",
    ))
}
