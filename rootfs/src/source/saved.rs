//! Which image to take from an OCI layout or the output of `docker save`: by name, by platform or by digest.

use oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME;
use oci_client::manifest::{ImageIndexEntry, OciImageIndex};
use serde::Deserialize;
use serde_json::Value;

use super::import::Files;
use super::layer::Check;
use super::manifest::{self, Blob, Manifest, PLATFORM};
use super::{Config, Digest, Imported, Reference, damaged, invalid, parse, quoted};
use crate::Result;

pub struct Image {
    pub imported: Imported,
    /// The path of each.
    pub layers: Vec<(String, Check)>,
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// An entry in either kind of list.
trait Listed {
    fn id(&self) -> &str;
    fn names(&self) -> Vec<String>;
    /// Whether it is known to be nothing that a guest can run. A damaged image is not.
    fn is_foreign(&self, files: &Files) -> bool;
}

impl Listed for Saved {
    fn id(&self) -> &str {
        &self.config
    }

    fn names(&self) -> Vec<String> {
        self.repo_tags.clone().unwrap_or_default()
    }

    fn is_foreign(&self, files: &Files) -> bool {
        let config = files.read(&self.config).and_then(|json| Config::parse(&json));
        config.is_err_and(|error| manifest::is_wrong_platform(&error))
    }
}

impl Listed for ImageIndexEntry {
    fn id(&self) -> &str {
        &self.digest
    }

    fn names(&self) -> Vec<String> {
        let keys = ["io.containerd.image.name", ORG_OPENCONTAINERS_IMAGE_REF_NAME];
        keys.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }

