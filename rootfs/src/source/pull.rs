//! An image in a registry. Its layers download side by side, while those that are whole are converted.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread;

use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::layer::{self, Check};
use super::manifest::Manifest;
use super::registry::{Registry, Settings};
use super::stream::{self, Section};
use super::{Config, Digest, MAX_PACKED, Reference, Work, words};
use crate::{Builder, Error, ErrorKind, Result};

/// It has a runtime of its own, so it must not be used on a thread of another.
pub struct Remote {
    registry: Registry,
    manifest: Manifest,
    runtime: Runtime,
}

pub(super) fn runtime() -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| {
        Error::new(ErrorKind::Host, format!("cannot use the network: {}", words(&error)), "raise `ulimit -n`")
    })
}

impl Remote {
    /// Finds the manifest that `reference` stands for now.
    pub fn resolve(reference: &Reference, settings: Settings) -> Result<Self> {
        let runtime = runtime()?;
        let registry = runtime.block_on(Registry::connect(reference, settings))?;
        let name = reference.manifest_name();
        let fetch = |name: &str| runtime.block_on(registry.manifest(name, &super::manifest::MEDIA_TYPES));
        let manifest = Manifest::resolve(fetch(&name)?, |digest| fetch(&digest.to_string()))?;
        Ok(Self { registry, manifest, runtime })
    }

    /// That of the manifest for this platform, which covers everything in the image.
    pub fn digest(&self) -> &Digest {
        &self.manifest.digest
    }

    pub fn add_to(&self, builder: &mut Builder, work: &Work) -> Result<Config> {
        let config = self.manifest.config(|digest| self.runtime.block_on(self.registry.small_blob(digest)))?;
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
            self.registry.download(&what, &blob.digest, blob.size, &file, report).await?;
            let _ = sender.send(Ok((index, Section { file: Arc::new(file), start: 0, len: blob.size })));
        };
        tokio::try_join!(worker(), worker(), worker()).map(drop)
    }
}
