//! Saving the guest.

use std::path::Path;
use std::time::Instant;

use cinderbox_protocol::Request;
use cinderbox_snapshot::{Manifest, read_manifest};

use super::Supervisor;
use crate::agent::Connection;
use crate::base::{Context, Result, lock};
use crate::instance::Instance;
use crate::store::staging::Staging;
use crate::store::{link, scratch, snapshots};

/// How long the guest's processes get to stop for a save. The save is consistent even if they do not.
const FREEZE_DEADLINE_MS: u32 = 1000;

impl Supervisor {
    pub(super) fn save_as(&self, name: &str) -> Result<()> {
        let (target, staging) = (snapshots::vacancy(&self.store, name)?, Staging::new(&self.store)?);
        self.save(&staging.path(), false)?;
        snapshots::publish(&staging, &target, name)
    }

    /// Makes `target` a snapshot of the guest, which goes on running.
    pub(super) fn save(&self, target: &Path, copies_ahead: bool) -> Result<()> {
        let (guest, _turn) = self.guest_alone()?;
        let (vm, folder) = (&guest.vm, &self.folder.0);
        guest.confirms(Request::ReleaseMemory);
        if copies_ahead {
            vm.copy_ahead(folder)?;
        }
        let began = Instant::now();
        lock(&self.state).pause.is_on = true;
        let captured = freeze(&guest).and_then(|mut agent| {
            let captured = vm.capture(folder);
            agent.is_answered(Request::Thaw);
            captured
        });
        self.end_pause(Some(began.elapsed()));
        let manifest = self.completed(vm.manifest(folder, captured?)?);
        self.folder.write_state(&manifest, false)?;
        scratch::remove_old(folder, 1)?;
        manifest.remove_unused_layers(folder).on("clean", folder)?;
        manifest.shared_files().try_for_each(|name| link(folder, target, &name))?;
        manifest.write(target).on("write to", target)
    }

    /// Adds what the guest's VM does not know.
    pub(super) fn completed(&self, mut manifest: Manifest) -> Manifest {
        // They are only a hint, and a guest that has booted has none.
        manifest.guest.working_sets = read_manifest(&self.folder.0).map(|it| it.guest.working_sets).unwrap_or_default();
        if self.record.terms.workspace.is_some() {
            manifest.guest.has_workspace = Some(true);
        }
        manifest
    }
}

/// Returns the connection on which to thaw. An agent that does not answer cannot hold a save up, nor spoil it.
pub fn freeze(instance: &Instance) -> Result<Connection> {
    let agent = instance.connect()?;
    let grace = agent.grace();
    let mut agent = agent.undiagnosed().with_timeout(grace);
    agent.is_answered(Request::Freeze { deadline_ms: FREEZE_DEADLINE_MS });
    Ok(agent)
}
