//! The flags that grant something.

use std::path::PathBuf;
use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind, Options, Policy, Result, Secret, printable};
use clap::Args;

use crate::habits::Lesson;
use crate::output;

// The values are parsed here and not by clap, whose errors would repeat a credential given by mistake.
#[derive(Args)]
#[command(next_help_heading = "Policy")]
pub struct Flags {
    /// Let the guest connect to a name, *.name, address, range or * [default ports: 80 and 443]
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    /// Let the guest use your variable VAR in HTTPS requests to HOST, without seeing it
    #[arg(long, value_name = "VAR@HOST[:PORT]")]
    secret: Vec<String>,
    /// Publish a port of the guest on the host's loopback
    #[arg(short, long, value_name = "[HOSTPORT:]PORT")]
    publish: Vec<String>,
    /// Start in a copy of this folder, at /workspace
    #[arg(long, value_name = "DIR")]
    workspace: Vec<PathBuf>,
    /// With --from, update the snapshot's workspace in place, and keep what is ignored there
    #[arg(long)]
    update_workspace: bool,
    /// Read grants and limits from a TOML file; flags add to its grants and override its limits
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Refuse any grant of a host, secret or port; without one there is no network anyway
    #[arg(long, alias = "net", value_name = "none", value_parser = no_network)]
    network: Option<()>,
}

fn no_network(name: &str) -> std::result::Result<(), Lesson> {
    const OTHER: &str =
        "--network takes only `none`: grant each host with --allow HOST[:PORT], and each port with -p [HOSTPORT:]PORT";
    if name == "none" { Ok(()) } else { Err(Lesson(OTHER)) }
}

/// Refuses the grants that `--network none` rules out.
fn check_no_network(options: &Options) -> Result<()> {
    let grants = &options.grants;
    let given = [("--secret", grants.secrets.len()), ("--allow", grants.allow.len()), ("-p", grants.ports.len())];
    let Some((flag, _)) = given.iter().find(|(_, count)| *count > 0) else { return Ok(()) };
    let message = format!("--network none contradicts {flag}, or the same grant in a --policy file: leave one out");
    Err(Error::new(ErrorKind::Invalid, message, ""))
}

impl Flags {
    /// Fills in `options`, whose limits from flags stay, and returns the files' time limit for a command.
    pub fn apply_to(self, options: &mut Options) -> Result<Option<Duration>> {
        let grants = &mut options.grants;
        grants.allow = self.allow.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
        grants.secrets = self.secret.iter().map(|grant| Secret::from_env(grant)).collect::<Result<_>>()?;
        grants.ports = self.publish.iter().map(|port| port.parse()).collect::<Result<_>>()?;
        grants.workspace = self.workspace.last().cloned();
        options.update_workspace = self.update_workspace;
        options.on_warning(|warning| output::complain(warning));
        let (mut timeout, mut workspaces) = (None, self.workspace);
        // A later file overrides an earlier one.
        for path in self.policy.iter().rev() {
            let policy = Policy::load(path)?;
            policy.apply_to(options);
            timeout = timeout.or(policy.timeout);
            workspaces.extend(policy.grants.workspace);
        }
        if self.network.is_some() {
            check_no_network(options)?;
        }
        let real = |folder: &PathBuf| folder.canonicalize().unwrap_or_else(|_| folder.clone());
        for dropped in
            workspaces.iter().filter(|folder| Some(real(folder)) != options.grants.workspace.as_ref().map(real))
        {
            let dropped = printable(dropped.as_os_str().as_encoded_bytes());
            output::complain(format_args!(
                "the workspace {dropped} is ignored: a sandbox has only one, and the last --workspace wins"
            ));
        }
        Ok(timeout)
    }
}
