//! New sandboxes: from a template, from a pool or by a fork.

use std::sync::Arc;
use std::time::Duration;

use cinderbox_sandbox::{ErrorKind, Grants, Options, Sandbox, Settings, format_size};
use serde_json::json;

use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::interpreter::{CODE_INTERPRETER, Preloaded};
use super::records::{Defaults, Machine, Record};
use super::{Fleet, Size, Slot, View};
use crate::running::RunningSandbox;
use crate::{credentials, lock, log};

/// The SDKs' default template.
pub const BASE: &str = "base";
/// How long a sandbox lasts that no client gets, as when the server dies first.
pub const UNCLAIMED_TTL: Duration = Duration::from_secs(300);

/// What a guest starts from.
#[derive(Clone, PartialEq, Eq)]
pub struct Source {
    pub origin: Origin,
    pub machine: Machine,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    Image(String),
    Snapshot(String),
    Interpreter(Preloaded),
}

impl Fleet {
    /// `record` has the client's wishes, and gets the rest here.
    pub fn create(&self, mut record: Record, size: Size, timeout: u32) -> Result<View> {
        let Some((key, digest)) = record.idempotency.clone() else {
            return self.create_anew(&mut record, size, timeout);
        };
        if !lock(&self.pending_keys).insert(key.clone()) {
            return Err(FleetError::Conflict("a request with this idempotency key is under way".into()));
        }
        let mut views = self.slots().into_iter().map(|slot| slot.view());
        let result = match views.find(|view| view.record.idempotency.as_ref().is_some_and(|used| used.0 == key)) {
            Some(view) if view.record.idempotency.as_ref().is_some_and(|used| used.1 == digest) => Ok(view),
            Some(_) => Err(FleetError::Conflict("this idempotency key was used for another request".into())),
            None => self.create_anew(&mut record, size, timeout),
        };
        lock(&self.pending_keys).remove(&key);
        result
    }

    fn create_anew(&self, record: &mut Record, size: Size, timeout: u32) -> Result<View> {
        self.max_lifetime.check(timeout)?;
        let grants = self.ceiling.grants(&record.network)?;
        record.auto_pause.then(|| self.room_to_save()).transpose()?;
        let (source, mut defaults) = self.resolve(&record.template, size)?;
        defaults.env.append(&mut record.defaults.env);
        (record.defaults, record.machine) = (defaults, source.machine);
        let (sandbox, lease) = match self.claim(&source, &grants) {
            Some(claimed) => claimed,
            None => {
                let lease = self.admit(1, source.machine.memory)?.remove(0);
                (self.launch_unclaimed(&source, grants)?, lease)
            }
        };
        if let Origin::Snapshot(_) = source.origin {
            self.count_start(&record.template);
        }
        self.hand_over(sandbox, lease, record.clone(), timeout)
    }

    /// All `count` start, or none.
    pub fn fork(&self, slot: &Slot, count: usize, timeout: u32) -> Result<Vec<Result<View>>> {
        let _turn = self.turn(slot)?;
        let (parent, running) =
            (slot.record(), slot.running().ok_or_else(|| FleetError::Conflict("a paused sandbox cannot fork".into()))?);
        self.ceiling.check(parent.machine)?;
        parent.auto_pause.then(|| self.room_to_save()).transpose()?;
        let leases = self.admit(count, parent.machine.memory)?;
        let record = Record {
            created_at: Some(parent.created_at()),
            was_paused: false,
            idempotency: None,
            ..Record::clone(&parent)
        };
        let forks = running.sandbox.fork_with_names(count, new_id)?.into_iter().zip(leases);
        Ok(forks.map(|(sandbox, lease)| self.hand_over(sandbox, lease, record.clone(), timeout)).collect())
    }

