//! From options to what a sandbox starts from: a snapshot, a template, or a kernel and an image.

use std::fs::File;
use std::path::PathBuf;

use cinderbox_snapshot::{Layer, Shape, Snapshot};

use super::template::Template;
use crate::base::{Error, ErrorKind, Result};
use crate::store::{Store, image, installed, mounts, snapshots};
use crate::types::Options;
use crate::vm::{Boot, Source, host};

pub struct Resolved {
    pub kvm: File,
    /// It holds the source's files.
    pub folder: PathBuf,
    pub source: Source,
}

/// Use it in a loop: [`resolve`](Self::resolve), start, and after a failure [`recover`](Self::recover). Only a restore
/// shows whether a template still fits this host.
pub struct Resolver<'a> {
    store: &'a Store,
    options: &'a Options,
    /// The layers of what was last resolved, which tell it from whatever has taken its place since.
    tried: Option<Vec<Layer>>,
    has_built: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(store: &'a Store, options: &'a Options) -> Self {
        Self { store, options, tried: None, has_built: false }
    }

    /// It builds a template that is missing, damaged or has just failed.
    pub fn resolve(&mut self) -> Result<Resolved> {
        let Self { store, options, .. } = *self;
        if let Some(name) = &options.snapshot {
            let (folder, snapshot) = snapshots::open(store, name)?;
            options.check_fits(name, &snapshot.manifest)?;
            self.tried = Some(snapshot.manifest.layers.clone());
            let mounts = mounts::attach_to(store, &options.mounts, name, &snapshot.manifest)?;
            let source = Source::Restore(snapshot.into()).with_new_mounts(mounts);
            return Ok(Resolved { kvm: host::open_kvm(false)?, folder, source });
        }
        let shape = options.shape()?;
        let mounts = mounts::attach(store, &options.mounts, &[])?;
        let kvm = host::open_kvm(options.kernel.is_some())?;
        if options.cold {
            installed::adopt(store, options)?;
            let folder = image::find_or_pull(store, options)?;
            let source = Source::Boot(Boot::open(store, &folder, shape, options)?).with_new_mounts(mounts);
            return Ok(Resolved { kvm, folder, source });
        }
        let (folder, snapshot) = self.template(&kvm, shape)?;
        self.tried = Some(snapshot.manifest.layers.clone());
        Ok(Resolved { kvm, folder, source: Source::Restore(snapshot.into()).with_new_mounts(mounts) })
    }

    /// Returns `error`, with its context, unless a new template or a snapshot's replacement may mend it.
    pub fn recover(&self, error: Error) -> Result<()> {
        if let Some(name) = &self.options.snapshot {
            // Every save has a layer of its own, so files that were linked from two snapshots do not open.
            let is_replaced = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Snapshot)
                && snapshots::open(self.store, name).is_ok_and(|(_, now)| Some(now.manifest.layers) != self.tried);
            return if is_replaced { Ok(()) } else { Err(snapshots::refusal(name, error)) };
        } else if self.options.cold || error.kind() != ErrorKind::Snapshot {
            return Err(error);
        } else if self.has_built {
            return Err(does_not_restore(error));
        }
        Ok(())
    }

    fn template(&mut self, kvm: &File, shape: Shape) -> Result<(PathBuf, Snapshot)> {
        let mut template = Template::find(self.store, shape, self.options);
        if self.tried.is_none()
            && let Ok(template) = &template
            && let Ok(snapshot) = Snapshot::open(&template.folder)
        {
            return Ok((template.folder.clone(), snapshot));
        }
        // Only a start without a usable template pays for a look at the installed package.
        if installed::adopt(self.store, self.options)? {
            template = Template::find(self.store, shape, self.options);
        }
        let template = template?;
        let _lock = template.lock()?;
        let snapshot = match Snapshot::open(&template.folder) {
            // Someone else has built it meanwhile.
            Ok(snapshot) if self.tried.as_ref() != Some(&snapshot.manifest.layers) => snapshot,
            _ => {
                template.build(kvm)?;
                self.has_built = true;
                Snapshot::open(&template.folder).map_err(|error| does_not_restore(error.into()))?
            }
        };
        Ok((template.folder, snapshot))
    }
}

fn does_not_restore(error: Error) -> Error {
    error.prefixed("the new template does not restore").with_remedy("use --cold")
}
