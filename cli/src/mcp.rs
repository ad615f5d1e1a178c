//! `cinderbox mcp`.

use std::time::Duration;

use cinderbox_sandbox::{Result, Settings, Store, units};
use clap::Args;

use crate::arguments::{Environment, Start};
use crate::output;

#[derive(Args)]
pub struct Arguments {
    /// The sandbox's name, for `diff`, `apply` and `exec` [default: random]
    #[arg(long)]
    name: Option<String>,
    /// The longest time that the model may give a command
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// When the client closes, apply the workspace's changes instead of saving them
    #[arg(long)]
    apply: bool,
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    environment: Environment,
}

pub fn run(Arguments { name, timeout, apply, start, environment }: Arguments) -> Result<()> {
    let ((mut options, from_policy), defaults) = (start.options()?, environment.command(Vec::new())?);
    options.apply = apply;
    options.on_progress(|step| output::complain(step));
    let mut settings = Settings::default();
    (settings.name, settings.env, settings.workdir) = (name, defaults.env, defaults.workdir);
    settings.user = defaults.user;
    cinderbox_server::serve_mcp(Store::open()?, options, settings, timeout.or(from_policy))
}
