//! The host's half of a guest's connections: what is allowed, the dial, and the relay.
//!
//! The futures need a tokio runtime with I/O and time, for which one thread is enough. They are `Send`, and dropping
//! one closes its connection. The caller bounds how many connections there are.

mod ca;
mod denial;
mod dial;
mod forward;
mod inspect;
mod mask;
mod masked;
mod open;
pub mod probes;
mod proxy;
mod relay;
mod resolve;
mod streams;
mod substitute;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;

use self::ca::Ca;
pub(crate) use self::denial::{Cause, Denial};
use self::dial::Verifier;
use self::open::Route;
pub(crate) use self::open::Upstream;
pub(crate) use self::relay::Outcome;
use self::resolve::Resolver;
pub(crate) use self::streams::{Metered, Stream, Traffic};
use crate::base::Result;
use crate::store::Store;
use crate::types::policy::{Name, ProxySettings, Rules, Target};
use crate::types::{Grants, Rule, Secret};

/// How long a dial, a handshake or the rest of the first bytes may take.
const TIMEOUT: Duration = Duration::from_secs(30);

/// One sandbox's way out. Share it in an `Arc`.
pub(crate) struct Egress {
    rules: watch::Sender<Rules>,
    secrets: Vec<Secret>,
    ca: Option<Ca>,
    proxy_settings: ProxySettings,
    resolver: Resolver,
    /// Loaded on first use, because reading the system's roots takes longer than a whole run.
    verifier: OnceLock<std::result::Result<Verifier, String>>,
}

impl Egress {
    /// Needs no runtime. With secrets it reads the store's CA, and makes it if there is none.
    pub fn new(store: &Store, grants: &Grants) -> Result<Self> {
        let ca = (!grants.secrets.is_empty()).then(|| Ca::open(store)).transpose()?;
        let rules = watch::Sender::new(Rules::new(&grants.allow, &grants.secrets));
        let proxy_settings = grants.proxy_settings.clone().unwrap_or_else(ProxySettings::capture);
        let resolver = Resolver::new(Arc::new(resolve::system));
        Ok(Self { rules, secrets: grants.secrets.clone(), ca, proxy_settings, resolver, verifier: OnceLock::new() })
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

    fn secrets_for(&self, route: &Route) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(|secret| secret.is_for(&route.target, route.port))
    }
}
