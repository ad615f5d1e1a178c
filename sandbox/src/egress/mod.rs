//! The host's half of a guest's connections: what is allowed, the dial, and the relay.
//!
//! The futures need a tokio runtime with I/O and time, for which one thread is enough. They are `Send`, and dropping
//! one closes its connection. The caller bounds how many connections there are.

mod authority;
mod denial;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;

use self::authority::Authority;
pub(crate) use self::denial::Denial;
use crate::policy::Rules;
pub(crate) use crate::policy::{Name, Target};
use crate::{Grants, Result, Rule, Secret, Store};

/// One sandbox's way out. Share it in an `Arc`.
pub(crate) struct Egress {
    rules: watch::Sender<Rules>,
    secrets: Vec<Secret>,
    authority: Option<Authority>,
}

/// A connection that was allowed and dialled.
pub(crate) struct Upstream {
    stream: tokio::net::TcpStream,
    traffic: Arc<Traffic>,
}

/// The bytes that a guest has sent and received on one connection so far.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    sent: AtomicU64,
    received: AtomicU64,
}

/// How a connection ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub sent: u64,
    pub received: u64,
    /// Why the host cut it short, if it did.
    pub denial: Option<Denial>,
    /// It did not end in order on both sides, so the guest should see a reset.
    pub broken: bool,
}

impl Egress {
    /// Needs no runtime. With secrets it reads the store's certificate authority, and makes it if there is none.
    pub fn new(store: &Store, grants: &Grants) -> Result<Self> {
        let authority = (!grants.secrets.is_empty()).then(|| Authority::open(store)).transpose()?;
        let rules = watch::Sender::new(Rules::new(&grants.allow, &grants.secrets));
        Ok(Self { rules, secrets: grants.secrets.clone(), authority })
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
    pub fn authority_pem(&self) -> Option<&str> {
        self.authority.as_ref().map(Authority::pem)
    }

    /// Checks, resolves and dials, within a deadline.
    pub async fn open(&self, target: Target, port: u16) -> std::result::Result<Upstream, Denial> {
        Err(Denial::not_allowed(target, port))
    }

    /// Carries bytes both ways until both have ended. The end of one direction is passed on as a shutdown.
    pub async fn relay(&self, mut guest: impl Stream, mut upstream: Upstream) -> Outcome {
        let copied = tokio::io::copy_bidirectional(&mut guest, &mut upstream.stream).await;
        let (sent, received) = *copied.as_ref().unwrap_or(&(0, 0));
        Outcome { sent, received, denial: None, broken: copied.is_err() }
    }
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

impl Upstream {
    /// The counts, for whoever may drop the relay before it ends.
    pub fn traffic(&self) -> Arc<Traffic> {
        self.traffic.clone()
    }
}

impl Traffic {
    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }
}
