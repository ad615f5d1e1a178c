//! Whether the supervisor has a guest, who is using it, and what it tells of that.

use std::ops::Deref;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Supervisor;
use super::wire::{Status, Stopped, Used};
use crate::base::{Error, Result, lock};
use crate::instance::Instance;
use crate::network::Published;
use crate::types::{Grants, GrantsInfo, Usage};
use crate::vm::usage;

pub struct State {
    pub phase: Phase,
    /// By the guests before this one.
    pub used: Used,
    pub pause: Pause,
    /// How many requests need the guest, and when the last one stopped needing it.
    pub users: usize,
    pub last_used: Instant,
    /// Why the sandbox has to end, whatever its phase.
    pub ending: Option<Error>,
    /// Why a client was last turned away before it reached a monitor.
    failure: Option<(Instant, Error)>,
}

#[derive(Clone)]
pub enum Phase {
    Running(Arc<Instance>),
    Idle(Arc<Dormant>),
    /// The supervisor is about to exit.
    Stopped,
}

/// What is kept of a sandbox that has stopped for being idle.
pub struct Dormant {
    pub stopped: Stopped,
    /// With the secrets' values.
    pub grants: Grants,
    pub published: Vec<Published>,
}

/// The latest time for which a save or a stop kept the guest from answering.
#[derive(Clone, Copy, Default)]
pub struct Pause {
    pub is_on: bool,
    pub length: Option<Duration>,
    pub ended: Option<Instant>,
}

/// The guest, which does not count as idle while this exists.
pub struct InUse<'a> {
    supervisor: &'a Supervisor,
    instance: Arc<Instance>,
}

impl State {
    pub fn new(instance: Arc<Instance>, used: Used) -> Self {
        let phase = Phase::Running(instance);
        Self { phase, used, pause: Pause::default(), users: 0, last_used: Instant::now(), ending: None, failure: None }
    }

    pub fn note_failure(&mut self, cause: Error) {
        self.failure = Some((Instant::now(), cause));
    }
}

impl Supervisor {
    pub(super) fn phase(&self) -> Phase {
        lock(&self.state).phase.clone()
    }

    /// For a look at the guest, if there is one. It does not keep that from stopping.
    pub(super) fn instance(&self) -> Option<Arc<Instance>> {
        if let Phase::Running(instance) = self.phase() { Some(instance) } else { None }
    }

    /// Waits for a pause to end, since a monitor that is saving reads no commands. An idle sandbox is started.
    pub(super) fn guest(&self) -> Result<InUse<'_>> {
        loop {
            let state = self.resumed.wait_while(lock(&self.state), |state| state.pause.is_on);
            match self.take(state.unwrap_or_else(PoisonError::into_inner)) {
                Some(guest) => return Ok(guest),
                None => self.start_again()?,
            }
        }
    }

    /// The same if it takes no time.
    pub(super) fn ready_guest(&self) -> Option<InUse<'_>> {
        self.take(lock(&self.state))
    }

    /// The guest and the turn, so that no other save or stop is under way.
    pub(super) fn guest_alone(&self) -> Result<(InUse<'_>, MutexGuard<'_, ()>)> {
        let (guest, turn) = (self.guest()?, lock(&self.turn));
        if self.instance().is_some() { Ok((guest, turn)) } else { Err(self.folder.was_stopped()) }
    }

    fn take(&self, mut state: MutexGuard<'_, State>) -> Option<InUse<'_>> {
        let Phase::Running(instance) = state.phase.clone() else { return None };
        (!state.pause.is_on).then(|| {
            state.users += 1;
            InUse { supervisor: self, instance }
        })
    }

    pub(super) fn end_pause(&self, length: Option<Duration>) {
        let pause = &mut lock(&self.state).pause;
        *pause = Pause { is_on: false, length: length.or(pause.length), ended: Some(Instant::now()) };
        self.resumed.notify_all();
    }

    /// Has the main thread look at everything again.
    pub(super) fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        if let Some(instance) = self.instance() {
            instance.vm.monitor.make_news();
        }
    }

    /// Over all of the sandbox's life, of which `instance` is the present guest.
    pub(super) fn used(&self, instance: &Instance, earlier: Used) -> Used {
        let now = instance.vm.monitor.usage().unwrap_or_default();
        let peak_memory_bytes = now.peak_memory_bytes.max(earlier.host.peak_memory_bytes);
        Used {
            host: Usage { cpu: earlier.host.cpu + now.cpu, peak_memory_bytes },
            network: instance.gateway.totals(),
            commands: instance.audit.as_ref().map_or(0, |audit| audit.command_count()),
        }
    }

    pub(super) fn status(&self) -> Status {
        let state = lock(&self.state);
        let (phase, earlier, pause, ending) = (state.phase.clone(), state.used, state.pause, state.ending.clone());
        let failure = state.failure.clone().filter(|(time, _)| time.elapsed() < Duration::from_secs(5));
        let connect_failure = failure.map(|(_, cause)| cause);
        drop(state);
        let (supervisor_pid, expires_at) =
            (std::process::id(), lock(&self.deadline).expiry().at.map(|at| at.as_secs()));
        let paused_ago = if pause.is_on { Some(Duration::ZERO) } else { pause.ended.map(|time| time.elapsed()) };
        let Phase::Running(instance) = phase else {
            return Status {
                supervisor_pid,
                expires_at,
                paused_ago,
                ending,
                connect_failure,
                ..self.folder.last_status()
            };
        };
        let (monitor, gateway, used) = (&instance.vm.monitor, &instance.gateway, self.used(&instance, earlier));
        // A stop ends the monitor only once this is no longer the phase.
        let ending = monitor.ending().filter(|_| self.instance().is_some_and(|now| Arc::ptr_eq(&now, &instance)));
        let (console, log) = monitor.logs();
        let memory = usage::memory(monitor.pid()).ok().flatten().filter(|_| ending.is_none());
        Status {
            supervisor_pid,
            monitor_pid: monitor.pid(),
            console,
            log,
            usage: Some((used.host.cpu, used.host.peak_memory_bytes)),
            last_pause: pause.length,
            paused_ago,
            connect_failure: monitor.connect_failure().or(connect_failure),
            ending,
            expires_at,
            jail: monitor.jail(),
            grants: Some(GrantsInfo::from(&gateway.grants())),
            denials: Some(gateway.notices()),
            network: Some(used.network),
            memory: memory.map(|memory| (memory.resident, memory.private)),
        }
    }
}

impl Deref for InUse<'_> {
    type Target = Arc<Instance>;

    fn deref(&self) -> &Arc<Instance> {
        &self.instance
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.supervisor.state);
        (state.users, state.last_used) = (state.users - 1, Instant::now());
    }
}
