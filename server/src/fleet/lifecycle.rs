//! What happens to a sandbox once a client owns it.
//!
//! A pause saves and then removes, and a resume starts and then removes. So after a crash at any point, the sandbox
//! runs if the store has it, and otherwise is paused if the store has its snapshot.

use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use cinderbox_sandbox::{ErrorKind, Grants, Sandbox};
use serde_json::json;

use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::records::Record;
use super::start::{Origin, Source, UNCLAIMED_TTL};
use super::{Fleet, Network, Size, Slot, USUAL_TIMEOUT, View, missing};
use crate::running::RunningSandbox;
use crate::{lock, log};

/// A supervisor leaves a deadline to the server for this long.
const GRACE: Duration = Duration::from_secs(10);

pub type Turn<'a> = MutexGuard<'a, Option<Lease>>;

pub fn from_now(seconds: u32) -> i64 {
    log::now().saturating_add(i64::from(seconds) * 1000)
}

impl Fleet {
    /// Waits for other changes to `slot`, and catches up with what has happened to its guest meanwhile.
    pub(super) fn turn<'a>(&self, slot: &'a Slot) -> Result<Turn<'a>> {
        let (mut turn, record) = (lock(&slot.turn), slot.record());
        if let Some(running) = slot.running().filter(|running| !running.sandbox.is_running()) {
            if self.has_snapshot(&record.pause_snapshot) {
                running.sandbox.remove()?;
                self.mark_paused(slot, &mut turn, Record::clone(&record), self.saved.occupy(0));
            } else {
                self.remove(slot, &mut turn, &running.sandbox.info().reason.unwrap_or_default())?;
            }
        }
        if turn.is_some() { Ok(turn) } else { Err(missing(&slot.id)) }
    }

    pub fn inspect(&self, slot: &Slot) -> Result<View> {
        self.turn(slot).map(|_turn| slot.view())
    }

    pub fn kill(&self, slot: &Slot) -> Result<()> {
        self.remove(slot, &mut self.turn(slot)?, "killed")
    }

    pub fn pause(&self, slot: &Slot) -> Result<()> {
        let mut turn = self.turn(slot)?;
        let running = slot.running().ok_or_else(|| FleetError::Conflict("the sandbox is paused already".into()))?;
        self.save_and_remove(slot, &mut turn, running, self.room_to_save()?)
    }

    /// Resumes it or extends its life, and says whether it was paused.
    pub fn connect(&self, slot: &Slot, size: Size, timeout: u32) -> Result<(View, bool)> {
        let (mut turn, record) = (self.turn(slot)?, slot.record());
        size.check_is(record.machine)?;
        let was_paused = slot.running().is_none();
        if was_paused {
            self.resume(slot, &mut turn, timeout)?;
        } else {
            self.update(slot, Record { end_at: record.end_at.max(from_now(timeout)), ..Record::clone(&record) })?;
        }
        Ok((slot.view(), was_paused))
    }

    /// The sandbox, if it runs or a request to it may resume it.
    pub fn resume_for_traffic(&self, slot: &Slot) -> Result<Option<Arc<RunningSandbox>>> {
        let _working = self.work()?;
        let Ok(mut turn) = self.turn(slot) else { return Ok(None) };
        if slot.running().is_none() && slot.record().auto_resume {
            self.resume(slot, &mut turn, USUAL_TIMEOUT)?;
        }
        Ok(slot.running())
    }

    /// With `may_shorten` unset, a later deadline stays.
    pub fn set_timeout(&self, slot: &Slot, timeout: u32, may_shorten: bool) -> Result<()> {
        let (_turn, record) = (self.turn(slot)?, slot.record());
        slot.running().ok_or_else(|| FleetError::NotFound("the sandbox is paused; connect to it first".into()))?;
        let end_at = if may_shorten { from_now(timeout) } else { record.end_at.max(from_now(timeout)) };
        self.update(slot, Record { end_at, ..Record::clone(&record) })
    }

    pub fn set_retention(&self, slot: &Slot, retention: Option<u32>) -> Result<()> {
        let _turn = self.turn(slot)?;
        self.update(slot, Record { retention, ..Record::clone(&slot.record()) })
    }

    pub fn set_network(&self, slot: &Slot, network: Network) -> Result<()> {
        let (grants, _turn, earlier) = (self.ceiling.grants(&network)?, self.turn(slot)?, slot.record());
        let running =
            slot.running().ok_or_else(|| FleetError::Conflict("the sandbox is paused; connect to it first".into()))?;
        if !holds_only_secrets_of(&running.sandbox, &grants) {
            return Err(FleetError::Unsupported(
                "closing the host of one of the operator's secrets in a running sandbox".into(),
            ));
        }
        // The record comes first, because the next server applies it.
        self.update(slot, Record { network, ..Record::clone(&earlier) })?;
        let applied = running.sandbox.set_allowed(&grants.allow);
        Ok(applied.inspect_err(|_| drop(self.update(slot, Record::clone(&earlier))))?)
    }

    pub(super) fn update(&self, slot: &Slot, record: Record) -> Result<()> {
        let running = slot.running();
        match &running {
            Some(running) => self.commit(&running.sandbox, &record)?,
            None => self.records.sandboxes.put(&slot.id, &record, true)?,
        }
        slot.set(record, running);
        Ok(())
    }

    /// Stores the record of a running sandbox, and tells its supervisor the deadline.
    pub(super) fn commit(&self, sandbox: &Sandbox, record: &Record) -> Result<()> {
        let left = Duration::from_millis(record.end_at.saturating_sub(log::now()).try_into().unwrap_or(0));
        sandbox.set_ttl(left + GRACE, record.auto_pause.then_some(&record.pause_snapshot))?;
        Ok(self.records.sandboxes.put(sandbox.name(), record, false)?)
    }

    pub(super) fn room_to_save(&self) -> Result<Lease> {
        let full = || format!("this server keeps at most {} paused sandboxes and snapshots", self.saved.caps.guests);
        self.saved.reserve(1, 0).and_then(|mut leases| leases.pop()).ok_or_else(|| FleetError::Full(full()))
    }

    /// If this fails, the sandbox goes on.
    pub(super) fn save_and_remove(
        &self,
        slot: &Slot,
        turn: &mut Turn<'_>,
        running: Arc<RunningSandbox>,
        room: Lease,
    ) -> Result<()> {
        let (record, sandbox) = (slot.record(), &running.sandbox);
        // Work that was accepted after the save would be lost.
        slot.set(Arc::clone(&record), None);
        let saved = sandbox
            .set_ttl(UNCLAIMED_TTL, Some(&record.pause_snapshot))
            .and_then(|()| self.records.sandboxes.put(&slot.id, &*record, true))
            .and_then(|()| self.remove_snapshot(&record.pause_snapshot))
            .and_then(|()| sandbox.save(&record.pause_snapshot))
            .and_then(|()| sandbox.remove());
        if let Err(error) = saved {
            let _ = self.commit(sandbox, &record);
            slot.set(record, Some(running));
            return Err(error.into());
        }
        self.mark_paused(slot, turn, Record::clone(&record), room);
        Ok(())
    }

    fn mark_paused(&self, slot: &Slot, turn: &mut Turn<'_>, mut record: Record, room: Lease) {
        record.end_at = record.end_at.min(log::now());
        // The earlier record only keeps it a little longer.
        let _ = self.records.sandboxes.put(&slot.id, &record, true);
        slot.set(record, None);
        **turn = Some(room);
        log::info("paused", json!({ "sandbox": slot.id }));
    }

    fn resume(&self, slot: &Slot, turn: &mut Turn<'_>, timeout: u32) -> Result<()> {
        let mut record = Record::clone(&slot.record());
        self.ceiling.check(record.machine)?;
        let (grants, lease) = (self.ceiling.grants(&record.network)?, self.admit(1, record.machine.memory)?.remove(0));
        let source = Source { origin: Origin::Snapshot(record.pause_snapshot.clone()), machine: record.machine };
        let sandbox = self.launch(&slot.id, &source, grants)?;
        (record.started_at, record.end_at) = (log::now(), from_now(timeout));
        let committed = self.commit(&sandbox, &record).and_then(|()| Ok(self.remove_snapshot(&record.pause_snapshot)?));
        committed.inspect_err(|_| drop(sandbox.remove()))?;
        let running = self.running(sandbox, &record);
        slot.set(record, Some(running));
        **turn = Some(lease);
        log::info("resumed", json!({ "sandbox": slot.id }));
        Ok(())
    }

    pub(super) fn remove(&self, slot: &Slot, turn: &mut Turn<'_>, reason: &str) -> Result<()> {
        let record = slot.record();
        slot.running().map_or(Ok(()), |running| running.sandbox.remove())?;
        self.remove_snapshot(&record.pause_snapshot)?;
        self.records.sandboxes.remove(&slot.id);
        lock(&self.slots).remove(&slot.id);
        slot.set(record, None);
        **turn = None;
        log::info("removed", json!({ "sandbox": slot.id, "reason": reason }));
        Ok(())
    }

    /// A damaged one counts, so that a resume can say what is wrong with it.
    pub(super) fn has_snapshot(&self, name: &str) -> bool {
        !self.store.snapshot(name).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    pub(super) fn remove_snapshot(&self, name: &str) -> cinderbox_sandbox::Result<()> {
        self.store
            .remove_snapshot(name)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}

/// A running sandbox cannot give a secret back.
pub fn holds_only_secrets_of(sandbox: &Sandbox, grants: &Grants) -> bool {
    sandbox.info().grants.secrets.iter().all(|held| grants.secrets.iter().any(|secret| secret.to_string() == *held))
}
