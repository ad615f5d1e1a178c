//! Bringing a slot in line with the store, which alone says whether a sandbox runs or is paused.
//!
//! They differ after a restart of the server, when a guest dies, and when the operator stops, starts or removes it.

use std::sync::MutexGuard;

use cinderbox_sandbox::{ErrorKind, Grants, Sandbox, SandboxInfo, SandboxState};
use serde_json::json;

use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::records::Record;
use super::{Fleet, Slot, USUAL_TIMEOUT, missing};
use crate::{lock, log};

pub type Turn<'a> = MutexGuard<'a, Option<Lease>>;

impl Fleet {
    /// Waits for other changes to `slot`, and catches up with what has happened to its sandbox meanwhile.
    pub(super) fn turn<'a>(&self, slot: &'a Slot) -> Result<Turn<'a>> {
        let mut turn = lock(&slot.turn);
        if turn.is_some() {
            self.reconcile(slot, &mut turn)?;
        }
        if turn.is_some() { Ok(turn) } else { Err(missing(&slot.id)) }
    }

    /// Whether its turn would find a change. This asks no other process.
    pub(super) fn has_changed(&self, slot: &Slot) -> bool {
        if let Some(running) = slot.running() {
            return !running.sandbox.is_running();
        }
        match self.find(&slot.id) {
            Ok(Some(sandbox)) => sandbox.is_running(),
            Ok(None) => !self.has_snapshot(&slot.record().pause_snapshot),
            Err(_) => false,
        }
    }

    pub(super) fn find(&self, id: &str) -> cinderbox_sandbox::Result<Option<Sandbox>> {
        match self.store.sandbox(id) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => Ok(None),
            other => other.map(Some),
        }
    }

    fn reconcile(&self, slot: &Slot, turn: &mut Turn<'_>) -> Result<()> {
        if slot.lifetime_end.is_some_and(|end| end <= log::now()) {
            return self.remove(slot, turn, "reached the maximum lifetime");
        }
        if slot.running().is_some_and(|running| running.sandbox.is_running()) {
            return Ok(());
        }
        let mut reason = "it is no longer in the store".into();
        if let Some(sandbox) = self.find(&slot.id)? {
            let info = sandbox.info();
            match info.state {
                SandboxState::Running => return self.adopt(slot, turn, sandbox),
                SandboxState::Stopped if is_known_paused(slot) && info.expires_at.is_none() => return Ok(()),
                SandboxState::Stopped => return self.adopt_stopped(slot, turn, &sandbox),
                SandboxState::Elsewhere => {
                    return Err(FleetError::Conflict("the operator has started the sandbox on another host".into()));
                }
                _ => sandbox.remove()?,
            }
            reason = info.reason.unwrap_or(reason);
        }
        if !self.has_snapshot(&slot.record().pause_snapshot) {
            return self.remove(slot, turn, &reason);
        }
        if !is_known_paused(slot) {
            self.mark_paused(slot, turn, self.saved.occupy(0));
        }
        Ok(())
    }

    /// Takes charge of a running sandbox that this server did not start, perhaps under another policy.
    /// If it cannot be given today's grants, it is paused, and resumes with them.
    fn adopt(&self, slot: &Slot, turn: &mut Turn<'_>, sandbox: Sandbox) -> Result<()> {
        let mut record = Record { is_disk_only: false, ..Record::clone(&slot.record()) };
        if record.was_paused {
            record.end_at = self.max_lifetime.end_of_timeout(&record, USUAL_TIMEOUT);
        }
        record.end_at = record.end_at.min(slot.lifetime_end.unwrap_or(i64::MAX));
        let running = self.running(sandbox, &record);
        slot.set(record.clone(), Some(running.clone()));
        **turn = Some(self.capacity.occupy(record.machine.memory));
        log::info("adopted", json!({ "sandbox": slot.id }));

        let (sandbox, grants) = (&running.sandbox, self.ceiling.grants(&record.network)?);
        // This also waits for a stop that is under way.
        let is_allowed = sandbox.set_allowed(&grants.allow).is_ok();
        let info = sandbox.info();
        if info.state == SandboxState::Stopped {
            return self.adopt_stopped(slot, turn, sandbox);
        }
        if is_allowed && holds_only_secrets_of(&info, &grants) && (self.ceiling.0.sudo || !sandbox.has_sudo()) {
            self.commit(sandbox, &record)?;
            // The supervisor took the deadline, so it is not saving. A pause or a resume was cut short.
            return Ok(self.remove_snapshot(&record.pause_snapshot)?);
        }
        self.put_away(slot, turn, running, self.saved.occupy(0))
    }

    fn adopt_stopped(&self, slot: &Slot, turn: &mut Turn<'_>, sandbox: &Sandbox) -> Result<()> {
        let record = slot.record();
        self.keep_stopped(sandbox, &record)?;
        self.remove_snapshot(&record.pause_snapshot)?;
        self.mark_paused(slot, turn, self.saved.occupy(0));
        Ok(())
    }
}

fn is_known_paused(slot: &Slot) -> bool {
    slot.running().is_none() && slot.record().was_paused
}

/// A running sandbox cannot give a secret back.
pub fn holds_only_secrets_of(info: &SandboxInfo, grants: &Grants) -> bool {
    info.grants.secrets.iter().all(|held| grants.secrets.iter().any(|secret| secret.to_string() == *held))
}
