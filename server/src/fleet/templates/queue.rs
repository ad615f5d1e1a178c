//! The builds that run or wait for their turn, and the logs of the latest.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use cinderbox_sandbox::steps::Cancellation;

use super::BuildLog;
use crate::fleet::error::{FleetError, Result};
use crate::lock;

/// Each has a thread.
const MAX_QUEUED: usize = 100;
const MAX_LOGS: usize = 2 * MAX_QUEUED;

pub struct Queue {
    max_running: usize,
    max_time: Duration,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// Both lists have the oldest first.
#[derive(Default)]
struct State {
    members: Vec<Member>,
    logs: VecDeque<(String, Arc<BuildLog>)>,
}

struct Member {
    template: String,
    build: String,
    cancellation: Cancellation,
    started: Option<Instant>,
}

/// A build leaves the queue when this is dropped.
pub struct Place {
    shared: Arc<Shared>,
    template: String,
    build: String,
    pub cancellation: Cancellation,
    pub log: Arc<BuildLog>,
}

impl Queue {
    pub fn new(max_running: usize, max_time: Duration) -> Self {
        Self { max_running, max_time, shared: Arc::default() }
    }

    pub fn check_open(&self) -> Result<()> {
        match self.max_running {
            0 => Err(FleetError::Unsupported("building a template on a server with --max-builds 0".into())),
            _ => Ok(()),
        }
    }

    pub fn join(&self, template: &str, build: &str) -> Result<Place> {
        let State { members, logs } = &mut *lock(&self.shared.state);
        if members.len() >= MAX_QUEUED {
            // Harbor waits and tries again if it finds the words "maximum number of concurrent".
            let message = format!("this server has its maximum number of concurrent builds, {MAX_QUEUED}; try later");
            return Err(FleetError::Full(message));
        }
        if logs.len() >= MAX_LOGS {
            let finished = logs.iter().position(|(id, _)| members.iter().all(|member| member.build != *id));
            finished.and_then(|index| logs.remove(index));
        }
        let (template, build) = (template.to_owned(), build.to_owned());
        let (cancellation, log) = (Cancellation::default(), Arc::<BuildLog>::default());
        logs.push_back((build.clone(), Arc::clone(&log)));
        let (started, shared) = (None, Arc::clone(&self.shared));
        members.push(Member {
            template: template.clone(),
            build: build.clone(),
            cancellation: cancellation.clone(),
            started,
        });
        Ok(Place { shared, template, build, cancellation, log })
    }

    /// Returns when the build may run, or is cancelled. Those of one template run one after another, so that the
    /// later ones find the steps in the cache, and the last one gets the tags.
    pub fn wait_for_turn(&self, place: &Place) {
        let must_wait = |state: &mut State| {
            let mut earlier = state.members.iter().take_while(|member| member.build != place.build);
            let running = state.members.iter().filter(|member| member.started.is_some()).count();
            place.cancellation.reason().is_none()
                && (running >= self.max_running || earlier.any(|member| member.template == place.template))
        };
        let mut state = lock(&self.shared.state);
        if must_wait(&mut state) {
            place.log.info("waiting for other builds to finish");
        }
        let mut state = self.shared.changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
        let own = state.members.iter_mut().filter(|member| member.build == place.build);
        own.for_each(|member| member.started = Some(Instant::now()));
    }

    pub fn log(&self, build: &str) -> Option<Arc<BuildLog>> {
        lock(&self.shared.state).logs.iter().find(|(id, _)| id == build).map(|(_, log)| Arc::clone(log))
    }

    pub fn cancel_all_of(&self, template: &str, reason: &str) {
        self.cancel(|member| member.template == template, reason);
    }

    pub fn cancel_overdue(&self) {
        let reason = format!("the build took over {:?}, which is this server's --max-build-time", self.max_time);
        self.cancel(|member| member.started.is_some_and(|time| time.elapsed() > self.max_time), &reason);
    }

    fn cancel(&self, is_meant: impl Fn(&Member) -> bool, reason: &str) {
        let state = lock(&self.shared.state);
        state.members.iter().filter(|member| is_meant(member)).for_each(|member| member.cancellation.cancel(reason));
        self.shared.changed.notify_all();
    }
}

impl Place {
    /// Its id.
    pub fn template(&self) -> &str {
        &self.template
    }

    /// Fails if the build is cancelled.
    pub fn check(&self) -> Result<()> {
        self.cancellation.reason().map_or(Ok(()), |reason| Err(FleetError::Conflict(reason)))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.shared.state).members.retain(|member| member.build != self.build);
        self.shared.changed.notify_all();
    }
}
