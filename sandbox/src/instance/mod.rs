//! One running sandbox: a VM with its network, its audit log and its workspace.
//!
//! Its life has this order, for a `run`, a named sandbox and a template alike:
//! [`start`](Instance::start), then [`wake`](Instance::wake) or [`wake_and_run`](Instance::wake_and_run), and last
//! [`end`](Instance::end). The guest's processes stand still until the wake, so all that watches them is ready first.

pub mod disk_only;
pub mod layers;
mod learn;
mod mounts;
mod preload;
mod resolve;
mod run;
mod teardown;
pub mod template;

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::{self as protocol, NETWORK_VERSION, Request};
use cinderbox_vmm::control::Paging;

pub use self::resolve::{Resolved, Resolver};
use crate::agent::{Connection, Notice, Process, Transport, wake_request};
use crate::audit::{Audit, Granted, Invocation, Lineage, List, Reason, StartEvent, Text};
use crate::base::{Error, ErrorKind, Result};
use crate::network::{DRAIN_TIME, Gateway, Handover};
use crate::store::Store;
use crate::types::{Command, Diagnostics, Grants, Jail, Limits, Report};
use crate::vm::{Boot, Source, Vm};
use crate::workspace::{GitEnvironment, GuestCopy, Workspace};

/// The host name of every sandbox that has no name of its own.
pub const HOSTNAME: &str = "cinderbox";

/// How a sandbox starts. By default it has no grants, and nothing of it is logged.
#[derive(Default)]
pub struct Spec<'a> {
    pub paging: Paging,
    pub limits: Limits,
    pub diagnostics: Diagnostics,
    pub name: Option<&'a str>,
    pub grants: Grants,
    pub audit: Option<(Arc<Audit>, Lineage)>,
    pub workspace: Option<WorkspaceSpec<'a>>,
    /// The guest holds something that is wanted after a command has been killed.
    pub outlives_commands: bool,
    /// A CA, in PEM, that the guest is to trust although it has no secret.
    pub ca_pem: Option<&'a str>,
    /// That of a named sandbox, where its scratch disk outlives it.
    pub folder: Option<&'a Path>,
    pub handover: Handover,
}

pub struct WorkspaceSpec<'a> {
    pub root: &'a Path,
    /// Who gets the copy; the image's user if unset.
    pub owner: Option<&'a str>,
    /// The command's own PATH.
    pub search_path: Option<&'a [u8]>,
    pub git: &'a GitEnvironment,
    /// That of a named sandbox, which keeps the baseline.
    pub folder: Option<&'a Path>,
    /// A fork has the copy already.
    pub is_inherited: bool,
    /// What the guest has there already is brought up to date, and not replaced.
    pub updates: bool,
}

pub struct Instance {
    pub vm: Arc<Vm>,
    pub gateway: Arc<Gateway>,
    pub audit: Option<Arc<Audit>>,
    /// Present if this start has copied one in.
    pub workspace: Option<GuestCopy>,
    /// When the guest's first instruction ran.
    pub running_since: Instant,
    hostname: String,
    outlives_commands: bool,
    trust: Option<protocol::Granted>,
}

impl Instance {
    /// Brings a guest to the point where it can be woken, over the connection that is returned with it.
    pub fn start(store: &Store, kvm: &File, source: Source, spec: Spec<'_>) -> Result<(Arc<Self>, Connection)> {
        let source = match source {
            Source::Restore(saved) if !saved.manifest.has_memory() => Source::Boot(Boot::on_disk_of(store, *saved)?),
            source => source,
        };
        mounts::check_workspace(&source, spec.workspace.is_some())?;
        let new_mounts = mounts::to_make(&source);
        let vm = Arc::new(Vm::launch(store, kvm, source, spec.paging, spec.limits, spec.diagnostics, spec.folder)?);
        if spec.grants.wants_network() && vm.guest.protocol < NETWORK_VERSION {
            let remedy = "grant it no host, secret or port, or make it again with this version of cinderbox";
            return Err(Error::new(ErrorKind::Snapshot, "its agent is too old to have a network", remedy));
        }
        let log = spec.audit.as_ref().map(|(audit, _)| Arc::clone(audit.log()));
        let gateway = Gateway::new(store, spec.name, spec.grants, spec.handover, vm.timeout(), log)?;
        let (socket, running_since) = vm.first_socket()?;

        let (audit, lineage) = spec.audit.unzip();
        if let (Some(audit), Some(lineage)) = (&audit, lineage) {
            audit.start(describe(&vm, &gateway, lineage), Connection::open(vm.clone())?)?;
        }
        let mut connection = Connection::new(socket, vm.clone());
        mounts::make(new_mounts, &mut connection)?;
        let mut workspace = None;
        if let Some(WorkspaceSpec { root, owner, search_path, git, folder, is_inherited, updates }) = spec.workspace {
            if let Some(audit) = &audit {
                audit.workspace(root)?;
            }
            if !is_inherited {
                let owner = owner.or(vm.guest.image.user.as_deref());
                let source = Workspace::new(store, root, vm.shape.disk).with_search_path(search_path, &vm.guest.image);
                workspace = Some(GuestCopy::send(source, vm.clone(), owner, git, folder, updates)?);
            }
        }
        // A sandbox without traffic pays for no thread.
        let waiting = Arc::clone(&gateway);
        vm.monitor.on_network_knock(!gateway.ports().is_empty(), move |dialler| waiting.start(dialler));

        let (hostname, outlives_commands) = (spec.name.unwrap_or(HOSTNAME).into(), spec.outlives_commands);
        let trust = spec.ca_pem.map(|pem| protocol::Granted { ca_pem: Some(pem.as_bytes().to_vec().into()) });
        let instance = Self { vm, gateway, audit, workspace, running_since, hostname, outlives_commands, trust };
        Ok((Arc::new(instance), connection))
    }

