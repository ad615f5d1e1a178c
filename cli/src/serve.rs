//! `cinderbox serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use cinderbox_sandbox::{Policy, Result, Store, units};
use cinderbox_server::Config;
use clap::Args;
use clap::builder::RangedU64ValueParser;

use crate::{arguments, output};

#[derive(Args)]
#[command(after_help = "Clients need the API key: $CINDERBOX_API_KEY, or else the file server/key in the store.")]
pub struct Arguments {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", default_value_t = Config::default().listen)]
    listen: SocketAddr,
    /// Serve api.HOST, and each sandbox's ports as PORT-ID.HOST; clients set E2B_DOMAIN to it
    #[arg(long, value_name = "HOST[:PORT]")]
    domain: Option<String>,
    /// The most that any sandbox is granted, as a TOML file [default: nothing]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Keep N sandboxes of an image or snapshot ready; the SDKs' default is `base`
    #[arg(long, value_name = "NAME=N", value_parser = pool)]
    pool: Vec<(String, usize)>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The most sandboxes that run at once, pooled ones included
    #[arg(long, value_name = "N", default_value_t = Config::default().max_sandboxes, value_parser = count(1))]
    max_sandboxes: usize,
    /// The most memory that they have together [default: the host's]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    max_memory: Option<u64>,
    /// The most paused sandboxes and snapshots
    #[arg(long, value_name = "N", default_value_t = Config::default().max_saved, value_parser = count(0))]
    max_saved: usize,
    /// Remove each sandbox this long after its creation, even if it is paused [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    max_lifetime: Option<Duration>,
    /// The most open connections
    #[arg(long, value_name = "N", default_value_t = Config::default().max_connections, value_parser = count(1))]
    max_connections: usize,
    /// The most template builds that run at once; 0 forbids them
    #[arg(long, value_name = "N", default_value_t = Config::default().max_builds, value_parser = count(0))]
    max_builds: usize,
    /// End a template build after this long
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = units::duration)]
    max_build_time: Duration,
    /// The most disk for each of these: the builds' uploads, pulled base images, cached steps and results
    #[arg(long, value_name = "SIZE", default_value = "50G", value_parser = units::size)]
    max_build_disk: u64,
    /// With strict, refuse to start a sandbox unless every layer of the jail is in force [default: auto]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "strict"])]
    jail: Option<String>,
    /// Append every sandbox's audit log to this file
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut config = Config::default();
    (config.listen, config.pools) = (arguments.listen, arguments.pool);
    config.domain = arguments.domain;
    config.api_key = std::env::var_os("CINDERBOX_API_KEY").map(|key| key.to_string_lossy().into());
    config.tls = arguments.tls_cert.zip(arguments.tls_key);
    config.policy = arguments.policy.map(Policy::load).transpose()?.unwrap_or_default();
    (config.max_sandboxes, config.max_memory) = (arguments.max_sandboxes, arguments.max_memory);
    (config.max_saved, config.max_connections) = (arguments.max_saved, arguments.max_connections);
    config.max_lifetime = arguments.max_lifetime;
    config.max_builds = arguments.max_builds;
    (config.max_build_time, config.max_build_disk) = (arguments.max_build_time, arguments.max_build_disk);
    config.options.strict_jail = arguments.jail.is_some_and(|mode| mode == "strict");
    (config.options.audit, config.options.start_timeout) = (arguments.audit, arguments::start_timeout()?);
    cinderbox_server::serve(&Store::open()?, &config, |url| output::print(format_args!("listening on {url}")))
}

fn count(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=1_000_000)
}

fn pool(text: &str) -> std::result::Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.into(), size.parse().ok()?)));
    parsed.ok_or("write a template and a number, such as base=4")
}
