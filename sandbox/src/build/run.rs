//! Runs one RUN line in a sandbox of its own, and reads what it changed.

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::cache::Draft;
use super::options::BuildOptions;
use super::plan::Run;
use super::run_mounts::Mounts;
use crate::agent::Connection;
use crate::audit::{Audit, Lineage, Log, Reason};
use crate::base::{Error, ErrorKind, Result};
use crate::instance::layers::LayerTool;
use crate::instance::{Instance, Spec};
use crate::store::Store;
use crate::store::image::Assembly;
use crate::types::{Command, Diagnostics, Ending, Grants, Options, Report};
use crate::vm::{Boot, Source, host};

pub struct Runner<'a> {
    pub store: &'a Store,
    pub options: &'a BuildOptions,
    pub machine: &'a Options,
}

#[derive(Default)]
pub struct Outcome {
    /// It asked for a host that it may not or could not reach, and succeeded all the same.
    pub was_denied: bool,
}

impl Runner<'_> {
    /// `image` is ready to boot.
    pub fn run(&self, run: &Run, mounts: &Mounts, image: &Assembly, layer: &mut dyn Write) -> Result<Outcome> {
        let command = self.command(run, mounts)?;
        let (instance, connection) = self.start(run, image)?;
        let tool = LayerTool::of_own_agent(&instance);
        let denied = Arc::new(AtomicBool::new(false));
        let finish = || {
            if !mounts.arguments.is_empty() {
                tool.mount(&mounts.arguments)?;
            }
            let mut process = instance.wake_and_run(connection, &command)?;
            let (options, denied) = (self.options.clone(), Arc::clone(&denied));
            process.on_denial(move |denial| {
                denied.store(true, Ordering::Relaxed);
                if options.client.is_none() {
                    options.log(&format!("cinderbox: {denial}"));
                }
            });
            if let Some(cancellation) = &self.options.client {
                cancellation.watch(process.control());
            }
            Ok(process.wait(&mut self.options.output(), &mut self.options.output()))
        };
        let report = finish().unwrap_or_else(|error: Error| Report::from(&error));
        let reason = Reason::of_ending(report.ending);
        let caught_up = reason == Reason::Finished && instance.audit.as_ref().is_some_and(|audit| audit.catch_up());
        instance.end(reason, Some(&report), caught_up);
        if self.options.client.is_some() {
            for denial in instance.gateway.denials_since(Duration::ZERO) {
                self.options.log(&denial.to_string());
            }
        }
        let was_denied = denied.load(Ordering::Relaxed);
        if report.status != 0 {
            return Err(failure(&report, was_denied));
        }

        tool.changes(self.store, !self.machine.grants.secrets.is_empty(), layer)?;
        for (name, key) in &mounts.caches {
            let mut draft = Draft::new(self.store)?;
            tool.hidden_folder(name, &mut draft.output)?;
            draft.keep(self.store, key, None)?;
        }
        Ok(Outcome { was_denied })
    }

    fn command(&self, run: &Run, mounts: &Mounts) -> Result<Command> {
        let own =
            run.env.iter().filter_map(|entry| entry.split_once('=')).map(|(name, value)| (name.into(), value.into()));
        let command = Command {
            argv: run.argv.iter().map(OsString::from).collect(),
            env: own.chain(mounts.variables.iter().cloned()).collect(),
            workdir: run.workdir.as_ref().map(Into::into),
            user: run.user.clone(),
            timeout: self.options.timeout,
            ..Command::default()
        };
        command.check().map(|()| command)
    }

    fn start(&self, run: &Run, image: &Assembly) -> Result<(Arc<Instance>, Connection)> {
        let Self { store, machine, .. } = *self;
        let kvm = host::open_kvm(machine.kernel.is_some())?;
        let boot = Boot::open(store, &image.folder(), machine.shape()?, machine)?;
        let log = machine.audit.as_deref().map(|path| Log::open(path, None, None)).transpose()?;
        let spec = Spec {
            limits: machine.limits(),
            diagnostics: Diagnostics { console: machine.console, trace: false },
            grants: if run.is_offline { Grants::default() } else { machine.grants.clone() },
            audit: log.map(|log| (Arc::new(Audit::new(log)), Lineage::default())),
            ..Spec::default()
        };
        Instance::start(store, &kvm, Source::Boot(boot), spec)
    }
}

fn failure(report: &Report, was_denied: bool) -> Error {
    match report.error() {
        Some(error) if report.ending == Ending::Failure && error.kind() == ErrorKind::Invalid => {
            error.clone().with_remedy("check the USER and WORKDIR lines before it, and its mounts")
        }
        Some(error) => error.clone(),
        None => {
            let remedy =
                if was_denied { "a build has no network but what --allow grants" } else { "its output is above" };
            Error::invalid(format!("the command failed with status {}", report.status), remedy)
        }
    }
}