    /// Gives the guest the time and fresh randomness, and lets its processes run.
    pub fn wake(&self, mut connection: Connection) -> Result<()> {
        connection.send(&[self.wake_request()])?;
        connection.expect_awake()
    }

    /// Wakes the guest and starts `command` in one write, with the variables for the secrets beneath its own.
    pub fn wake_and_run(self: &Arc<Self>, connection: Connection, command: &Command) -> Result<Process> {
        let start = command.request(&self.vm.guest.image, &self.gateway.variables())?;
        if let Some(audit) = &self.audit {
            audit.command(Invocation::new(&start, command.timeout))?;
        }
        Process::start(self.clone(), connection, Some(self.wake_request()), start, command.timeout)
    }

    pub fn connect(&self) -> Result<Connection> {
        Connection::open(self.vm.clone())
    }

    /// Whether the agent answers `request`, which takes it no work, within its grace. If not, the sandbox goes on.
    pub fn confirms(&self, request: Request) -> bool {
        let Ok(connection) = self.connect() else { return false };
        let grace = connection.grace();
        connection.undiagnosed().with_timeout(grace).is_answered(request)
    }

    /// Passes on what the guest has written to the network, and closes that. The agent may hold some: `has_unsent`.
    pub fn close_network(&self, has_unsent: bool) {
        if has_unsent && let Ok(connection) = self.connect() {
            connection.undiagnosed().with_timeout(DRAIN_TIME).is_answered(Request::Drain);
        }
        self.gateway.finish();
    }

    /// Closes the network and then the log, which so has every connection's end. Only the first call counts.
    pub fn end(&self, reason: Reason, report: Option<&Report>, caught_up: bool) {
        self.gateway.finish();
        if let Some(audit) = &self.audit {
            audit.end(reason, report, caught_up);
        }
    }

    fn wake_request(&self) -> Request {
        wake_request(&self.hostname, &self.vm.monitor.limits(), self.gateway.granted().or(self.trust.clone()))
    }
}

impl Transport for Instance {
    fn open_socket(&self) -> Result<UnixStream> {
        self.vm.open_socket()
    }

    fn timeout(&self) -> Duration {
        self.vm.timeout()
    }

    fn explain(&self, symptom: &io::Error) -> Error {
        self.vm.explain(symptom)
    }

    fn kill(&self, id: u64) {
        if !(self.outlives_commands && self.confirms(Request::Kill { id })) {
            self.vm.monitor.end(Error::new(ErrorKind::Limit, "the sandbox was killed to stop a command", ""));
        }
    }

    fn notice(&self, id: u64) -> Option<Notice> {
        self.gateway.notice(id)
    }
}

fn describe(vm: &Vm, gateway: &Gateway, lineage: Lineage) -> StartEvent {
    let limits = vm.monitor.limits();
    StartEvent {
        image: Text::new(&vm.guest.image.name),
        mounts: List::of_mounts(vm.guest.mounts()),
        lineage,
        start: vm.origin,
        cpus: vm.shape.cpus,
        memory_bytes: vm.shape.memory,
        disk_bytes: vm.shape.disk,
        pids: limits.pids,
        cpu_time: limits.cpu_time,
        jail: vm.monitor.jail().map(Jail::from),
        grants: Granted::new(&gateway.grants()),
    }
}
