//! [`Store::run`]: a sandbox that ends with its one command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_snapshot::WorkingSet;

use super::{Instance, Resolved, Resolver, Spec, WorkspaceSpec};
use crate::agent::{ExitCallback, Process};
use crate::audit::{Audit, Event, Lineage, Log, Reason};
use crate::base::{Error, ErrorKind, Result};
use crate::store::Store;
use crate::types::{Command, Diagnostics, Moment, Options, Phases, Report, Trace};
use crate::vm::Source;
use crate::workspace;

/// A second Ctrl-C that was meant for the command must not cost its changes, which are usually read by then.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// Ends the sandbox when its command has ended, or has been dropped.
struct Teardown {
    instance: Arc<Instance>,
    applies: bool,
    /// Those before the command's.
    phases: Phases,
    started: Instant,
    traced_from: Option<Moment>,
}

impl Store {
    /// Starts `command` in a fresh sandbox, which ends when the process has been waited for or is dropped.
    ///
    /// The first use of an image and machine shape boots it and saves a template. Later uses restore that.
    pub fn run(&self, options: &Options, command: &Command) -> Result<Process> {
        let command = workspace::starting_there(options, command)?;
        let log = options.audit.as_deref().map(|path| Log::open(path, None, None)).transpose()?;
        let Some(audit) = log.map(Audit::new).map(Arc::new) else { return start(self, options, &command, None) };
        start(self, options, &command, Some(&audit)).inspect_err(|error| audit.fail(error))
    }
}

fn start(store: &Store, options: &Options, command: &Command, audit: Option<&Arc<Audit>>) -> Result<Process> {
    let (began, traced_from) = (Instant::now(), options.trace.then(Moment::now));
    command.check()?;
    let (root, owner) = (workspace::granted(store, options)?, command.user.as_deref());
    let mut resolver = Resolver::new(store, options);
    let (instance, connection, launched) = loop {
        let Resolved { kvm, source, .. } = resolver.resolve()?;
        let launched = Instant::now();
        let lineage = Lineage { snapshot: options.snapshot.clone(), ..Lineage::default() };
        let spec = Spec {
            working_set: Some(working_set(&source, command.argv.first())),
            limits: options.limits(),
            diagnostics: Diagnostics { console: options.console, trace: options.trace },
            name: None,
            grants: options.grants.clone(),
            audit: audit.map(|audit| (Arc::clone(audit), lineage)),
            workspace: root.as_deref().map(|root| WorkspaceSpec { root, owner, is_inherited: false }),
            outlives_commands: options.apply,
        };
        match Instance::start(store, &kvm, source, spec) {
            Ok((instance, connection)) => break (instance, connection, launched),
            Err(error) => resolver.recover(error)?,
        }
    };
    let mut process = instance.wake_and_run(connection, command)?;

    let (running, started) = (instance.running_since, process.started);
    let (prepare, monitor, guest) = (launched - began, running - launched, started - running);
    let phases = Phases { prepare, monitor, guest, command: Duration::ZERO };
    process.ports = instance.gateway.ports();
    process.on_exit(Arc::new(Teardown { instance, applies: options.apply, phases, started, traced_from }));
    Ok(process)
}

/// The working set that was recorded for `program`, or else the first.
fn working_set(source: &Source, program: Option<&OsString>) -> WorkingSet {
    let program = program.and_then(|path| Path::new(path).file_name()).map(OsStr::as_bytes);
    let sets = &source.machine().1.working_sets;
    sets.iter().find(|set| Some(set.program.as_bytes()) == program).or(sets.first()).cloned().unwrap_or_default()
}

impl ExitCallback for Teardown {
    fn on_exit(&self, report: &mut Report, has_unsent: bool) {
        let Instance { vm, workspace, audit, .. } = &*self.instance;
        self.instance.close_network(has_unsent);
        report.start = Some(vm.origin);
        report.phases = Phases { command: self.started.elapsed(), ..self.phases };
        report.trace = self.traced_from.map(|from| Trace::new(from, report.phases, vm.monitor.measurements()).into());
        report.host = vm.monitor.usage();
        if let Some(workspace) = workspace.as_ref().filter(|_| self.applies) {
            workspace.apply_or_save(vm.clone(), report);
        }
        let reason = Reason::of_ending(report.ending);
        let mut caught_up = false;
        if let Some(audit) = audit {
            if let Some(applied) = report.apply.as_deref() {
                audit.log().note(&Event::Apply(applied.clone()));
            }
            caught_up = reason == Reason::Finished && audit.catch_up();
        }
        self.instance.end(reason, Some(report), caught_up);
    }

    fn interrupt(&self) {
        if self.instance.workspace.as_ref().is_some_and(|workspace| workspace.is_fetching_after(LAST_CHANCE)) {
            self.instance.vm.monitor.end(Error::new(ErrorKind::Limit, "a signal came while they were read", ""));
        }
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        self.instance.end(Reason::Abandoned, None, false);
    }
}
