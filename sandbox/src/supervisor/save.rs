//! Saving the guest.

use std::path::Path;
use std::time::{Duration, Instant};

use cinderbox_protocol::Request;

use super::Supervisor;
use crate::base::{Context, Result, lock};
use crate::store::staging::Staging;
use crate::store::{link, snapshots};

/// How long the guest's processes get to stop for a save. The save is consistent even if they do not.
const FREEZE_DEADLINE_MS: u32 = 1000;

/// The latest time for which a save kept the guest from answering.
#[derive(Clone, Copy, Default)]
pub struct Pause {
    pub is_on: bool,
    pub length: Option<Duration>,
    ended: Option<Instant>,
}

impl Pause {
    pub fn ago(self) -> Option<Duration> {
        if self.is_on { Some(Duration::ZERO) } else { self.ended.map(|time| time.elapsed()) }
    }
}

impl Supervisor {
    pub(super) fn save_at_expiry(&self) -> Result<()> {
        let Some(name) = lock(&self.expiry).save_as.clone() else { return Ok(()) };
        let (target, staging) = (snapshots::vacancy(&self.store, &name)?, Staging::new(&self.store)?);
        self.save(&staging.path(), false)?;
        snapshots::publish(&staging, &target, &name)
    }

    /// Makes `target` a snapshot of the guest, which goes on running.
    pub(super) fn save(&self, target: &Path, copies_ahead: bool) -> Result<()> {
        let _turn = lock(&self.saving);
        let vm = &self.instance.vm;
        if copies_ahead {
            vm.copy_ahead(&self.folder.0)?;
        }
        let (began, agent) = (Instant::now(), self.instance.connect()?);
        // An agent that does not answer cannot hold the save up, nor spoil it.
        let grace = agent.grace();
        let mut agent = agent.undiagnosed().with_timeout(grace);
        lock(&self.pause).is_on = true;
        agent.is_answered(Request::Freeze { deadline_ms: FREEZE_DEADLINE_MS });
        let captured = vm.capture(&self.folder.0);
        agent.is_answered(Request::Thaw);
        *lock(&self.pause) = Pause { is_on: false, length: Some(began.elapsed()), ended: Some(Instant::now()) };
        self.resumed.notify_all();

        let mut manifest = vm.manifest(&self.folder.0, captured?)?;
        if self.instance.workspace.is_some() {
            manifest.guest.has_workspace = Some(true);
        }
        manifest.remove_unused_layers(&self.folder.0).on("clean", &self.folder.0)?;
        manifest.shared_files().try_for_each(|name| link(&self.folder.0, target, &name))?;
        manifest.write(target).on("write to", target)
    }
}
