//! The host's half of a guest's connections: what is allowed, the dial, and the handover to the relay.
//!
//! The futures need a tokio runtime with I/O and time, for which one thread is enough. They are `Send`, and dropping
//! one closes its connection. The caller bounds how many connections there are.

mod bridge;
mod ca;
mod denial;
mod dial;
mod open;
mod proxy;
mod records;
mod relay;
mod relay_process;
mod resolve;
#[cfg(test)]
mod tests;
mod unreplaced;

use std::sync::{Arc, OnceLock};

use cinderbox_relay::wire::Roots;
use tokio::sync::{Mutex, watch};

pub(crate) use self::ca::Ca;
pub(crate) use self::denial::{Cause, Denial};
use self::open::Route;
pub(crate) use self::records::{Records, read_reply};
pub(crate) use self::relay::{Outcome, Owner};
use self::relay_process::RelayProcess;
use self::resolve::Resolver;
pub(crate) use self::unreplaced::Unreplaced;
use crate::base::Result;
use crate::store::Store;
use crate::types::policy::{Name, ProxySettings, Rules, Target};
use crate::types::{Grants, Rule, Secret};

/// One sandbox's way out. Share it in an `Arc`.
pub(crate) struct Egress {
    rules: watch::Sender<Rules>,
    secrets: Vec<Secret>,
    ca: Option<Ca>,
    proxy_settings: ProxySettings,
    resolver: Resolver,
    /// Loaded on first use, because reading the system's roots takes longer than a whole run.
    roots: OnceLock<Roots>,
    store: Store,
    /// Started for the first connection, and again if it has died.
    relay: Mutex<Option<RelayProcess>>,
}

impl Egress {
    /// Needs no runtime. With secrets it reads the store's CA, and makes it if there is none.
    pub fn new(store: &Store, grants: &Grants) -> Result<Self> {
        let ca = (!grants.secrets.is_empty()).then(|| Ca::open(store)).transpose()?;
        let rules = watch::Sender::new(Rules::new(&grants.allow, &grants.secrets));
        let proxy_settings = grants.proxy_settings.clone().unwrap_or_else(ProxySettings::capture);
        let resolver = Resolver::new(Arc::new(resolve::system));
        let (secrets, store) = (Secret::with_one_prefix_each(&grants.secrets), store.clone());
        Ok(Self {
            rules,
            secrets,
            ca,
            proxy_settings,
            resolver,
            roots: OnceLock::new(),
            store,
            relay: Mutex::default(),
        })
    }

    /// Replaces `Grants::allow`, and ends the connections that are no longer allowed. The secrets' hosts stay.
    pub fn set_rules(&self, allow: &[Rule]) {
        self.rules.send_replace(Rules::new(allow, &self.secrets));
    }

    /// Whether some port of `name` is allowed. It looks nothing up. If not, `Denial::of_name` tells the user.
    pub fn allows_name(&self, name: &Name) -> bool {
        self.rules.borrow().allow_name(name)
    }

    /// The variables that stand for the secrets in the guest, as names and values.
    pub fn placeholders(&self) -> Vec<(String, String)> {
        let mut pairs: Vec<_> =
            self.secrets.iter().map(|secret| (secret.variable().to_owned(), secret.placeholder())).collect();
        pairs.sort();
        pairs.dedup();
        pairs
    }

    /// The certificate that the guest must trust, as PEM, if there are secrets.
    pub fn ca_pem(&self) -> Option<&str> {
        self.ca.as_ref().map(Ca::pem)
    }

    /// Ends the relay's process, and with it the connections that are left.
    pub async fn close(&self) {
        self.relay.lock().await.take();
    }

    fn roots(&self) -> &Roots {
        self.roots.get_or_init(|| dial::load_roots(&self.proxy_settings))
    }

    fn secrets_for(&self, route: &Route) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(|secret| secret.is_for(&route.target, route.port))
    }
}
