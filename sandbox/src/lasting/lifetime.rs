//! Handing a sandbox that was started ahead to its user, and moving its end.

use std::time::{Duration, Instant};

use super::remote::PATIENCE;
use super::wire::Request;
use crate::store::check_name;
use crate::{Result, Sandbox, host};

/// When a supervisor removes its sandbox.
#[derive(Clone, Default)]
pub(super) struct Expiry {
    pub at: Option<Instant>,
    /// The snapshot to leave behind.
    pub save_as: Option<String>,
}

impl Expiry {
    pub fn after(ttl: Option<Duration>, save_as: Option<String>) -> Self {
        Self { at: ttl.and_then(|ttl| Instant::now().checked_add(ttl)), save_as }
    }

    pub fn left(&self) -> Duration {
        self.at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
    }

    /// In seconds since 1970.
    pub fn date(&self) -> Option<u64> {
        self.at.map(|_| host::now().saturating_add(self.left()).as_secs())
    }
}

impl Sandbox {
    /// Whether its supervisor lives. Unlike [`info`](Self::info), this wakes no process and never waits.
    pub fn is_running(&self) -> bool {
        self.remote.folder.is_occupied()
    }

    /// Removes the sandbox `ttl` from now, unless its time to live has run out already. With `save_as` it is first
    /// saved as that snapshot, if that can be done. Forks still get the time to live that it was created with.
    pub fn set_ttl(&self, ttl: Duration, save_as: Option<&str>) -> Result<()> {
        save_as.map(|name| check_name("snapshot", name)).transpose()?;
        self.remote.ask(&Request::Expire { ttl, save_as: save_as.map(Into::into) }, &[], Some(PATIENCE)).map(drop)
    }

    /// Sets the guest's clock and reseeds its kernel's generator, as a start does. It fails if the guest does not answer.
    pub fn refresh(&self) -> Result<()> {
        self.remote.ask(&Request::Wake, &[], Some(self.remote.patience.saturating_add(PATIENCE))).map(drop)
    }
}
