//! What a client can do to a sandbox that it owns.

use std::sync::Arc;
use std::time::Duration;

use cinderbox_sandbox::Sandbox;
use serde_json::json;

use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::lifetime::time_until;
use super::pause::{PauseOptions, too_old_to_reboot};
use super::reconcile::{Turn, holds_only_secrets_of};
use super::records::Record;
use super::{Fleet, Network, Size, Slot, USUAL_TIMEOUT, View, pause_snapshots};
use crate::running::RunningSandbox;
use crate::{lock, log};

/// A supervisor leaves a deadline to the server for this long.
const GRACE: Duration = Duration::from_secs(10);

impl Fleet {
    pub fn inspect(&self, slot: &Slot) -> Result<View> {
        self.turn(slot).map(|_turn| slot.view())
    }

    pub fn kill(&self, slot: &Slot) -> Result<()> {
        let mut turn = match self.turn(slot) {
            // Catching up writes to the disk, and a full one must not prevent a removal.
            Err(FleetError::Library(_)) => lock(&slot.turn),
            other => other?,
        };
        self.remove(slot, &mut turn, "killed")
    }

    pub fn pause(&self, slot: &Slot, PauseOptions { keeps_memory, is_strict }: PauseOptions) -> Result<()> {
        let mut turn = self.turn(slot)?;
        let running = slot.running().ok_or_else(|| FleetError::Conflict("the sandbox is paused already".into()))?;
        // Only the agent can bring the disk up to date.
        if is_strict || !keeps_memory {
            let silent = |_| FleetError::Unavailable("the guest does not answer, so the sandbox was not paused".into());
            let is_old = running.sandbox.guest_usage().map_err(silent)?.is_none();
            if is_old && !keeps_memory {
                return Err(too_old_to_reboot());
            }
        }
        self.put_away(slot, &mut turn, running, self.room_to_save()?)?;
        if keeps_memory { Ok(()) } else { self.drop_memory(slot) }
    }

    /// Resumes it, with a boot if it `reboots`, or extends its life. Says whether it was paused.
    pub fn connect(&self, slot: &Slot, size: Size, timeout: u32, reboots: bool) -> Result<(View, bool)> {
        let (mut turn, record) = (self.turn(slot)?, slot.record());
        size.check_is(record.machine)?;
        let was_paused = slot.running().is_none();
        if was_paused {
            self.resume(slot, &mut turn, timeout, reboots)?;
        } else {
            self.move_end(slot, timeout, false)?;
        }
        Ok((slot.view(), was_paused))
    }

    /// The sandbox, if it runs or a request to it may resume it.
    pub fn resume_for_traffic(&self, slot: &Slot) -> Result<Option<Arc<RunningSandbox>>> {
        let _working = self.work()?;
        let Ok(mut turn) = self.turn(slot) else { return Ok(None) };
        // Whatever the request was meant for has not outlasted a boot.
        if slot.running().is_none() && slot.record().auto_resume && !slot.record().is_disk_only {
            self.resume(slot, &mut turn, USUAL_TIMEOUT, false)?;
        }
        Ok(slot.running())
    }

    /// With `may_shorten` unset, a later deadline stays.
    pub fn set_timeout(&self, slot: &Slot, timeout: u32, may_shorten: bool) -> Result<()> {
        let _turn = self.turn(slot)?;
        slot.running().ok_or_else(|| FleetError::NotFound("the sandbox is paused; connect to it first".into()))?;
        self.move_end(slot, timeout, may_shorten)
    }

    fn move_end(&self, slot: &Slot, timeout: u32, may_shorten: bool) -> Result<()> {
        let record = slot.record();
        let wanted = self.max_lifetime.end_of_timeout(&record, timeout);
        let end_at = if may_shorten { wanted } else { record.end_at.max(wanted) };
        self.update(slot, Record { end_at, was_paused: false, ..Record::clone(&record) })
    }

    pub fn set_retention(&self, slot: &Slot, retention: Option<u32>) -> Result<()> {
        let _turn = self.turn(slot)?;
        self.update(slot, Record { retention, ..Record::clone(&slot.record()) })
    }

    pub fn set_network(&self, slot: &Slot, network: Network, closes_ports: bool) -> Result<()> {
        let (grants, _turn, earlier) = (self.ceiling.grants(&network)?, self.turn(slot)?, slot.record());
        let running =
            slot.running().ok_or_else(|| FleetError::Conflict("the sandbox is paused; connect to it first".into()))?;
        if !holds_only_secrets_of(&running.sandbox.info(), &grants) {
            return Err(FleetError::Unsupported(
                "closing the host of one of the operator's secrets in a running sandbox".into(),
            ));
        }
        // The record comes first, because the next server applies it.
        let mut record = Record { network, ..Record::clone(&earlier) };
        record.ingress.is_public &= !closes_ports;
        self.update(slot, record)?;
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
        let uncapped = time_until(record.end_at) + GRACE;
        let time = self.max_lifetime.limit(record, uncapped);
        if record.pauses_at_timeout() && time == uncapped {
            sandbox.stop_after(time).or_else(|error| pause_snapshots::save_after(sandbox, record, time, error))?;
        } else {
            sandbox.set_ttl(time, None)?;
        }
        Ok(self.records.sandboxes.put(sandbox.name(), record, false)?)
    }

    pub(super) fn room_to_save(&self) -> Result<Lease> {
        let full = || format!("this server keeps at most {} paused sandboxes and snapshots", self.saved.caps.guests);
        self.saved.reserve(1, 0).and_then(|mut leases| leases.pop()).ok_or_else(|| FleetError::Full(full()))
    }

    pub(super) fn remove(&self, slot: &Slot, turn: &mut Turn<'_>, reason: &str) -> Result<()> {
        let record = slot.record();
        let sandbox = match slot.running() {
            Some(running) => Some(running.sandbox.clone()),
            None => self.find(&slot.id)?,
        };
        sandbox.map_or(Ok(()), |sandbox| sandbox.remove())?;
        self.remove_snapshot(&record.pause_snapshot)?;
        self.records.sandboxes.remove(&slot.id);
        lock(&self.slots).remove(&slot.id);
        slot.set(record, None);
        **turn = None;
        log::info("removed", json!({ "sandbox": slot.id, "reason": reason }));
        Ok(())
    }
}
