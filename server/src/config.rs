//! What the operator decides.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use cinderbox_sandbox::{Options, Policy};

/// How [`serve`](crate::serve) runs. Begin with `Config::default()` and set what you need.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// With port 0, any free one.
    pub listen: SocketAddr,
    /// `HOST[:PORT]`, below which clients find the API and each sandbox's ports. If unset, no port can be reached.
    pub domain: Option<String>,
    /// If unset, the key in the store, which the first start makes.
    pub api_key: Option<String>,
    /// A certificate chain and its private key, as PEM files.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The most that a request may have. It cannot have ports or a workspace.
    pub policy: Policy,
    /// What all sandboxes start with, such as an audit log. Their origin, limits and grants are not taken from here.
    pub options: Options,
    /// Templates, and how many sandboxes of each to keep ready.
    pub pools: Vec<(String, usize)>,
    /// Running, starting and pooled sandboxes together.
    pub max_sandboxes: usize,
    /// The sum of their guests' memory. If unset, the host's.
    pub max_memory: Option<u64>,
    /// Paused sandboxes and clients' snapshots together.
    pub max_saved: usize,
    /// How long after its creation a sandbox is removed, be it running or paused. A fork is as old as its parent.
    pub max_lifetime: Option<Duration>,
    /// Open connections. A running command holds one.
    pub max_connections: usize,
    /// Template builds that run at once. Further ones wait. With 0, clients cannot build.
    pub max_builds: usize,
    /// How long one of them may run.
    pub max_build_time: Duration,
    /// Bytes for each of these: clients' uploads, their cached steps, their templates, and the steps of one build.
    pub max_build_disk: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8070).into(),
            domain: None,
            api_key: None,
            tls: None,
            policy: Policy::default(),
            options: Options::default(),
            pools: Vec::new(),
            max_sandboxes: 100,
            max_memory: None,
            max_saved: 1000,
            max_lifetime: None,
            max_connections: 1024,
            max_builds: 2,
            max_build_time: Duration::from_secs(3600),
            max_build_disk: 50 << 30,
        }
    }
}

/// It leaves out the key.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("listen", &self.listen).field("policy", &self.policy).finish_non_exhaustive()
    }
}