    fn is_foreign(&self, files: &Files) -> bool {
        match manifest::platform(self) {
            Some(platform) => platform != PLATFORM,
            None => listed_image(files, self).is_err_and(|error| manifest::is_wrong_platform(&error)),
        }
    }
}

/// `None` means that these are no image's files.
pub fn find(files: &Files, name: &str) -> Result<Option<Image>> {
    // A root may have an unrelated file of this name.
    let saved = files.read("manifest.json").ok().and_then(|json| serde_json::from_slice::<Vec<Saved>>(&json).ok());
    let saved = saved.unwrap_or_default();
    if saved.is_empty() && files.open("oci-layout").is_err() {
        if files.read("version").is_ok_and(|text| text.starts_with(b"Directory Transport")) {
            return Err(invalid("it has skopeo's dir: format", "convert it: skopeo copy dir:FOLDER oci:LAYOUT:TAG"));
        }
        return Ok(None);
    }
    let image = match pinned_digest(name) {
        Some(digest) => pinned_image(files, &saved, &digest),
        None if saved.is_empty() || needs_layout(files, &saved, name) => oci_image(files, name),
        None => docker_image(files, &saved, name),
    };
    image.map(Some)
}

/// Refuses a digest in the name of a bare root file system.
pub fn check_unpinned(name: &str) -> Result<()> {
    let Some(digest) = pinned_digest(name) else { return Ok(()) };
    let message = format!("it is a root file system, which has no digest to match {digest}");
    Err(invalid(message, "import it under a name with a tag"))
}

fn pinned_digest(name: &str) -> Option<Digest> {
    Reference::parse(name).ok()?.digest
}

/// With containerd's store, `manifest.json` lists only the platform of the host that saved it, and the layout lists all.
/// It is not the first choice, because some versions of Docker leave it incomplete.
fn needs_layout(files: &Files, saved: &[Saved], name: &str) -> bool {
    let is_foreign = |entry: &Saved| entry.is_foreign(files);
    let is_whole = |image: Image| image.layers.iter().all(|(path, _)| files.open(path).is_ok());
    let has_image = |entry: &ImageIndexEntry| listed_image(files, entry).is_ok_and(is_whole);
    saved.iter().any(is_foreign)
        && named(saved, name).into_iter().all(is_foreign)
        && index(files).is_ok_and(|index| index.manifests.iter().any(has_image))
}

fn index(files: &Files) -> Result<OciImageIndex> {
    parse("index", &files.read("index.json")?)
}

fn path(digest: &Digest) -> String {
    format!("blobs/{}", digest.to_string().replace(':', "/"))
}

fn oci_image(files: &Files, name: &str) -> Result<Image> {
    let mut index = index(files)?;
    index.manifests.retain(|entry| !manifest::is_attestation(entry));
    let entries = choose(files, &index.manifests, name)?;
    listed_image(files, manifest::best(entries, |digest| files.open(&path(digest)).is_ok())?)
}

fn listed_image(files: &Files, entry: &ImageIndexEntry) -> Result<Image> {
    let blob = Blob::new(&entry.digest, entry.size)?;
    resolve(files, blob.document("its manifest", |digest| files.read(&path(digest)))?)
}

/// The image that `document`, a checked index or manifest, leads to.
fn resolve(files: &Files, document: Vec<u8>) -> Result<Image> {
    let fetch = |digest: &Digest| files.read(&path(digest));
    let manifest = Manifest::resolve(document, |digest| files.open(&path(digest)).is_ok(), fetch)?;
    let config = manifest.config(fetch)?;
    let layers = manifest.layers.into_iter().map(|layer| (path(&layer.digest), Check::Stored(layer.digest)));
    Ok(Image { imported: Imported { config, digest: Some(manifest.digest) }, layers: layers.collect() })
}

/// The image whose index or manifest has `digest`, or in Docker's format whose configuration has.
fn pinned_image(files: &Files, saved: &[Saved], digest: &Digest) -> Result<Image> {
    let read_if_it_matches = |path: &str| files.read(path).ok().filter(|bytes| digest.check("it", bytes).is_ok());
    if let Some(entry) = saved.iter().find(|entry| read_if_it_matches(&entry.config).is_some()) {
        return saved_image(files, entry);
    }
    let is_manifest =
        |bytes: &Vec<u8>| serde_json::from_slice::<Value>(bytes).is_ok_and(|json| json.get("schemaVersion").is_some());
    if let Some(document) =
        files.read(&path(digest)).ok().filter(is_manifest).or_else(|| read_if_it_matches("index.json"))
    {
        digest.check("its manifest", &document)?;
        return resolve(files, document);
    }
    let listed = index(files).map(|index| index.manifests).unwrap_or_default();
    if listed.is_empty() {
        let message = format!("it keeps no manifest, so nothing shows that it has the digest {digest}");
        return Err(invalid(message, "import it under a name with a tag, or pull it by that digest"));
    }
    let held = quoted(&listed.iter().map(Listed::id).collect::<Vec<_>>().join(", "));
    let message = format!("it has the wrong digest: {held} in place of {digest}");
    Err(invalid(message, "check that this is the image you meant, or import it under a name with a tag"))
}

fn docker_image(files: &Files, saved: &[Saved], name: &str) -> Result<Image> {
    let mut entries = choose(files, saved, name)?;
    let is_present = |entry: &&Saved| files.open(&entry.config).is_ok();
    if entries.iter().any(is_present) {
        entries.retain(is_present);
    }
    if entries.iter().any(|other| other.config != entries[0].config && !other.is_foreign(files)) {
        return Err(invalid("it holds several images that no name tells apart", "save one image to it"));
    }
    saved_image(files, entries[0])
}

fn saved_image(files: &Files, entry: &Saved) -> Result<Image> {
    let json = files.read(&entry.config)?;
    // The configuration's file is named after its digest.
    let hex = entry.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
    if let Ok(digest) = Digest::parse(&format!("sha256:{hex}")) {
        digest.check("its configuration", &json)?;
    }
    let (config, paths) = (Config::parse(&json)?, entry.layers.clone().unwrap_or_default());
    manifest::check_layer_count(paths.len())?;
    if paths.len() != config.diff_ids.len() {
        return Err(damaged("its manifest and its configuration disagree on the number of layers"));
    }
    let checks = config.diff_ids.iter().map(|id| Digest::parse(id).map(Check::Uncompressed));
    let layers = paths.into_iter().zip(checks.collect::<Result<Vec<_>>>()?).collect();
    Ok(Image { imported: Imported { config, digest: Some(Digest::of(&json)) }, layers })
}

/// The entries that go by `wanted`, or else by its tag.
fn named<'a, T: Listed>(entries: &'a [T], wanted: &str) -> Vec<&'a T> {
    let reference = Reference::parse(wanted).ok();
    let by_name = |name: &String| name == wanted || reference.is_some() && Reference::parse(name).ok() == reference;
    let by_tag = |name: &String| reference.as_ref().is_some_and(|reference| reference.tag == *name);
    let found: Vec<_> = entries.iter().filter(|entry| entry.names().iter().any(by_name)).collect();
    if found.is_empty() { entries.iter().filter(|entry| entry.names().iter().any(by_tag)).collect() } else { found }
}

/// The entries that `wanted` names, or else all of them if they are one image. Foreign ones count only if all are.
fn choose<'a, T: Listed>(files: &Files, entries: &'a [T], wanted: &str) -> Result<Vec<&'a T>> {
    let without_foreign = |all: Vec<&'a T>| {
        let native: Vec<_> = all.iter().copied().filter(|entry| !entry.is_foreign(files)).collect();
        if native.is_empty() { all } else { native }
    };
    let found = named(entries, wanted);
    if !found.is_empty() {
        return Ok(without_foreign(found));
    }
    let all = without_foreign(entries.iter().collect());
    // Entries of one name are the platforms of one image.
    if all.iter().all(|entry| entry.id() == all[0].id() || entry.names() == all[0].names()) {
        return Ok(all);
    }
    let names: Vec<_> = all.iter().filter_map(|entry| entry.names().into_iter().next()).collect();
    Err(invalid(
        format!("it holds several images: {}", quoted(&names.join(", "))),
        "import it under one of these names, or with one of them as the tag",
    ))
}
