//! An image in a registry. Its layers download side by side, while those that are whole are converted.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread;

use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::layer::{self, Check};
use super::manifest::Manifest;
use super::registry::{Settings, Sources};
use super::stream::{self, Section};
use super::{Config, Digest, MAX_PACKED, Reference, Work, words};
use crate::{Builder, Error, ErrorKind, Result};

/// The name of an image in a registry. It has a runtime of its own, so it must not be used on a thread of another.
pub struct Lookup {
    sources: Sources,
    runtime: Runtime,
}

/// The image that a [`Lookup`] found, with the same runtime.
pub struct Remote {
    sources: Sources,
    named: Digest,
    manifest: Manifest,
    runtime: Runtime,
}

pub(super) fn runtime() -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| {
        Error::new(ErrorKind::Host, format!("cannot use the network: {}", words(&error)), "raise `ulimit -n`")
    })
}

impl Lookup {
    pub fn new(reference: &Reference, settings: Settings) -> Result<Self> {
        Ok(Self { sources: Sources::new(reference, settings)?, runtime: runtime()? })
    }

    /// What [`Remote::named_digest`] would be, if a HEAD request can tell. Docker Hub counts only a GET as a pull.
    pub fn current_digest(&self) -> Result<Option<Digest>> {
        self.runtime.block_on(self.sources.current_digest())
    }

    pub fn resolve(self) -> Result<Remote> {
        let Self { sources, runtime } = self;
        let document = runtime.block_on(sources.manifest(None))?;
        let named = Digest::of(&document);
        let manifest =
            Manifest::resolve(document, |_| true, |digest| runtime.block_on(sources.manifest(Some(digest))))?;
        Ok(Remote { sources, named, manifest, runtime })
    }
}

impl Remote {
    /// Finds the manifest that `reference` stands for now.
    pub fn resolve(reference: &Reference, settings: Settings) -> Result<Self> {
        Lookup::new(reference, settings)?.resolve()
    }

    /// That of the document which the name stands for: an index, or else the manifest.
    pub fn named_digest(&self) -> &Digest {
        &self.named
    }

    /// That of the manifest for this platform, which covers everything in the image.
    pub fn digest(&self) -> &Digest {
        &self.manifest.digest
    }

    pub fn add_to(&self, builder: &mut Builder, work: &Work) -> Result<Config> {
        let fetch = |digest: &Digest| self.runtime.block_on(self.sources.small_blob("its configuration", digest));
        let config = self.manifest.config(fetch)?;
        if self.manifest.size() > MAX_PACKED {
            let message = format!("its layers are over {} GiB", MAX_PACKED >> 30);
            return Err(Error::new(ErrorKind::Limit, message, "use a smaller image"));
        }
        work.advance(|progress| progress.total = Some(self.manifest.size()));
        thread::scope(|scope| {
            let (sender, arrivals) = mpsc::channel();
            // Leaving this scope ends the downloads.
            let (_wanted, abandoned) = oneshot::channel::<()>();
            stream::spawn(scope, "download", move || {
                self.runtime.block_on(async {
                    tokio::select! {
                        Err(error) = self.download_all(&sender, work) => drop(sender.send(Err(error))),
                        _ = abandoned => {}
                    }
                });
            })?;
            let mut early = HashMap::new();
            for index in 0..self.manifest.layers.len() {
                let layer = loop {
                    if let Some(layer) = early.remove(&index) {
                        break layer;
                    }
                    early.extend([arrivals.recv().expect("the downloads end with an error or when abandoned")?]);
                };
                layer::add(builder, index, layer, &Check::Done, work)?;
            }
            config.add_workdir(builder).map(|()| config)
        })
    }

    async fn download_all(&self, sender: &mpsc::Sender<Result<(usize, Section)>>, work: &Work<'_>) -> Result<()> {
        let next = Cell::new(0);
        let worker = async || loop {
            let index = next.replace(next.get() + 1);
            let Some(blob) = self.manifest.layers.get(index) else { return Ok::<(), Error>(()) };
            let (file, what) = (work.scratch_file()?, format!("layer {}", index + 1));
            let report = |len| work.advance(|progress| progress.downloaded += len);
            self.sources.download(&what, blob, &file, report).await?;
            let _ = sender.send(Ok((index, Section { file: Arc::new(file), start: 0, len: blob.size })));
        };
        tokio::try_join!(worker(), worker(), worker()).map(drop)
    }
}
