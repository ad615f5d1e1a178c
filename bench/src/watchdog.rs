//! Turns a guest that hangs into a failure. A command that has started has no deadline of its own, since a time limit
//! would add a thread to every sample.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cinderbox_sandbox::Result;

use crate::family::Family;
use crate::{failure, workload};

pub struct Watchdog {
    deadlines: mpsc::Sender<Duration>,
    /// The time that was overrun.
    overrun: Arc<OnceLock<Duration>>,
}

impl Watchdog {
    pub fn start(family: &Family) -> Result<Self> {
        let ((deadlines, extensions), overrun) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let (verdict, kill_children) = (Arc::clone(&overrun), family.killer());
        workload::spawn(move || {
            let mut limit = Duration::MAX;
            loop {
                match extensions.recv_timeout(limit) {
                    Ok(next) => limit = next,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        let _ = verdict.set(limit);
                        kill_children();
                    }
                }
            }
        })?;
        Ok(Self { deadlines, overrun })
    }

    /// Unless this is called again within `limit`, every child is killed, which ends any wait for one.
    pub fn allow(&self, limit: Duration) {
        let _ = self.deadlines.send(limit);
    }

    pub fn check(&self, group: &str) -> Result<()> {
        let Some(limit) = self.overrun.get() else { return Ok(()) };
        let remedy = "an emulated host does this now and then: measure the remaining rows with --only";
        Err(failure(format!("a guest hung for {limit:?} in the row {group}"), remedy))
    }
}
