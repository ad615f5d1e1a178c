//! The commands on named sandboxes.

use cinderbox_sandbox::{ErrorKind, Result, Sandbox, SandboxState, Settings, Store, format_size};

use crate::arguments::{Create, Format};
use crate::output::{self, Spinner};

pub fn create(Create { name, ttl, start, environment }: Create) -> Result<()> {
    let ((mut options, timeout), defaults) = (start.options()?, environment.command(Vec::new())?);
    let mut settings = Settings::default();
    (settings.name, settings.ttl, settings.timeout) = (name, ttl, timeout);
    (settings.env, settings.workdir, settings.user) = (defaults.env, defaults.workdir, defaults.user);
    let spinner = Spinner::follow(&mut options);
    let sandbox = Store::open()?.create(&options, &settings)?;
    drop(spinner);
    output::print(sandbox.name())
}

pub fn fork(name: &str, count: usize) -> Result<()> {
    Store::open()?.sandbox(name)?.fork(count)?.iter().try_for_each(|fork| output::print(fork.name()))
}

pub fn list(format: Format) -> Result<()> {
    let sandboxes: Vec<_> = Store::open()?.sandboxes()?.iter().map(Sandbox::info).collect();
    if format.json {
        return output::print_json(&sandboxes);
    }
    let rows = sandboxes.into_iter().map(|info| {
        let (state, note) = match info.state {
            SandboxState::Running => ("running", String::new()),
            SandboxState::Dead => ("dead", info.reason.unwrap_or_default()),
            _ => ("elsewhere", format!("on {}", info.host)),
        };
        let (cpus, memory) = (info.cpus.to_string(), format_size(info.memory_bytes));
        [info.name, state.into(), info.image, cpus, memory, output::age(info.created_at), note]
    });
    output::print_table(["NAME", "STATE", "IMAGE", "CPUS", "MEMORY", "AGE", ""], rows)
}

pub fn logs(name: &str, format: Format) -> Result<()> {
    let logs = Store::open()?.sandbox(name)?.logs();
    if format.json {
        return output::print_json(&logs);
    }
    // Every line is labelled, so that the guest cannot speak as the monitor.
    logs.console.lines().try_for_each(|line| output::print(format_args!("console: {line}")))?;
    logs.network.lines().try_for_each(|line| output::print(format_args!("network: {line}")))?;
    logs.monitor.lines().try_for_each(|line| output::print(format_args!("monitor: {line}")))
}

pub fn remove(names: &[String], force: bool) -> Result<u8> {
    let store = Store::open()?;
    Ok(crate::for_each(names, |name| match store.sandbox(name) {
        Ok(sandbox) if force => sandbox.force_remove(),
        Err(error) if force && error.kind() == ErrorKind::NotFound => Ok(()),
        other => other?.remove(),
    }))
}

pub fn collect_garbage(format: Format) -> Result<()> {
    let collected = Store::open()?.collect_garbage()?;
    collected.stuck.iter().for_each(output::complain);
    if format.json {
        return output::print_json(&collected);
    }
    collected.sandboxes.iter().try_for_each(|name| output::print(format_args!("removed the dead sandbox {name}")))?;
    if collected.build_layers > 0 {
        output::print(format_args!("layers removed from the build cache: {}", collected.build_layers))?;
    }
    output::print(format_args!("leftovers removed: {}", collected.leftovers))
}
