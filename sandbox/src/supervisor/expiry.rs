//! When a supervisor removes its sandbox.

use std::time::{Duration, Instant};

use crate::base::now;

#[derive(Clone, Default)]
pub struct Expiry {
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
        self.at.map(|_| now().saturating_add(self.left()).as_secs())
    }
}
