//! What happens without a request: taking over from the last server, and keeping deadlines.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind, SandboxState};
use serde_json::json;

use super::error::Result;
use super::lifecycle::{from_now, holds_only_secrets_of};
use super::records::Record;
use super::{Fleet, Slot};
use crate::{lock, log};

const TICK: Duration = Duration::from_millis(250);
/// In every so many ticks, the guests that have died are found.
const TICKS_PER_ROLL_CALL: u64 = 8;
/// How many seconds more a sandbox gets that could not be paused or removed.
const RETRY_AFTER: u32 = 60;

impl Fleet {
    pub(super) fn recover(&self) -> cinderbox_sandbox::Result<()> {
        // A server that was killed during a save has left its layers.
        self.store.remove_unfinished();
        self.recover_snapshots()?;
        for (id, record) in self.records.sandboxes.load::<Option<Record>>()? {
            let mut sandbox = self.store.sandbox(&id).ok();
            let state = sandbox.as_ref().map(|sandbox| sandbox.info().state);
            if state == Some(SandboxState::Elsewhere) {
                let message = format!("the sandbox {id} belongs to a server on another host");
                let remedy = format!("serve the store there; if that host is gone, use `cinderbox rm --force {id}`");
                return Err(Error::new(ErrorKind::Invalid, message, remedy));
            }
            if let Some(unwanted) = sandbox.take_if(|_| record.is_none() || state != Some(SandboxState::Running)) {
                unwanted.remove()?;
            }
            let slot = match (record, sandbox) {
                (Some(record), Some(sandbox)) => {
                    let (running, lease) =
                        (self.running(sandbox, &record), self.capacity.occupy(record.machine.memory));
                    Slot::new(id.clone(), record, Some(running), lease)
                }
                (Some(record), None) if self.has_snapshot(&record.pause_snapshot) => {
                    Slot::new(id.clone(), record, None, self.saved.occupy(0))
                }
                _ => {
                    self.records.sandboxes.remove(&id);
                    continue;
                }
            };
            lock(&self.slots).insert(id, Arc::clone(&slot));
            log::info("recovered", json!({ "sandbox": slot.id, "paused": slot.running().is_none() }));
            if let Err(error) = self.bring_under_ceiling(&slot) {
                log::warning("recovery_failed", json!({ "sandbox": slot.id, "message": error.to_string() }));
            }
        }
        Ok(())
    }

    /// The policy may have changed. A sandbox that cannot be given its new grants is paused, and resumes with them.
    fn bring_under_ceiling(&self, slot: &Slot) -> Result<()> {
        let (mut turn, record) = (self.turn(slot)?, slot.record());
        let Some(running) = slot.running() else { return Ok(()) };
        let (sandbox, grants) = (&running.sandbox, self.ceiling.grants(&record.network)?);
        if sandbox.set_allowed(&grants.allow).is_ok() && holds_only_secrets_of(sandbox, &grants) {
            self.commit(sandbox, &record)?;
            // The supervisor took the deadline, so it is not saving. A pause or a resume was cut short.
            return Ok(self.remove_snapshot(&record.pause_snapshot)?);
        }
        self.save_and_remove(slot, &mut turn, running, self.saved.occupy(0))
    }

    pub(super) fn keep_deadlines(self: &Arc<Self>) {
        for tick in (0..TICKS_PER_ROLL_CALL).cycle() {
            std::thread::sleep(TICK);
            for slot in self.slots() {
                let has_died = || tick == 0 && slot.running().is_some_and(|running| !running.sandbox.is_running());
                // Each gets a thread, because a pause may take seconds.
                if (is_due(&slot) || has_died()) && !slot.is_tended.swap(true, Ordering::SeqCst) {
                    let tended = Arc::clone(&slot);
                    if self.spawn("deadline", move |fleet| fleet.tend(&tended)).is_err() {
                        slot.is_tended.store(false, Ordering::SeqCst);
                    }
                }
            }
        }
    }

    fn tend(&self, slot: &Slot) {
        let Ok(_working) = self.work() else { return };
        if let Some(mut turn) = self.turn(slot).ok().filter(|_| is_due(slot)) {
            let record = slot.record();
            let ended = match slot.running().filter(|_| record.auto_pause) {
                // The cap holds back new sandboxes that would pause, and not the work of those that exist.
                Some(running) => self.save_and_remove(slot, &mut turn, running, self.saved.occupy(0)),
                None => self.remove(slot, &mut turn, "timed out"),
            };
            if let Err(error) = ended {
                log::warning("timeout_failed", json!({ "sandbox": slot.id, "message": error.to_string() }));
                let record = Record { end_at: from_now(RETRY_AFTER), ..Record::clone(&record) };
                if let Some(running) = slot.running() {
                    let _ = self.commit(&running.sandbox, &record);
                }
                slot.set(record, slot.running());
            }
        }
        slot.is_tended.store(false, Ordering::SeqCst);
    }
}

fn is_due(slot: &Slot) -> bool {
    slot.view().deadline().is_some_and(|deadline| deadline <= log::now())
}
