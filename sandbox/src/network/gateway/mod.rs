//! Joins one guest to the network: its questions to [`Egress`], and the host's published ports to its servers.
//!
//! Its thread and runtime start when the guest first knocks, or at once if a port is published.

mod connections;
mod meter;
mod notices;
mod ports;
mod questions;

use std::ffi::OsString;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use cinderbox_protocol::{Granted, TRUST_BUNDLE, TRUST_VARIABLES};
use tokio::sync::watch;

use self::meter::Meter;
pub use self::meter::Totals;
pub use self::ports::Published;
use crate::agent::{Dialler, Notice};
use crate::audit::{Event, Log, Text};
use crate::base::{Context, Result, lock, now, one_line};
use crate::network::egress::{Denial, Egress, Unreplaced};
use crate::store::Store;
use crate::types::{Grants, NetworkDenial, Port, Rule, Update};

/// How long what a guest has sent gets to leave it when its run ends, and then to leave the host.
pub const DRAIN_TIME: Duration = Duration::from_secs(1);

pub struct Gateway {
    store: Store,
    /// How long the guest may take to answer.
    timeout: Duration,
    state: Mutex<State>,
    log: Option<Arc<Log>>,
    notices: Mutex<notices::Notices>,
    /// That of a named sandbox, whose rules can be changed.
    name: Option<String>,
    published: watch::Sender<Vec<Published>>,
    meter: Arc<Meter>,
}

/// What a gateway takes over from that of the same sandbox before a stop.
#[derive(Default)]
pub struct Handover {
    pub published: Vec<Published>,
    pub totals: Totals,
}

#[derive(Default)]
struct State {
    /// With the host's ports as they were bound.
    grants: Grants,
    egress: Option<Arc<Egress>>,
    thread: Option<(JoinHandle<()>, watch::Sender<bool>)>,
    is_finished: bool,
}

impl Gateway {
    /// Binds the published ports.
    pub fn new(
        store: &Store,
        name: Option<&str>,
        grants: Grants,
        earlier: Handover,
        timeout: Duration,
        log: Option<Arc<Log>>,
    ) -> Result<Arc<Self>> {
        let mut state = State { grants, ..State::default() };
        let published = ports::bind(&state.grants.ports, &earlier.published)?;
        state.grants.ports = published.iter().map(|it| it.port).collect();
        if !state.grants.secrets.is_empty() {
            state.egress(store)?;
        }
        let (state, notices) = (Mutex::new(state), Mutex::default());
        let (name, published, meter) =
            (name.map(Into::into), watch::Sender::new(published), Meter::new(earlier.totals));
        Ok(Arc::new(Self { store: store.clone(), timeout, state, log, notices, name, published, meter }))
    }

    pub fn start(self: Arc<Self>, dialler: Dialler) {
        let mut state = lock(&self.state);
        if state.is_finished {
            return;
        }
        let stop = watch::Sender::new(false);
        let stopping = stop.clone();
        let gateway = Arc::clone(&self);
        let started = state.egress(&self.store).and_then(|egress| {
            let serve = move || questions::serve(&gateway, egress, dialler, stopping);
            std::thread::Builder::new().name("network".into()).spawn(serve).to("start a thread")
        });
        match started {
            Ok(thread) => state.thread = Some((thread, stop)),
            Err(error) => self.fail(&error.summary()),
        }
    }

    /// Passes on what the guest has sent already, ends every connection, and returns when the log has them all.
    pub fn finish(&self) {
        let mut state = lock(&self.state);
        state.is_finished = true;
        self.published.send_if_modified(|published| {
            published.clear();
            // Connections that are open get their time to drain.
            false
        });
        let Some((thread, stop)) = state.thread.take() else { return };
        drop(state);
        stop.send_replace(true);
        let _ = thread.join();
    }

    pub fn grants(&self) -> Grants {
        lock(&self.state).grants.clone()
    }

    pub fn ports(&self) -> Vec<Port> {
        lock(&self.state).grants.ports.clone()
    }

