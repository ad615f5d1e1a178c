//! The flags that grant something.

use std::path::PathBuf;
use std::time::Duration;

use cinderbox_sandbox::{Options, Policy, Result, Secret, printable};
use clap::Args;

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
