//! Sandboxes that are started before a client asks for them. Each is handed out once, and none comes back.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use cinderbox_sandbox::{Command, Error, ErrorKind, Grants, Sandbox, format_size};
use serde_json::json;

use super::capacity::Lease;
use super::error::Result;
use super::records::Defaults;
use super::start::{BASE, Source, UNCLAIMED_TTL};
use super::{Fleet, Size};
use crate::{lock, log};

/// A refill takes CPU time, so it waits until the claim's first command has had its turn.
const HEAD_START: Duration = Duration::from_millis(50);
/// How soon a pool tries again that had no room, or could not start a sandbox.
const RETRY: Duration = Duration::from_secs(1);
/// A member is replaced before its time to live runs out. So it also follows a template whose name has moved on.
const SHELF_LIFE: Duration = UNCLAIMED_TTL.saturating_sub(Duration::from_secs(60));
const WARM_UP_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Pools {
    plans: Vec<Plan>,
    stock: Mutex<Stock>,
    changed: Condvar,
}

struct Plan {
    template: String,
    source: Source,
    defaults: Defaults,
    size: usize,
}

#[derive(Default)]
struct Stock {
    /// For each plan, the oldest first.
    members: Vec<VecDeque<Member>>,
    is_refilling: bool,
    /// Whether a member was taken since the last refill began.
    is_drawn_on: bool,
    /// The pools take turns, so that one that fails does not starve the others.
    next: usize,
    claims: u64,
    misses: u64,
}

struct Member {
    sandbox: Sandbox,
    lease: Lease,
    started: Instant,
}

impl Pools {
    /// How many each has ready, and the claims and misses of all.
    pub fn census(&self) -> (Vec<(String, usize)>, u64, u64) {
        let stock = lock(&self.stock);
        let ready = self.plans.iter().zip(&stock.members).map(|(plan, members)| (plan.template.clone(), members.len()));
        (ready.collect(), stock.claims, stock.misses)
    }

    /// Whether the pools have room to give up. It waits a while for a member that has taken its room and is starting.
    pub fn hold_room(&self) -> bool {
        let stock = lock(&self.stock);
        if !stock.is_refilling {
            return stock.members.iter().any(|members| !members.is_empty());
        }
        drop(self.changed.wait_timeout(stock, RETRY));
        true
    }

    fn take(&self, choose: impl FnOnce(&mut Stock) -> Option<Member>) -> Option<Member> {
        let mut stock = lock(&self.stock);
        let member = choose(&mut stock);
        stock.is_drawn_on |= member.is_some();
        drop(stock);
        if member.is_some() {
            self.changed.notify_all();
        }
        member
    }
}

impl Fleet {
    pub(super) fn plan_pools(&self, wanted: &[(String, usize)]) -> cinderbox_sandbox::Result<Pools> {
        let mut plans: Vec<Plan> = Vec::new();
        for (template, size) in wanted.iter().cloned() {
            let invalid = |problem: &str, remedy: &str| {
                Error::new(ErrorKind::Invalid, format!("cannot keep a pool of {template}: {problem}"), remedy)
            };
            let (source, defaults) =
                self.resolve(&template, Size::default()).map_err(|it| invalid(&it.to_string(), ""))?;
            if let Some(twin) = plans.iter().find(|plan| plan.source == source) {
                return Err(invalid(&format!("the pool of {} serves it", twin.template), "give one --pool for both"));
            }
            plans.push(Plan { template, source, defaults, size });
        }
        let guests = plans.iter().map(|plan| plan.size).fold(0, usize::saturating_add);
        let memory = plans.iter().map(|plan| plan.source.machine.memory.saturating_mul(plan.size as u64));
        let (memory, caps) = (memory.fold(0, u64::saturating_add), self.capacity.caps);
        if guests > caps.guests || memory > caps.memory {
            let message = format!("the pools need {guests} sandboxes and {} of memory", format_size(memory));
            let remedy = format!(
                "make them smaller, or raise --max-sandboxes ({}) and --max-memory ({})",
                caps.guests,
                format_size(caps.memory)
            );
            return Err(Error::new(ErrorKind::Invalid, message, remedy));
        }
        let stock = Stock { members: plans.iter().map(|_| VecDeque::new()).collect(), ..Stock::default() };
        Ok(Pools { plans, stock: Mutex::new(stock), changed: Condvar::new() })
    }

