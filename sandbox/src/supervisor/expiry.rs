//! When a running sandbox's time is up. The host's clock may be set meanwhile, so this keeps to the monotonic one.

use std::time::{Duration, Instant};

use super::wire::Expiry;

pub struct Deadline {
    at: Option<Instant>,
    expiry: Expiry,
}

impl Deadline {
    pub fn new(expiry: Expiry) -> Self {
        Self { at: expiry.at.and_then(|_| Instant::now().checked_add(expiry.left())), expiry }
    }

    pub fn left(&self) -> Duration {
        self.at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
    }

    pub fn expiry(&self) -> Expiry {
        self.expiry.clone()
    }
}
