//! What the clients' sandboxes use, as the host measures it.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use cinderbox_sandbox::{SandboxState, Stats};

use super::Fleet;
use crate::lock;

/// Several, so that a supervisor that does not answer hides no other.
const THREADS: usize = 8;
/// Half of what Prometheus gives a scrape by default.
const TIMEOUT: Duration = Duration::from_secs(5);

impl Fleet {
    /// Of those that run or are stopped, and answer in time. It takes no turn, so it never waits for a pause.
    pub fn stats(self: &Arc<Self>) -> Vec<Stats> {
        let (slots, began) = (self.slots(), Instant::now());
        let (threads, queue) = (slots.len().min(THREADS), Arc::new(Mutex::new(slots)));
        let (sender, receiver) = mpsc::channel();
        for _ in 0..threads {
            let (queue, sender) = (Arc::clone(&queue), sender.clone());
            // The others do the work of one that cannot start.
            let _ = self.spawn("stats", move |fleet| {
                for slot in std::iter::from_fn(|| lock(&queue).pop()) {
                    if let Ok(Some(sandbox)) = fleet.find(&slot.id)
                        && sender.send(sandbox.stats()).is_err()
                    {
                        return;
                    }
                }
            });
        }
        drop(sender);
        let answers = std::iter::from_fn(|| receiver.recv_timeout(TIMEOUT.saturating_sub(began.elapsed())).ok());
        let mut stats: Vec<_> =
            answers.filter(|it| matches!(it.state, SandboxState::Running | SandboxState::Stopped)).collect();
        stats.sort_by(|a, b| a.name.cmp(&b.name));
        stats
    }
}
