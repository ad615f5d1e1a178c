//! One sandbox that a client owns, running or paused.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::capacity::Lease;
use super::records::Record;
use super::samples::History;
use crate::lock;
use crate::running::RunningSandbox;

pub struct Slot {
    pub id: String,
    pub token: String,
    /// When it reaches the maximum lifetime.
    pub(super) lifetime_end: Option<i64>,
    /// Changes take turns on this lock. It has the sandbox's room, among the running or the saved, until it is removed.
    pub(super) turn: Mutex<Option<Lease>>,
    /// Locked only for a moment, so that the thread that serves connections can read it.
    state: Mutex<(Arc<Record>, Option<Arc<RunningSandbox>>)>,
    /// Whether a thread is seeing to its deadline.
    pub(super) is_tended: AtomicBool,
    pub(super) history: History,
}

/// A slot at one moment.
pub struct View {
    pub id: String,
    pub record: Arc<Record>,
    pub is_running: bool,
    lifetime_end: Option<i64>,
}

impl Slot {
    pub(super) fn new(
        id: String,
        record: Record,
        running: Option<Arc<RunningSandbox>>,
        lease: Lease,
        lifetime_end: Option<i64>,
    ) -> Arc<Self> {
        let (token, turn) = (record.token.clone(), Mutex::new(Some(lease)));
        Arc::new(Self {
            id,
            token,
            lifetime_end,
            turn,
            state: Mutex::new((record.into(), running)),
            is_tended: AtomicBool::new(false),
            history: History::default(),
        })
    }

    /// Present while it runs.
    pub fn running(&self) -> Option<Arc<RunningSandbox>> {
        lock(&self.state).1.clone()
    }

    pub fn record(&self) -> Arc<Record> {
        Arc::clone(&lock(&self.state).0)
    }

    pub fn view(&self) -> View {
        let (record, running) = &*lock(&self.state);
        View {
            id: self.id.clone(),
            record: Arc::clone(record),
            is_running: running.is_some(),
            lifetime_end: self.lifetime_end,
        }
    }

    pub(super) fn set(&self, record: impl Into<Arc<Record>>, running: Option<Arc<RunningSandbox>>) {
        let _earlier = std::mem::replace(&mut *lock(&self.state), (record.into(), running));
    }
}

impl View {
    /// When it is next paused or removed, in milliseconds since 1970.
    pub fn deadline(&self) -> Option<i64> {
        let wait = if self.is_running { Some(0) } else { self.record.retention };
        let own = wait.map(|seconds| self.record.end_at.saturating_add(i64::from(seconds) * 1000));
        own.into_iter().chain(self.lifetime_end).min()
    }
}
