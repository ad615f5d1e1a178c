//! A sandbox at one instant, from which forks start and to which it can return.

use std::fmt;

use cinderbox_snapshot::Manifest;

use super::audited;
use super::create::Draft;
use super::wire::Terms;
use crate::command::path;
use crate::staging::Staging;
use crate::{Grants, Result, Sandbox, Store, host, workspace};

/// A sandbox as it was, with its settings and grants. Unlike a snapshot it has no name and is not synced to disk, and
/// it lasts only until it is dropped.
pub struct Checkpoint {
    store: Store,
    staging: Staging,
    manifest: Manifest,
    name: String,
    terms: Terms,
    grants: Grants,
    transient: bool,
}

impl Sandbox {
    /// Saves memory, processes and disk for [`Checkpoint::restore`]. The sandbox goes on.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let (baseline, staging) = (self.hold_workspace()?, self.capture()?);
        if baseline.is_some() {
            workspace::inherit(self.folder(), &staging.path())?;
        }
        Ok(Checkpoint {
            store: self.store.clone(),
            manifest: cinderbox_snapshot::read_manifest(&staging.path())?,
            staging,
            name: self.name().into(),
            terms: self.record.terms.clone(),
            grants: self.grants()?,
            transient: self.tie.is_some(),
        })
    }
}

impl Checkpoint {
    /// Starts the sandbox again from here, under its name and with its ports. Remove the one that has them first.
    pub fn restore(&self) -> Result<Sandbox> {
        self.start(&self.name, &self.grants, self.transient)
    }

    pub(super) fn fork(&self) -> Result<Sandbox> {
        let name = format!("{:.54}-{:.8}", self.name, host::random_name());
        self.start(&name, &Grants { ports: Vec::new(), ..self.grants.clone() }, false)
    }

    fn start(&self, name: &str, grants: &Grants, transient: bool) -> Result<Sandbox> {
        audited::starting(self.terms.audit.as_ref().map(path), name, |log| {
            let draft = Draft {
                store: &self.store,
                kvm: &host::open_kvm(true)?,
                name: name.into(),
                snapshot: None,
                parent: Some(self.name.clone()),
                terms: self.terms.clone(),
                grants: grants.clone(),
                console: false,
                transient,
                log,
            };
            draft.restore(&self.staging.path(), &self.manifest)
        })
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("sandbox", &self.name).finish_non_exhaustive()
    }
}
