//! The first release's way to pause: it saved the sandbox as a snapshot, and removed it.
//!
//! Its paused sandboxes are still resumed, and its supervisors know no other way. A pause saves and then removes, and
//! a resume starts and then removes. So after a crash, the snapshot counts only if the store has no living sandbox.

use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind, Grants, Result, Sandbox};

use super::records::Record;
use super::start::{Origin, Source, UNCLAIMED_TTL};
use super::{Fleet, error};

/// For a supervisor that has answered `stop_after` with `refusal`. Any cause but its age is passed on.
pub fn save_after(sandbox: &Sandbox, record: &Record, time: Duration, refusal: Error) -> Result<()> {
    if refusal.kind() != ErrorKind::Invalid || !refusal.message().contains("older than this request") {
        return Err(refusal);
    }
    sandbox.set_ttl(time, Some(&record.pause_snapshot))
}

impl Fleet {
    /// Like [`save_after`], but at once.
    pub(super) fn save_and_remove(&self, sandbox: &Sandbox, record: &Record, refusal: Error) -> Result<()> {
        save_after(sandbox, record, self.max_lifetime.limit(record, UNCLAIMED_TTL), refusal)?;
        self.records.sandboxes.put(sandbox.name(), record, true)?;
        self.remove_snapshot(&record.pause_snapshot)?;
        sandbox.save(&record.pause_snapshot)?;
        sandbox.remove()
    }

    /// The caller removes the snapshot.
    pub(super) fn restore(&self, id: &str, record: &Record, grants: Grants) -> error::Result<Sandbox> {
        let source = Source { origin: Origin::Snapshot(record.pause_snapshot.clone()), machine: record.machine };
        self.launch(id, &source, grants)
    }
}