    /// A member that answers, with the time, fresh entropy and the rules of `grants`.
    pub(super) fn claim(&self, source: &Source, grants: &Grants) -> Option<(Sandbox, Lease)> {
        // Members have all the secrets from their start, and cannot give one back.
        let has_all_secrets = grants.secrets.len() == self.ceiling.0.grants.secrets.len();
        let index = self.pools.plans.iter().position(|plan| plan.source == *source).filter(|_| has_all_secrets)?;
        while let Some(Member { sandbox, lease, .. }) = self.pools.take(|stock| stock.members[index].pop_front()) {
            let allow = || if grants.allow.is_empty() { Ok(()) } else { sandbox.set_allowed(&grants.allow) };
            match sandbox.refresh().and_then(|()| allow()) {
                Ok(()) => {
                    lock(&self.pools.stock).claims += 1;
                    return Some((sandbox, lease));
                }
                Err(error) => log::warning("claim_failed", json!({ "message": error.to_string() })),
            }
            self.discard(&sandbox);
        }
        lock(&self.pools.stock).misses += 1;
        None
    }

    /// Removes a member of the fullest pool. False if all are empty.
    pub(super) fn evict(&self) -> bool {
        let member = self.pools.take(|stock| stock.members.iter_mut().max_by_key(|members| members.len())?.pop_front());
        let Some(member) = member else { return false };
        self.discard(&member.sandbox);
        true
    }

    pub(super) fn keep_pools(&self) {
        let Pools { plans, stock, changed } = &self.pools;
        while !plans.is_empty() && self.work().is_ok() {
            let waited = changed.wait_timeout_while(lock(stock), RETRY, |stock| !stock.is_drawn_on);
            waited.unwrap_or_else(PoisonError::into_inner).0.is_drawn_on = false;
            std::thread::sleep(HEAD_START);
            self.replace_stale();
            loop {
                match self.refill_one() {
                    Ok(true) if !lock(stock).is_drawn_on => {}
                    Ok(_) => break,
                    Err(error) => break log::warning("refill_failed", json!({ "message": error.to_string() })),
                }
            }
        }
    }

    /// Removes one at a time, so that a pool never runs empty for this.
    fn replace_stale(&self) {
        let Ok(_working) = self.work() else { return };
        let is_stale = |member: &Member| member.started.elapsed() > SHELF_LIFE || !member.sandbox.is_running();
        let stale = self.pools.take(|stock| {
            stock.members.iter_mut().find_map(|members| members.remove(members.iter().position(is_stale)?))
        });
        if let Some(member) = stale {
            self.discard(&member.sandbox);
        }
    }

    /// Starts one member. False if no pool both lacks one and has room for it.
    pub(super) fn refill_one(&self) -> Result<bool> {
        let (Ok(_working), plans) = (self.work(), &self.pools.plans) else { return Ok(false) };
        let mut stock = lock(&self.pools.stock);
        let in_turn = (0..plans.len()).map(|offset| (stock.next + offset) % plans.len());
        let Some((index, lease)) = in_turn
            .filter(|&index| stock.members[index].len() < plans[index].size)
            .find_map(|index| Some((index, self.capacity.reserve(1, plans[index].source.machine.memory)?.pop()?)))
        else {
            return Ok(false);
        };
        (stock.next, stock.is_refilling) = (index + 1, true);
        drop(stock);

        let started = Instant::now();
        let member = self.start_member(&plans[index]).map(|sandbox| Member { sandbox, lease, started });
        let mut stock = lock(&self.pools.stock);
        stock.is_refilling = false;
        self.pools.changed.notify_all();
        stock.members[index].push_back(member?);
        Ok(true)
    }

    fn start_member(&self, plan: &Plan) -> Result<Sandbox> {
        let mut grants = self.ceiling.0.grants.clone();
        grants.allow.clear();
        let sandbox = self.launch_unclaimed(&plan.source, grants)?;
        // This takes the page faults of a first command, in the guest and on the host. The SDKs start a login shell,
        // but another image's profile could leave traces. An image may have no `true` either.
        let argv: &[&str] = if plan.template == BASE { &["/bin/bash", "-lc", "/bin/true"] } else { &["true"] };
        let mut warm_up = Command::new(argv);
        warm_up.user = plan.defaults.user.clone();
        warm_up.timeout = self.ceiling.0.timeout.into_iter().chain([WARM_UP_LIMIT]).min();
        if let Ok(process) = sandbox.exec(&warm_up) {
            process.wait(&mut std::io::sink(), &mut std::io::sink());
        }
        Ok(sandbox)
    }
}
