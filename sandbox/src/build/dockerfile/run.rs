//! RUN.

use super::flags::Flags;
use super::graph::Node;
use super::mounts;
use super::scope::Variables;
use super::state::State;
use super::syntax::Command;
use crate::base::{Error, Result, one_line};
use crate::build::plan::{Run, RunMount};

pub fn plan(command: &Command, flags: &Flags, node: &Node, proxies: &Variables, state: &State) -> Result<Run> {
    let unsupported = |flag: &str, value: &str, remedy: &str| {
        Err(Error::invalid(format!("RUN --{flag}={} is not supported", one_line(value)), remedy))
    };
    if let Some(device) = flags.get("device") {
        return unsupported("device", device, "remove the flag: a step has none of the host's devices");
    }
    if let Some(security) = flags.get("security").filter(|security| *security != "sandbox") {
        return unsupported("security", security, "remove the flag: each step has a virtual machine of its own");
    }
    let is_offline = match flags.get("network") {
        None | Some("default") => false,
        Some("none") => true,
        Some(other) => return unsupported("network", other, "use default or none, and grant hosts with --allow"),
    };
    let mut mounts = flags.all("mount").map(|text| mounts::plan(text, node, state)).collect::<Result<Vec<_>>>()?;
    let argv = match command {
        Command::Script(document) if document.contents().starts_with("#!") => {
            // The path goes through the shell.
            let is_plain = document.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            let target = format!("/dev/pipes/{}", if is_plain { &document.name } else { "script" });
            mounts.push(RunMount::Script { target: target.clone(), contents: document.contents() });
            state.in_shell(target)
        }
        _ => state.argv(command),
    };
    state.scope.budget.spend(proxies.size())?;
    let mut env = state.scope.env.clone();
    for (name, value) in state.scope.args.iter().chain(proxies.iter()) {
        if env.get(name).is_none() {
            env.set(name, value);
        }
    }
    Ok(Run { argv, env: env.to_list(), user: state.user.clone(), workdir: state.workdir.clone(), mounts, is_offline })
}