    /// What the guest is told as it wakes.
    pub fn granted(&self) -> Option<Granted> {
        let state = lock(&self.state);
        let ca_pem = state.egress.as_ref().and_then(|egress| egress.ca_pem());
        state.grants.wants_network().then(|| Granted { ca_pem: ca_pem.map(|pem| pem.as_bytes().to_vec().into()) })
    }

    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        lock(&self.state).egress.as_deref().map(variables).unwrap_or_default()
    }

    /// Nothing changes unless the log takes it.
    pub fn set_rules(&self, allow: Vec<Rule>) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(log) = &self.log {
            log.write(&Event::rules(&allow))?;
        }
        state.set_rules(allow);
        Ok(())
    }

    /// Nothing changes unless all of it can, and the log takes it. A new port needs a [`start`](Self::start).
    pub fn update(&self, update: &Update) -> Result<()> {
        let (mut state, bound) = (lock(&self.state), self.published());
        let allow = update.rules_after(&state.grants.allow)?;
        let published = ports::bind(&update.ports_after(&state.grants.ports)?, &bound)?;
        let ports: Vec<_> = published.iter().map(|it| it.port).collect();
        if let Some(log) = &self.log {
            log.write(&Event::update(&allow, &ports, update.ttl))?;
        }
        ports::close_others(&bound, &published);
        self.published.send_replace(published);
        state.set_rules(allow);
        state.grants.ports = ports;
        Ok(())
    }

    pub fn published(&self) -> Vec<Published> {
        self.published.borrow().clone()
    }

    /// Leaves new clients of the published ports waiting in the host's queue, or takes them again.
    pub fn hold_clients(&self, is_holding: bool) {
        self.meter.hold(is_holding);
        self.published.send_modify(|_| {});
    }

    /// How long it has had no connection.
    pub fn quiet_for(&self) -> Duration {
        self.meter.quiet_for()
    }

    pub fn totals(&self) -> Totals {
        self.meter.totals()
    }

    pub fn notice(&self, id: u64) -> Option<Notice> {
        lock(&self.notices).get(id)
    }

    /// `time` is since 1970.
    pub fn denials_since(&self, time: Duration) -> Vec<NetworkDenial> {
        lock(&self.notices).since(time)
    }

    /// The latest notices, one to a line.
    pub fn notices(&self) -> String {
        lock(&self.notices).text()
    }

    fn note(&self, event: impl FnOnce() -> Event) {
        if let Some(log) = &self.log {
            log.note(&event());
        }
    }

    /// Logs `denial`, and returns the id of its notice.
    fn deny(&self, denial: &Denial) -> u64 {
        self.note(|| denial.event());
        let mut notices = lock(&self.notices);
        notices.add_recent(now(), denial.redacted());
        notices.add(Notice { host: denial.target.to_string(), text: denial.advice(self.name.as_deref()) })
    }

    /// The same for a warning.
    fn warn(&self, unreplaced: &Unreplaced) -> u64 {
        self.note(|| unreplaced.event());
        let host = format!("{}@{}", unreplaced.variable, unreplaced.target);
        lock(&self.notices).add(Notice { host, text: unreplaced.to_string() })
    }

    fn fail(&self, cause: &str) {
        let text = format!("the sandbox has no network from now on: {}", one_line(cause));
        self.note(|| Event::Failure { message: Text::new(&text) });
        lock(&self.notices).add(Notice { host: String::new(), text });
    }
}

impl State {
    fn set_rules(&mut self, allow: Vec<Rule>) {
        if let Some(egress) = &self.egress {
            egress.set_rules(&allow);
        }
        self.grants.allow = allow;
    }

    fn egress(&mut self, store: &Store) -> Result<Arc<Egress>> {
        let egress = self.egress.take().map_or_else(|| Egress::new(store, &self.grants).map(Arc::new), Ok)?;
        Ok(Arc::clone(self.egress.insert(egress)))
    }
}

/// What every command gets for the secrets: their placeholders, and trust in the store's CA.
pub fn variables(egress: &Egress) -> Vec<(OsString, OsString)> {
    let trust = TRUST_VARIABLES.iter().filter(|_| egress.ca_pem().is_some());
    let placeholders = egress.placeholders().into_iter().map(|(name, value)| (name.into(), value.into()));
    trust.map(|name| (name.into(), TRUST_BUNDLE.into())).chain(placeholders).collect()
}
