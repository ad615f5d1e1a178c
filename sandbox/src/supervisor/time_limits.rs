//! The time limits of commands, which hold after their callers have gone. They stand still while the sandbox is stopped.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{STATUS_INTERVAL, Supervisor, spawn};
use crate::agent::Transport;
use crate::base::{Result, lock};

/// By each command's id in the guest.
pub struct TimeLimits {
    waiting: Vec<(u64, Instant)>,
    /// Those whose kill has begun. A stop may come first, and then has to store them.
    due: Vec<u64>,
}

impl TimeLimits {
    pub fn with_left(limits: &[(u64, Duration)]) -> Self {
        let waiting = limits.iter().filter_map(|&(id, left)| Some((id, Instant::now().checked_add(left)?)));
        Self { waiting: waiting.collect(), due: Vec::new() }
    }

    pub fn left(&self) -> Vec<(u64, Duration)> {
        let waiting = self.waiting.iter().map(|&(id, at)| (id, at.saturating_duration_since(Instant::now())));
        waiting.chain(self.due.iter().map(|&id| (id, Duration::ZERO))).collect()
    }

    fn remove(&mut self, id: u64) {
        self.waiting.retain(|(other, _)| *other != id);
    }
}

impl Supervisor {
    /// Kills the command `id` `after` a time, unless `client` sends a byte first. If it only hangs up, the limit stays.
    pub(super) fn limit_time(&self, id: u64, after: Duration, mut client: &UnixStream) -> Result<()> {
        if after.is_zero() {
            lock(&self.time_limits).due.push(id);
            return self.kill(id);
        }
        lock(&self.time_limits).waiting.extend(Instant::now().checked_add(after).map(|at| (id, at)));
        self.ring();
        if client.read_exact(&mut [0]).is_ok() {
            lock(&self.time_limits).remove(id);
        }
        Ok(())
    }

    /// Kills the commands whose time is up, and returns how long it is until the next one's.
    pub(super) fn enforce_time_limits(self: &Arc<Self>) -> Duration {
        let (mut limits, now) = (lock(&self.time_limits), Instant::now());
        let due: Vec<_> = limits.waiting.extract_if(.., |(_, at)| *at <= now).map(|(id, _)| id).collect();
        let (supervisor, ids) = (Arc::clone(self), due.clone());
        // A guest may take its time to confirm, and the sandbox's own end must not wait for that.
        if !due.is_empty() && spawn(move || ids.into_iter().for_each(|id| _ = supervisor.kill(id))).is_err() {
            limits.waiting.extend(due.into_iter().map(|id| (id, now + STATUS_INTERVAL)));
        } else {
            limits.due.extend(due);
        }
        limits.waiting.iter().map(|(_, at)| at.saturating_duration_since(now)).min().unwrap_or(Duration::MAX)
    }

    fn kill(&self, id: u64) -> Result<()> {
        // A guest that is paused for a save cannot confirm.
        let (guest, _turn) = self.guest_alone()?;
        guest.kill(id);
        lock(&self.time_limits).due.retain(|other| *other != id);
        Ok(())
    }
}
