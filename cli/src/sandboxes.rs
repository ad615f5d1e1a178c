//! The commands on named sandboxes.

use cinderbox_sandbox::{ErrorKind, Result, Sandbox, SandboxState, Settings, Store, format_size};

use crate::arguments::{Create, Format, List};
use crate::labels::Label;
use crate::output::{self, Spinner};

pub fn create(Create { name, ttl, idle_stop, label, start, environment }: Create) -> Result<()> {
    let ((mut options, timeout), defaults) = (start.options()?, environment.command(Vec::new())?);
    let mut settings = Settings::default();
    (settings.name, settings.ttl, settings.timeout) = (name, ttl, timeout);
    (settings.env, settings.workdir, settings.user) = (defaults.env, defaults.workdir, defaults.user);
    (settings.idle_stop, settings.labels) = (idle_stop, label.into_iter().map(Label::entry).collect());
    let spinner = Spinner::follow(&mut options);
    let sandbox = Store::open()?.create(&options, &settings)?;
    drop(spinner);
    output::print(sandbox.name())
}

pub fn fork(name: &str, count: usize) -> Result<()> {
    Store::open()?.sandbox(name)?.fork(count)?.iter().try_for_each(|fork| output::print(fork.name()))
}

pub fn for_each(names: &[String], work: fn(&Sandbox) -> Result<()>) -> Result<u8> {
    let store = Store::open()?;
    Ok(crate::for_each(names, |name| work(&store.sandbox(name)?)))
}

pub fn state_name(state: SandboxState) -> &'static str {
    match state {
        SandboxState::Running => "running",
        SandboxState::Stopped => "stopped",
        SandboxState::Dead => "dead",
        _ => "elsewhere",
    }
}

pub fn list(List { quiet, label, format }: &List) -> Result<()> {
    let mut sandboxes = Store::open()?.sandboxes()?;
    sandboxes.retain(|sandbox| label.iter().all(|label| label.is_in(&sandbox.labels())));
    if *quiet {
        return sandboxes.iter().try_for_each(|sandbox| output::print(sandbox.name()));
    }
    let sandboxes: Vec<_> = sandboxes.iter().map(Sandbox::info).collect();
    if format.json {
        return output::print_json(&sandboxes);
    }
    let rows = sandboxes.into_iter().map(|info| {
        let note = match info.state {
            SandboxState::Elsewhere => format!("on {}", info.host),
            SandboxState::Stopped if info.idle_stop.is_some() => "starts when it is needed".into(),
            _ => info.reason.unwrap_or_default(),
        };
        let (cpus, memory) = (info.cpus.to_string(), format_size(info.memory_bytes));
        [info.name, state_name(info.state).into(), info.image, cpus, memory, output::age(info.created_at), note]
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
