//! `run` with an audit log, which the calling process writes.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::{Audit, Event, Invocation, Lineage, Log, Reason};
use crate::{Command, Options, Process, Result, Store, start};

/// Ends the log of a process that is dropped without being waited for. Only a log's first end counts.
struct Guard(Audit);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.end(Reason::Abandoned, None, false);
    }
}

pub fn run(store: &Store, options: &Options, command: &Command, path: &Path) -> Result<Process> {
    let began = Instant::now();
    let guard = Guard(Audit::new(Log::open(path, None, None)?));
    let audit = &guard.0;
    let started = start::launch_for(store, options, command, |vm, launched| {
        let (connection, running) = vm.first_connection()?;
        audit.start(&vm, Lineage { snapshot: options.snapshot.clone(), ..Lineage::default() })?;
        if let Some(workspace) = vm.workspace.get() {
            audit.workspace(workspace.root())?;
        }
        audit.command(Invocation::new(&vm.start_request(command)?, command.timeout))?;
        start::wake_and_start(Arc::clone(&vm), connection, command, [began, launched, running])
    });
    Ok(started.inspect_err(|error| audit.fail(error))?.on_ending(move |report| {
        let (Guard(audit), reason) = (&guard, Reason::of_ending(report.ending));
        report.apply.as_deref().inspect(|&applied| audit.log().note(&Event::Apply(applied.clone())));
        audit.end(reason, Some(report), reason == Reason::Finished && audit.catch_up());
    }))
}
