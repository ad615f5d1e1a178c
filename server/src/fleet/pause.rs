//! Pausing and resuming, which are the library's stop and start.
//!
//! Each takes effect at one moment, so after a crash at any point the sandbox either runs or is stopped. Around both,
//! its supervisor has a time at which to stop it, and none at which to remove it.

use std::sync::Arc;

use cinderbox_sandbox::{Grants, Sandbox};
use serde_json::json;

use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::reconcile::Turn;
use super::records::Record;
use super::start::UNCLAIMED_TTL;
use super::{Fleet, Slot};
use crate::log;
use crate::running::RunningSandbox;

pub struct PauseOptions {
    pub keeps_memory: bool,
    /// A guest that does not answer is not paused.
    pub is_strict: bool,
}

impl Fleet {
    /// If this fails, the sandbox goes on.
    pub(super) fn put_away(
        &self,
        slot: &Slot,
        turn: &mut Turn<'_>,
        running: Arc<RunningSandbox>,
        room: Lease,
    ) -> Result<()> {
        let record = slot.record();
        // Work that was accepted after the save would be lost.
        slot.set(Arc::clone(&record), None);
        running.envd.pausing.set(true);
        if let Err(error) = self.stop_sandbox(&running.sandbox, &record) {
            running.envd.pausing.set(false);
            let _ = self.commit(&running.sandbox, &record);
            slot.set(record, Some(running));
            return Err(error.into());
        }
        self.mark_paused(slot, turn, room);
        Ok(())
    }

    pub(super) fn mark_paused(&self, slot: &Slot, turn: &mut Turn<'_>, room: Lease) {
        let mut record = Record::clone(&slot.record());
        (record.end_at, record.was_paused) = (record.end_at.min(log::now()), true);
        // If the earlier record stays, the next server comes here again.
        let _ = self.records.sandboxes.put(&slot.id, &record, true);
        slot.set(record, None);
        **turn = Some(room);
        log::info("paused", json!({ "sandbox": slot.id }));
    }

    /// For a paused sandbox. If this fails, it stays paused as it was.
    pub(super) fn drop_memory(&self, slot: &Slot) -> Result<()> {
        let (stopped, earlier) = (self.find(&slot.id)?.ok_or_else(too_old_to_reboot)?, Record::clone(&slot.record()));
        self.update(slot, Record { is_disk_only: true, ..earlier.clone() })?;
        Ok(stopped.drop_memory().inspect_err(|_| drop(self.update(slot, earlier)))?)
    }

    /// If this fails, the sandbox stays paused.
    pub(super) fn resume(&self, slot: &Slot, turn: &mut Turn<'_>, timeout: u32, reboots: bool) -> Result<()> {
        let paused = slot.record();
        self.ceiling.check(paused.machine)?;
        let (grants, lease) = (self.ceiling.grants(&paused.network)?, self.admit(1, paused.machine.memory)?.remove(0));
        if reboots || paused.is_disk_only {
            self.drop_memory(slot)?;
        }
        let sandbox = match self.find(&slot.id)? {
            Some(stopped) => self.start_sandbox(&stopped, &paused, grants)?,
            None => self.restore(&slot.id, &paused, grants)?,
        };
        let record = Record {
            created_at: Some(paused.created_at()),
            started_at: log::now(),
            end_at: self.max_lifetime.end_of_timeout(&paused, timeout),
            was_paused: false,
            is_disk_only: false,
            ..Record::clone(&paused)
        };
        let committed = self.commit(&sandbox, &record).and_then(|()| Ok(self.remove_snapshot(&record.pause_snapshot)?));
        committed.inspect_err(|_| drop(self.stop_sandbox(&sandbox, &slot.record())))?;
        let running = self.running(sandbox, &record);
        slot.set(record, Some(running));
        **turn = Some(lease);
        log::info("resumed", json!({ "sandbox": slot.id }));
        Ok(())
    }

    /// Takes its time to live away. Whenever it runs from now on, it soon stops unless it gets another deadline.
    pub(super) fn keep_stopped(&self, sandbox: &Sandbox, record: &Record) -> cinderbox_sandbox::Result<()> {
        sandbox.stop_after(self.max_lifetime.limit(record, UNCLAIMED_TTL))
    }

    fn stop_sandbox(&self, sandbox: &Sandbox, record: &Record) -> cinderbox_sandbox::Result<()> {
        if let Err(refusal) = self.keep_stopped(sandbox, record) {
            return self.save_and_remove(sandbox, record, refusal);
        }
        let stored = self.records.sandboxes.put(sandbox.name(), record, true);
        stored.and_then(|()| sandbox.stop())
    }

    fn start_sandbox(&self, stopped: &Sandbox, record: &Record, grants: Grants) -> Result<Sandbox> {
        if self.ceiling.0.cpu_time.is_some_and(|limit| stopped.stats().cpu >= limit) {
            return Err(FleetError::Conflict("the sandbox has used all the CPU time that this server allows".into()));
        }
        // It may have stopped with a shorter time than the start takes.
        self.keep_stopped(stopped, record)?;
        if stopped.is_running() {
            // Someone else's start was under way, perhaps with other grants.
            stopped.stop()?;
        }
        Ok(stopped.start_with(&self.options_with(grants))?)
    }
}

pub(super) fn too_old_to_reboot() -> FleetError {
    FleetError::Unsupported("dropping the memory of a sandbox whose agent is from an earlier release".into())
}
