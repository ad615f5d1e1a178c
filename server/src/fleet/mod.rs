//! The sandboxes and snapshots that this server owns. Everything here may block.
//!
//! Each sandbox has a time to live in its own supervisor too, so none depends on the server to end.

mod capacity;
mod ceiling;
mod error;
mod interpreter;
mod lifecycle;
mod lifetime;
mod pause;
mod pause_snapshots;
mod pool;
mod reconcile;
pub mod records;
mod samples;
mod slot;
mod snapshots;
mod start;
mod stats;
pub mod templates;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use cinderbox_sandbox::{Error, ErrorKind, Options, Store};

use self::capacity::{Capacity, Load};
use self::ceiling::Ceiling;
pub use self::ceiling::{Network, Size};
pub use self::error::FleetError;
use self::error::Result;
use self::lifetime::MaxLifetime;
pub use self::pause::PauseOptions;
use self::pool::Pools;
use self::records::Records;
pub use self::samples::Sample;
pub use self::slot::{Slot, View};
use self::snapshots::Snapshot;
use self::templates::Templates;
use crate::{Config, lock};

/// How many seconds a sandbox lives unless its client says otherwise.
pub const USUAL_TIMEOUT: u32 = 300;

pub struct Fleet {
    store: Store,
    options: Options,
    ceiling: Ceiling,
    max_lifetime: MaxLifetime,
    records: Records,
    /// For guests that run.
    capacity: Capacity,
    /// For those on disk.
    saved: Capacity,
    pools: Pools,
    templates: Templates,
    slots: Mutex<BTreeMap<String, Arc<Slot>>>,
    /// By their names in the store.
    snapshots: Mutex<BTreeMap<String, Snapshot>>,
    /// The idempotency keys of the requests that are under way.
    pending_keys: Mutex<BTreeSet<String>>,
    /// Every change holds this for reading, so that a stop can wait for them all.
    stopped: RwLock<bool>,
}

pub struct Census {
    pub running: usize,
    pub paused: usize,
    pub snapshots: usize,
    pub ready: Vec<(String, usize)>,
    pub claims: u64,
    pub misses: u64,
    pub used: Load,
    pub caps: Load,
}

impl Fleet {
    /// Takes the store, and checks `config` against it.
    pub fn open(store: &Store, config: &Config) -> cinderbox_sandbox::Result<Arc<Self>> {
        let host = rustix::system::sysinfo();
        let memory = config.max_memory.unwrap_or(host.totalram.saturating_mul(host.mem_unit.into()));
        let (ceiling, records) = (Ceiling::new(&config.policy)?, Records::open(store)?);
        let mut fleet = Self {
            store: store.clone(),
            options: config.options.clone(),
            ceiling,
            max_lifetime: MaxLifetime(config.max_lifetime),
            templates: Templates::open(&records.folder, config)?,
            records,
            capacity: Capacity::new(Load { guests: config.max_sandboxes, memory }),
            saved: Capacity::new(Load { guests: config.max_saved, memory: 0 }),
            pools: Pools::default(),
            slots: Mutex::default(),
            snapshots: Mutex::default(),
            pending_keys: Mutex::default(),
            stopped: RwLock::default(),
        };
        fleet.pools = fleet.plan_pools(&config.pools)?;
        Ok(Arc::new(fleet))
    }

    pub fn folder(&self) -> &Path {
        &self.records.folder
    }

    /// Finds what the last server left, fills the pools, and starts the threads that keep them and the deadlines.
    pub fn start(self: &Arc<Self>) -> cinderbox_sandbox::Result<()> {
        let Ok(working) = self.work() else { return Ok(()) };
        self.recover()?;
        drop(working);
        self.spawn("deadlines", Self::keep_deadlines)?;
        self.spawn("templates", |fleet| fleet.keep_templates())?;
        while self.refill_one().map_err(|error| Error::new(ErrorKind::Host, error, ""))? {}
        self.spawn("pools", |fleet| fleet.keep_pools())
    }

    /// Waits for the changes that are under way, refuses later ones, and removes the pools' sandboxes.
    pub fn stop(&self) {
        *self.stopped.write().unwrap_or_else(PoisonError::into_inner) = true;
        while self.evict() {}
        self.save_templates();
    }

    /// Hold the result while changing anything, and never two at once.
    pub fn work(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let stopped = self.stopped.read().unwrap_or_else(PoisonError::into_inner);
        if *stopped { Err(FleetError::Stopping) } else { Ok(stopped) }
    }

    pub fn slot(&self, id: &str) -> Result<Arc<Slot>> {
        lock(&self.slots).get(id).cloned().ok_or_else(|| missing(id))
    }

    pub fn slots(&self) -> Vec<Arc<Slot>> {
        lock(&self.slots).values().cloned().collect()
    }

    pub fn census(&self) -> Census {
        let slots = self.slots();
        let running = slots.iter().filter(|slot| slot.running().is_some()).count();
        let (ready, claims, misses) = self.pools.census();
        let (used, caps, snapshots) = (self.capacity.used(), self.capacity.caps, lock(&self.snapshots).len());
        Census { running, paused: slots.len() - running, snapshots, ready, claims, misses, used, caps }
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> cinderbox_sandbox::Result<()> {
        let fleet = Arc::clone(self);
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(&fleet));
        thread.map(drop).map_err(|error| Error::io("start a thread", &error))
    }
}

fn missing(id: &str) -> FleetError {
    FleetError::NotFound(format!("the sandbox {id:.63} was not found"))
}
