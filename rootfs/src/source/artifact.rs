//! A snapshot in a registry, as an OCI artifact. `docs/snapshots.md` gives the format, which is a promise.

use std::fs::File;
use std::sync::Arc;

use oci_client::manifest::{OCI_IMAGE_MEDIA_TYPE, OciDescriptor, OciImageManifest};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::registry::{Settings, Sources};
use super::{Blob, Digest, Reference, invalid, parse, pull, quoted};
use crate::{Error, Result};

/// What the types of all versions begin with.
pub(super) const FAMILY: &str = "application/vnd.cinderbox.snapshot.";
const ARTIFACT: &str = "application/vnd.cinderbox.snapshot.v1";
const STATE: &str = "application/vnd.cinderbox.snapshot.state.v1";
const IMAGE: &str = "application/vnd.cinderbox.snapshot.image.v1+zstd";
const LAYER: &str = "application/vnd.cinderbox.snapshot.layer.v1+zstd";
const CONTENT_DIGEST: &str = "vnd.cinderbox.content.digest";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";

/// The configuration of an artifact that has none.
pub const EMPTY_CONFIG: &[u8] = b"{}";

pub struct Artifact {
    pub state: Blob,
    /// The image, and then the layers in the state's order.
    pub files: Vec<Packed>,
}

/// What a reference names in a registry.
pub struct Resolved {
    pub artifact: Artifact,
    pub state: Vec<u8>,
    /// That of its manifest.
    pub digest: Digest,
}

/// A file in compressed form.
pub struct Packed {
    pub blob: Blob,
    /// The SHA-256 of the file itself.
    pub content: Digest,
}

impl Artifact {
    fn to_manifest(&self) -> Vec<u8> {
        let describe = |kind: &str, blob: &Blob| -> Value {
            json!({"digest": blob.digest.to_string(), "mediaType": kind, "size": blob.size})
        };
        let mut layers = vec![describe(STATE, &self.state)];
        for (file, kind) in self.files.iter().zip(file_types()) {
            let mut layer = describe(kind, &file.blob);
            layer["annotations"] = json!({CONTENT_DIGEST: file.content.to_string()});
            layers.push(layer);
        }
        let manifest = json!({
            "artifactType": ARTIFACT,
            "config": describe(EMPTY, &Blob::of(EMPTY_CONFIG)),
            "layers": layers,
            "mediaType": OCI_IMAGE_MEDIA_TYPE,
            "schemaVersion": 2,
        });
        manifest.to_string().into_bytes()
    }

    fn from_manifest(document: &[u8]) -> Result<Self> {
        match parse::<Value>("manifest", document)?["artifactType"].as_str() {
            Some(ARTIFACT) => {}
            Some(kind) if kind.starts_with(FAMILY) => {
                return Err(invalid(format!("it is too new: its type is {}", quoted(kind)), "upgrade cinderbox"));
            }
            Some(kind) => {
                return Err(invalid(format!("it is not a snapshot: it holds {}", quoted(kind)), "check the name"));
            }
            None => return Err(invalid("it is an image, not a snapshot", "get it with `cinderbox image pull`")),
        }
        let OciImageManifest { layers, .. } = parse("manifest", document)?;
        let blob = |layer: &OciDescriptor, kind: &str| match layer.media_type == kind {
            true => Blob::new(&layer.digest, layer.size),
            false => Err(malformed(&format!("{} in place of {kind}", quoted(&layer.media_type)))),
        };
        let packed = |(layer, kind): (&OciDescriptor, &str)| {
            let content = layer.annotations.as_ref().and_then(|all| all.get(CONTENT_DIGEST));
            let content = Digest::parse(content.ok_or_else(|| malformed("a layer without its content's digest"))?)?;
            Ok(Packed { blob: blob(layer, kind)?, content })
        };
        let (state, files) = layers.split_first().ok_or_else(|| malformed("no layers"))?;
        let files = files.iter().zip(file_types()).map(packed).collect::<Result<_>>()?;
        Ok(Self { state: blob(state, STATE)?, files })
    }
}

fn file_types<'a>() -> impl Iterator<Item = &'a str> {
    [IMAGE].into_iter().chain(std::iter::repeat(LAYER))
}

fn malformed(fault: &str) -> Error {
    invalid(format!("it is malformed: its manifest has {fault}"), "have it pushed again")
}

/// It has a runtime of its own, so it must not be used on a thread of another.
pub struct Repository {
    sources: Sources,
    runtime: Runtime,
}

impl Repository {
    pub fn connect(reference: &Reference, settings: Settings) -> Result<Self> {
        Ok(Self { sources: Sources::new(reference, settings)?, runtime: pull::runtime()? })
    }

    /// The digest that [`resolve`](Self::resolve) would find, if a HEAD request can tell.
    pub fn current_digest(&self) -> Result<Option<Digest>> {
        self.runtime.block_on(self.sources.current_digest())
    }

    /// What the reference stands for now, and the bytes of its state.
    pub fn resolve(&self) -> Result<Resolved> {
        let document = self.runtime.block_on(self.sources.manifest(None))?;
        let artifact = Artifact::from_manifest(&document)?;
        let fetch = |digest: &Digest| self.runtime.block_on(self.sources.small_blob("its state", digest));
        let state = artifact.state.document("its state", fetch)?;
        Ok(Resolved { artifact, state, digest: Digest::of(&document) })
    }

    /// `report` hears of each gain in bytes.
    pub fn download(&self, what: &str, blob: &Blob, to: &File, report: impl Fn(u64)) -> Result<()> {
        self.runtime.block_on(self.sources.download(what, blob, to, report))
    }

    pub fn has(&self, blob: &Blob) -> Result<bool> {
        self.runtime.block_on(async { self.sources.origin().await?.has(blob).await })
    }

    /// `report` hears how many bytes have gone.
    pub fn upload(&self, blob: &Blob, from: File, report: impl Fn(u64)) -> Result<()> {
        self.runtime.block_on(async { self.sources.origin().await?.upload(blob, &Arc::new(from), report).await })
    }

    /// Gives the tag to `artifact`, whose blobs are all there. Returns its manifest's digest.
    pub fn publish(&self, artifact: &Artifact) -> Result<Digest> {
        let manifest = artifact.to_manifest();
        self.runtime
            .block_on(async { self.sources.origin().await?.put_manifest(OCI_IMAGE_MEDIA_TYPE, &manifest).await })?;
        Ok(Digest::of(&manifest))
    }
}
