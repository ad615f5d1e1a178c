//! [`Store::run`]: a sandbox that ends with its one command.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_vmm::control::Paging;

use super::teardown::Teardown;
use super::{Instance, Resolved, Resolver, Spec, WorkspaceSpec, learn};
use crate::agent::{Inputs, Outputs, Process, Transport};
use crate::audit::{Audit, Lineage, Log};
use crate::base::Result;
use crate::store::Store;
use crate::types::{Command, Diagnostics, Moment, Options, Phases};
use crate::vm::Source;
use crate::workspace::{self, GitEnvironment};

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
    let git = root.as_ref().map(|_| GitEnvironment::capture()).unwrap_or_default();
    let inputs = Inputs::check(&options.inputs)?;
    let mut outputs = Outputs::prepare(&options.outputs)?;
    let mut resolver = Resolver::new(store, options);
    let (instance, connection, launched, lesson) = loop {
        let Resolved { kvm, folder, source } = resolver.resolve()?;
        let (paging, lesson) = match &source {
            Source::Restore(snapshot) if snapshot.manifest.has_memory() => {
                learn::plan(store, options, command, &folder, &snapshot.manifest)
            }
            _ => (Paging::default(), None),
        };
        let launched = Instant::now();
        let lineage = Lineage { snapshot: options.snapshot.clone(), ..Lineage::default() };
        let spec = Spec {
            paging,
            limits: options.limits(),
            diagnostics: Diagnostics { console: options.console, trace: options.trace },
            name: None,
            grants: options.grants.clone(),
            audit: audit.map(|audit| (Arc::clone(audit), lineage)),
            workspace: root.as_deref().map(|root| WorkspaceSpec {
                root,
                owner,
                search_path: command.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.as_bytes()),
                git: &git,
                folder: None,
                is_inherited: false,
                updates: options.update_workspace,
            }),
            outlives_commands: options.apply || !options.outputs.is_empty(),
            ..Spec::default()
        };
        match Instance::start(store, &kvm, source, spec) {
            Ok((instance, connection)) => break (instance, connection, launched, lesson),
            Err(error) => resolver.recover(error)?,
        }
    };
    if let Some(workspace) = &instance.workspace {
        options.warn(&workspace.warnings);
    }
    if !options.inputs.is_empty() || !options.outputs.is_empty() {
        let (image, transport): (_, Arc<dyn Transport>) = (&instance.vm.guest.image, instance.vm.clone());
        let workdir = command.workdir.as_deref().or(image.workdir.as_deref().map(Path::new));
        let workdir = Path::new("/").join(workdir.unwrap_or(Path::new("")));
        options.warn(&inputs.send(&transport, &workdir, owner.or(image.user.as_deref()))?);
        outputs.expect(workdir, inputs.sources().chain(root.as_deref()))?;
    }
    let mut process = instance.wake_and_run(connection, command)?;

    let (running, started) = (instance.running_since, process.started);
    let (prepare, monitor, guest) = (launched - began, running - launched, started - running);
    let phases = Phases { prepare, monitor, guest, command: Duration::ZERO };
    process.ports = instance.gateway.ports();
    let applies = options.apply;
    process.on_exit(Arc::new(Teardown { instance, applies, outputs, phases, started, traced_from, lesson }));
    Ok(process)
}
