//! Saving the guest.

use std::path::Path;
use std::time::Instant;

use cinderbox_protocol::Request;

use super::Supervisor;
use crate::error::Context;
use crate::link::Link;
use crate::store::link;
use crate::{Result, lock, staging};

/// How long the guest's processes get to stop for a save. The save is consistent even if they do not.
const FREEZE_DEADLINE_MS: u32 = 1000;

impl Supervisor {
    pub(super) fn save_at_expiry(&self) -> Result<()> {
        let Some(name) = lock(&self.expiry).save_as.clone() else { return Ok(()) };
        let (target, staging) = (crate::snapshots::vacancy(&self.store, &name)?, staging::Staging::new(&self.store)?);
        self.save(&staging.path())?;
        crate::snapshots::publish(&staging, &target, &name)
    }

    /// Makes `target` a snapshot of the guest, which goes on running.
    pub(super) fn save(&self, target: &Path) -> Result<()> {
        let _turn = lock(&self.saving);
        let (began, mut agent) = (Instant::now(), self.vm.connect()?);
        // An agent that does not answer cannot hold the save up, nor spoil it.
        let mut tell = |request: Request| {
            agent.stream().deadline = Instant::now().checked_add(agent.grace);
            let _ = agent.ask(request);
        };
        tell(Request::Freeze { deadline_ms: FREEZE_DEADLINE_MS });
        let captured = self.vm.capture(&self.folder.0);
        tell(Request::Thaw);
        *lock(&self.last_pause) = Some(began.elapsed());

        let manifest = self.vm.manifest(&self.folder.0, captured?)?;
        manifest.remove_unused_layers(&self.folder.0).on("clean", &self.folder.0)?;
        manifest.shared_files().try_for_each(|name| link(&self.folder.0, target, &name))?;
        manifest.write(target).on("write to", target)
    }
}
