//! From an index or a manifest to the parts of the one image that a guest can run.

use oci_client::manifest::{self as oci, ImageIndexEntry, OciImageIndex, OciImageManifest};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Config, Digest, MAX_DOCUMENT, damaged, invalid, parse, quoted};
use crate::{Error, ErrorKind, Result};

pub const PLATFORM: &str = "linux/amd64";
pub const MEDIA_TYPES: [&str; 4] = [
    oci::OCI_IMAGE_INDEX_MEDIA_TYPE,
    oci::OCI_IMAGE_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_MEDIA_TYPE,
];
const USE_OUR_PLATFORM: &str = "use an image that was built, or pulled and saved, with --platform linux/amd64";
const MAX_NESTING: usize = 8;
/// Docker stops at 127.
const MAX_LAYERS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
}

pub struct Manifest {
    pub digest: Digest,
    pub config: Blob,
    pub layers: Vec<Blob>,
}

/// Enough of a document to tell what it is. Its media type is optional.
#[derive(Deserialize)]
struct Outline {
    manifests: Option<IgnoredAny>,
    #[serde(rename = "fsLayers")]
    schema_1_layers: Option<IgnoredAny>,
}

impl Blob {
    pub fn new(digest: &str, size: i64) -> Result<Self> {
        let size = u64::try_from(size).map_err(|_| damaged("its manifest gives a negative size"))?;
        Ok(Self { digest: Digest::parse(digest)?, size })
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64 }
    }

    /// Gets a small blob with `fetch`, and checks it.
    pub fn document(&self, what: &str, fetch: impl FnOnce(&Digest) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if self.size > MAX_DOCUMENT {
            return Err(too_large(what));
        }
        let bytes = fetch(&self.digest)?;
        self.digest.check(what, &bytes).map(|()| bytes)
    }
}

impl Manifest {
    /// Follows indexes from `document`, whose digest has been checked. `has` tells which manifests are there to fetch.
    pub fn resolve(
        mut document: Vec<u8>,
        has: impl Fn(&Digest) -> bool,
        fetch: impl Fn(&Digest) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        for _ in 0..MAX_NESTING {
            match parse("manifest", &document)? {
                Outline { schema_1_layers: Some(_), .. } => {
                    return Err(invalid(
                        "its manifest has Docker's retired schema 1",
                        "push it again with a current tool",
                    ));
                }
                Outline { manifests: None, .. } => return Self::parse(&document),
                Outline { .. } => {
                    let index: OciImageIndex = parse("index", &document)?;
                    let entry = best(index.manifests.iter().collect(), &has)?;
                    document = Blob::new(&entry.digest, entry.size)?.document("its manifest", &fetch)?;
                }
            }
        }
        Err(damaged(format!("its indexes are nested over {MAX_NESTING} deep")))
    }

    fn parse(document: &[u8]) -> Result<Self> {
        let OciImageManifest { config, layers, artifact_type, .. } = parse("manifest", document)?;
        if artifact_type.is_some_and(|kind| kind.starts_with(super::artifact::FAMILY)) {
            return Err(invalid("it is a snapshot, not an image", "get it with `cinderbox snapshot pull`"));
        }
        let is_config =
            [oci::IMAGE_CONFIG_MEDIA_TYPE, oci::IMAGE_DOCKER_CONFIG_MEDIA_TYPE].contains(&&*config.media_type);
        let mut kinds = layers.iter().map(|layer| &layer.media_type);
        let foreign = if is_config { kinds.find(|kind| !is_layer(kind)) } else { Some(&config.media_type) };
        if let Some(kind) = foreign {
            let message = format!("it is not a container image that can be run: it holds {}", quoted(kind));
            return Err(invalid(message, "name an image whose layers are tar archives, and not encrypted"));
        }
        check_layer_count(layers.len())?;
        Ok(Self {
            digest: Digest::of(document),
            config: Blob::new(&config.digest, config.size)?,
            layers: layers.iter().map(|layer| Blob::new(&layer.digest, layer.size)).collect::<Result<_>>()?,
        })
    }

    pub fn config(&self, fetch: impl FnOnce(&Digest) -> Result<Vec<u8>>) -> Result<Config> {
        Config::parse(&self.config.document("its configuration", fetch)?)
    }

    pub fn size(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
    }
}

fn is_layer(media_type: &str) -> bool {
    ["tar", "tar+gzip", "tar.gzip", "tar+zstd", "tar.zstd"].iter().any(|ending| media_type.ends_with(ending))
}

pub fn check_layer_count(count: usize) -> Result<()> {
    match count {
        ..=MAX_LAYERS => Ok(()),
        _ => Err(Error::new(ErrorKind::Limit, format!("it has over {MAX_LAYERS} layers"), "build it with fewer")),
    }
}

/// The entry to take. An archive may list platforms whose files it leaves out.
pub fn best(mut entries: Vec<&ImageIndexEntry>, has: impl Fn(&Digest) -> bool) -> Result<&ImageIndexEntry> {
    let is_present = |entry: &&ImageIndexEntry| Digest::parse(&entry.digest).is_ok_and(|digest| has(&digest));
    entries.retain(|entry| !is_attestation(entry));
    if entries.iter().any(is_present) {
        entries.retain(is_present);
    }
    Ok(runnable(entries)?[0])
}

/// Whether it is a statement about an image, such as BuildKit's provenance.
pub fn is_attestation(entry: &ImageIndexEntry) -> bool {
    let keys = ["vnd.docker.reference.type", "io.containerd.manifest.subject"];
    entry.annotations.as_ref().is_some_and(|all| keys.iter().any(|key| all.contains_key(*key)))
}

pub fn platform(entry: &ImageIndexEntry) -> Option<String> {
    entry.platform.as_ref().map(|it| format!("{}/{}", it.os, it.architecture))
}

/// The entries that a guest can run, at least one, with those that ask least of the CPU first.
fn runnable<'a>(entries: impl IntoIterator<Item = &'a ImageIndexEntry>) -> Result<Vec<&'a ImageIndexEntry>> {
    let (mut fit, others): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|entry| platform(entry).is_none_or(|name| name == PLATFORM));
    if fit.is_empty() {
        // Attestations have this platform.
        let mut names: Vec<_> =
            others.into_iter().filter_map(platform).filter(|name| name != "unknown/unknown").collect();
        names.dedup();
        return Err(if names.is_empty() { damaged("its index lists no image") } else { wrong_platform(&names) });
    }
    fit.sort_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().and_then(|it| it.variant.as_ref())));
    Ok(fit)
}

pub fn wrong_platform(names: &[String]) -> Error {
    let message = format!("it is for {}, and a guest's architecture is {PLATFORM}", quoted(&names.join(", ")));
    invalid(message, USE_OUR_PLATFORM)
}

pub fn is_wrong_platform(error: &Error) -> bool {
    error.remedy == USE_OUR_PLATFORM
}

pub fn too_large(what: &str) -> Error {
    Error::new(ErrorKind::Limit, format!("{what} is over {} MiB", MAX_DOCUMENT >> 20), "check that this is an image")
}