    /// What the name `template` stands for. It is looked up in the store, and nowhere else.
    pub(super) fn resolve(&self, template: &str, size: Size) -> Result<(Source, Defaults)> {
        let image = |name: &str| -> Result<_> {
            Ok(Source { origin: Origin::Image(name.into()), machine: self.ceiling.machine(size)? })
        };
        if template == BASE {
            let (user, workdir) = (Some("user".into()), Some("/home/user".into()));
            return Ok((image("default")?, Defaults { user, workdir, ..Defaults::default() }));
        }
        let of_client = self.find_snapshot(template).or_else(|| self.find_built(template));
        let (name, defaults) = of_client.unwrap_or_else(|| (template.into(), Defaults::default()));
        let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::Invalid);
        match self.store.snapshot(&name) {
            Ok(info) => {
                let machine = Machine { cpus: info.cpus, memory: info.memory_bytes, disk: info.disk_bytes };
                self.ceiling.check(machine)?;
                size.check_is(machine)?;
                Ok((Source { origin: Origin::Snapshot(name), machine }, defaults))
            }
            Err(error) if !is_absent(error.kind()) => Err(error.into()),
            Err(_) if template == CODE_INTERPRETER => self.resolve_interpreter(size),
            Err(_) if self.store.image(template).is_ok() => Ok((image(template)?, defaults)),
            Err(_) if let Some(error) = self.missing_tag(template) => Err(error),
            Err(_) => Err(FleetError::NotFound(format!(
                "the template {template:.100} was not found: it is neither an image nor a snapshot on this server, \
                 whose operator can add it with `cinderbox image pull`"
            ))),
        }
    }

    /// Room for `count` guests. Pools give way to clients.
    pub(super) fn admit(&self, count: usize, memory: u64) -> Result<Vec<Lease>> {
        let caps = self.capacity.caps;
        let could_fit = count <= caps.guests && memory.saturating_mul(count as u64) <= caps.memory;
        loop {
            if let Some(leases) = self.capacity.reserve(count, memory) {
                return Ok(leases);
            }
            if !(could_fit && (self.evict() || self.pools.hold_room())) {
                // A pool's sandbox may have gone meanwhile.
                return self.capacity.reserve(count, memory).ok_or_else(|| {
                    let (guests, memory) = (caps.guests, format_size(caps.memory));
                    FleetError::Full(format!(
                        "this server runs at most {guests} sandboxes, with {memory} of memory in all"
                    ))
                });
            }
        }
    }

    /// Its record comes first, so that the next server removes it if this one dies.
    pub(super) fn launch_unclaimed(&self, source: &Source, grants: Grants) -> Result<Sandbox> {
        let id = new_id();
        self.records.sandboxes.put(&id, &None::<Record>, false)?;
        self.launch(&id, source, grants).inspect_err(|_| self.records.sandboxes.remove(&id))
    }

    pub(super) fn launch(&self, id: &str, Source { origin, machine }: &Source, grants: Grants) -> Result<Sandbox> {
        let (mut options, mut settings) = (self.options_with(grants), Settings::default());
        (options.image, options.snapshot) = match origin.clone() {
            Origin::Image(name) => (Some(name), None),
            Origin::Snapshot(name) => (None, Some(name)),
            Origin::Interpreter(preloaded) => {
                options.interpreter = Some(preloaded.defaults());
                (Some(preloaded.image), None)
            }
        };
        (options.cpus, options.memory, options.disk) = (Some(machine.cpus), Some(machine.memory), Some(machine.disk));
        (settings.name, settings.ttl) = (Some(id.into()), Some(UNCLAIMED_TTL));
        Ok(self.store.create(&options, &settings)?)
    }

    pub(super) fn options_with(&self, grants: Grants) -> Options {
        let mut options = self.options.clone();
        (options.pids, options.cpu_time) = (self.ceiling.0.pids, self.ceiling.0.cpu_time);
        (options.grants, options.sudo, options.no_pull) = (grants, self.ceiling.0.sudo, true);
        options
    }

    /// Removes a sandbox that no client got.
    pub(super) fn discard(&self, sandbox: &Sandbox) {
        match sandbox.remove() {
            Ok(()) => self.records.sandboxes.remove(sandbox.name()),
            Err(error) => {
                log::warning("remove_failed", json!({ "sandbox": sandbox.name(), "message": error.to_string() }))
            }
        }
    }

    fn hand_over(&self, sandbox: Sandbox, lease: Lease, record: Record, timeout: u32) -> Result<View> {
        let now = log::now();
        let mut record = Record {
            token: credentials::random::<32>(),
            pause_snapshot: format!("paused-{}", credentials::random::<10>()),
            created_at: record.created_at.or(Some(now)),
            started_at: now,
            ..record
        };
        record.end_at = self.max_lifetime.end_of_timeout(&record, timeout);
        let id = sandbox.name().to_owned();
        self.commit(&sandbox, &record).inspect_err(|_| self.discard(&sandbox))?;
        log::info("created", json!({ "sandbox": id, "template": record.template }));
        let running = self.running(sandbox, &record);
        let lifetime_end = self.max_lifetime.end(&record);
        let slot = Slot::new(id.clone(), record, Some(running), lease, lifetime_end);
        lock(&self.slots).insert(id, Arc::clone(&slot));
        Ok(slot.view())
    }

    pub(super) fn running(&self, sandbox: Sandbox, record: &Record) -> Arc<RunningSandbox> {
        let (Defaults { mut env, user, workdir }, command_timeout) = (record.defaults.clone(), self.ceiling.0.timeout);
        // They are in no record, so a fork or a snapshot never has its parent's.
        let own = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", sandbox.name()), ("E2B_TEMPLATE_ID", &record.template)];
        for (name, value) in own {
            env.entry(name.into()).or_insert_with(|| value.into());
        }
        Arc::new(RunningSandbox { sandbox, env, user, workdir, command_timeout, envd: Default::default() })
    }
}

/// An id opens a sandbox's public ports, so none may follow from another, not even a fork's from its parent's.
fn new_id() -> String {
    format!("i{}", credentials::random::<10>())
}
