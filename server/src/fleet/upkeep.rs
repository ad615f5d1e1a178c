//! What happens without a request: taking over from the last server, and keeping deadlines.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind, SandboxState};
use serde_json::json;

use super::error::FleetError;
use super::records::Record;
use super::{Fleet, Slot};
use crate::{lock, log};

const TICK: Duration = Duration::from_millis(250);
/// In every so many ticks, the running sandboxes that have died or were stopped are found.
const TICKS_PER_ROLL_CALL: u64 = 8;
/// The same for the paused ones, which are more, and which only the operator can start or remove.
const TICKS_PER_FULL_ROLL_CALL: u64 = 5 * TICKS_PER_ROLL_CALL;
/// How many seconds more a sandbox gets that could not be paused or removed.
const RETRY_AFTER: u32 = 60;

impl Fleet {
    pub(super) fn recover(&self) -> cinderbox_sandbox::Result<()> {
        // A server that was killed during a save has left its layers.
        self.store.remove_unfinished();
        self.recover_snapshots()?;
        self.recover_templates()?;
        for (id, record) in self.records.sandboxes.load::<Option<Record>>()? {
            let sandbox = self.find(&id)?;
            if sandbox.as_ref().is_some_and(|it| it.info().state == SandboxState::Elsewhere) {
                let message = format!("the sandbox {id} belongs to a server on another host");
                let remedy = format!("serve the store there; if that host is gone, use `cinderbox rm --force {id}`");
                return Err(Error::new(ErrorKind::Invalid, message, remedy));
            }
            let Some(record) = record else {
                sandbox.map_or(Ok(()), |unclaimed| unclaimed.remove())?;
                self.records.sandboxes.remove(&id);
                continue;
            };
            // Its first turn finds out whether it runs.
            let lifetime_end = self.max_lifetime.end(&record);
            let slot = Slot::new(id.clone(), record, None, self.saved.occupy(0), lifetime_end);
            lock(&self.slots).insert(id, Arc::clone(&slot));
            match self.turn(&slot).map(drop) {
                Ok(()) => log::info("recovered", json!({ "sandbox": slot.id, "paused": slot.running().is_none() })),
                Err(FleetError::NotFound(_)) => {}
                Err(error) => {
                    log::warning("recovery_failed", json!({ "sandbox": slot.id, "message": error.to_string() }));
                }
            }
        }
        Ok(())
    }

    pub(super) fn keep_deadlines(self: &Arc<Self>) {
        for tick in (0..TICKS_PER_FULL_ROLL_CALL).cycle() {
            std::thread::sleep(TICK);
            for slot in self.slots() {
                self.sample_if_due(&slot);
                let is_called = tick == 0 || tick % TICKS_PER_ROLL_CALL == 0 && slot.running().is_some();
                // Each gets a thread, because a pause may take seconds.
                if (is_due(&slot) || is_called && self.has_changed(&slot))
                    && !slot.is_tended.swap(true, Ordering::SeqCst)
                {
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
            let ended = match slot.running().filter(|_| record.pauses_at_timeout()) {
                // The cap holds back new sandboxes that would pause, and not the work of those that exist.
                Some(running) => self.put_away(slot, &mut turn, running, self.saved.occupy(0)),
                None => self.remove(slot, &mut turn, "timed out"),
            };
            if let Err(error) = ended {
                log::warning("timeout_failed", json!({ "sandbox": slot.id, "message": error.to_string() }));
                let end_at = self.max_lifetime.end_of_timeout(&record, RETRY_AFTER);
                let record = Record { end_at, ..Record::clone(&record) };
                if let Some(running) = slot.running() {
                    let _ = self.commit(&running.sandbox, &record);
                }
                slot.set(record, slot.running());
            } else if turn.is_some()
                && record.auto_pause_drops_memory
                && let Err(error) = self.drop_memory(slot)
            {
                log::warning("memory_kept", json!({ "sandbox": slot.id, "message": error.to_string() }));
            }
        }
        slot.is_tended.store(false, Ordering::SeqCst);
    }
}

fn is_due(slot: &Slot) -> bool {
    slot.view().deadline().is_some_and(|deadline| deadline <= log::now())
}
