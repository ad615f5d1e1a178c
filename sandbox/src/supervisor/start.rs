//! Starting the guest: of a new sandbox, of a stopped one, and of one that stopped for being idle.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex};

use cinderbox_snapshot::{IMAGE_FILE, Mount, Snapshot, WorkingSet};
use cinderbox_vmm::control::Paging;
use rustix::event::EventfdFlags;

use super::Supervisor;
use super::expiry::Deadline;
use super::folder::Folder;
use super::state::{Phase, State};
use super::time_limits::TimeLimits;
use super::wire::{Answer, Expiry, Plan, Record, Status, Stopped, Used};
use crate::audit::{Audit, Lineage};
use crate::base::{Context, Error, ErrorKind, Result, lock, path_from_bytes};
use crate::instance::{Instance, Spec, WorkspaceSpec};
use crate::network::Handover;
use crate::store::mounts::Attachment;
use crate::store::{Store, scratch, staging};
use crate::types::{Diagnostics, Limits, Origin};
use crate::vm::{Boot, Source, host};

/// What every guest of one sandbox starts with.
struct Launch<'a> {
    store: &'a Store,
    folder: &'a Folder,
    name: &'a str,
    record: &'a Record,
    audit_id: Option<String>,
    kvm: File,
}

impl Supervisor {
    /// Starts the guest. Only then does a new sandbox's folder get its name.
    pub(super) fn start(plan: Plan, files: Vec<OwnedFd>) -> Result<(Self, UnixListener, Answer)> {
        let mut files = files.into_iter().map(File::from);
        let mut next_file = || files.next().ok_or(io::Error::from_raw_os_error(libc::EMFILE)).to("receive a file");
        let (kvm, store) = (next_file()?, Store::at(path_from_bytes(&plan.store))?);
        let (staged, folder) = (Folder(path_from_bytes(&plan.staging).into()), Folder::of(&store, &plan.name));
        let (lock, listener) = staged.occupy()?.ok_or_else(|| taken(&plan.name))?;
        let stored = staged.record().on("read", &staged.0)?;
        let stopped = plan.resume.as_ref().map(|record| take_over(&folder, &stored, record, &plan.name)).transpose()?;
        let record = plan.resume.clone().unwrap_or(stored);
        let audit_id = stopped.as_ref().map_or(&plan.audit_id, |stopped| &stopped.audit_id).clone();
        let launch = Launch {
            store: &store,
            folder: &staged,
            name: &plan.name,
            record: &record,
            audit_id: audit_id.clone(),
            kvm,
        };
        let instance = match &stopped {
            Some(stopped) => launch.resume(
                stopped,
                Spec { grants: plan.grants.clone(), ..Spec::default() },
                plan.has_work == Some(true),
            )?,
            None => {
                let (_staging_lock, kernel) = (next_file()?, plan.boot.is_some().then(next_file).transpose()?);
                let instance = launch.create(&plan, kernel)?;
                staging::rename(&staged.0, &folder.0)?;
                instance
            }
        };
        let answer = match &instance.workspace {
            Some(workspace) if plan.git.is_some() => Answer::Started(workspace.warnings.clone()),
            _ => Answer::Done,
        };
        let Stopped { expiry, used, time_limits, .. } =
            stopped.unwrap_or_else(|| Stopped { expiry: Expiry::after(record.terms.ttl, None), ..Stopped::default() });
        // A guest that has booted gives the ids of the earlier one's commands out again.
        let time_limits = if instance.vm.origin == Origin::Restored { time_limits } else { Vec::new() };
        let supervisor = Self {
            store,
            folder,
            name: plan.name,
            record,
            audit_id,
            is_transient: plan.transient,
            state: Mutex::new(State::new(instance, used)),
            resumed: Condvar::new(),
            bell: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).to("create an eventfd")?,
            deadline: Mutex::new(Deadline::new(expiry.stop_after.map_or(expiry, Expiry::stopping_after))),
            time_limits: Mutex::new(TimeLimits::with_left(&time_limits)),
            turn: Mutex::default(),
            caught_up: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            _lock: lock,
        };
        Ok((supervisor, listener, answer))
    }

    /// If this fails, the sandbox stays as it was.
    pub(super) fn start_again(&self) -> Result<()> {
        let _turn = lock(&self.turn);
        if let Some(ending) = lock(&self.state).ending.clone() {
            return Err(ending);
        }
        let dormant = match self.phase() {
            Phase::Running(_) => return Ok(()),
            Phase::Idle(dormant) => dormant,
            Phase::Stopped => return Err(self.folder.was_stopped()),
        };
        let Self { store, folder, name, record, .. } = self;
        let launch =
            Launch { store, folder, name, record, audit_id: self.audit_id.clone(), kvm: host::open_kvm(false)? };
        let handover = Handover { published: dormant.published.clone(), ..Handover::default() };
        let spec = Spec { grants: dormant.grants.clone(), handover, ..Spec::default() };
        let instance = launch.resume(&dormant.stopped, spec, true)?;
        *lock(&self.time_limits) = TimeLimits::with_left(&dormant.stopped.time_limits);
        let mut state = lock(&self.state);
        (state.phase, state.last_used) = (Phase::Running(instance), std::time::Instant::now());
        drop(state);
        self.ring();
        Ok(())
    }
}

/// Checks that the sandbox in `folder` is still the stopped one that was meant, and gives it its new `record`.
fn take_over(folder: &Folder, stored: &Record, record: &Record, name: &str) -> Result<Stopped> {
    let stopped = folder.stopped()?.filter(|_| stored.id == record.id).ok_or_else(|| taken(name))?;
    if minicbor::to_vec(stored).ok() != minicbor::to_vec(record).ok() {
        folder.replace_record(record)?;
    }
    Ok(stopped)
}

fn taken(name: &str) -> Error {
    Error::new(ErrorKind::Exists, format!("someone else is at work on the sandbox {name}"), "try again")
}

impl Launch<'_> {
    fn create(&self, plan: &Plan, kernel: Option<File>) -> Result<Arc<Instance>> {
        let (Record { shape, parent, terms, mounts, .. }, folder) = (self.record, &self.folder.0);
        let source = match plan.boot.clone().zip(kernel) {
            Some((guest, kernel)) => {
                let image = File::open(folder.join(IMAGE_FILE)).on("open the image in", folder)?;
                Source::Boot(Box::new(Boot { can_be_saved: true, ..Boot::new(*shape, kernel, image, guest) }))
            }
            None => Source::Restore(Snapshot::open(folder)?.into()),
        };
        let new_mounts = mounts.iter().flatten().cloned().enumerate().skip(source.machine().1.mounts().len());
        let new_mounts = new_mounts.map(|(index, mount)| Attachment::open(mount, folder.join(Mount::file_name(index))));
        let source = source.with_new_mounts(new_mounts.collect::<Result<_>>()?);
        let git = plan.git.clone().unwrap_or_default();
        let workspace = terms.workspace.as_ref().map(|root| WorkspaceSpec {
            root: path_from_bytes(root),
            owner: terms.user.as_deref(),
            search_path: None,
            git: &git,
            folder: Some(folder),
            is_inherited: parent.is_some(),
            updates: terms.update_workspace == Some(true),
        });
        let spec = Spec {
            paging: paging(&source, plan.has_work == Some(true)),
            diagnostics: Diagnostics { console: plan.console, trace: false },
            grants: plan.grants.clone(),
            workspace,
            ..Spec::default()
        };
        let instance = self.run(source, spec, Used::default())?;
        // It holds the room for why the sandbox ends, even if that is a full disk.
        self.folder.write_status(&Status::default()).on("write to", folder)?;
        Ok(instance)
    }

    /// The sandbox counts as stopped until its guest has answered, so a start that fails or is killed loses nothing.
    fn resume(&self, stopped: &Stopped, mut spec: Spec<'_>, has_work: bool) -> Result<Arc<Instance>> {
        scratch::remove_old(&self.folder.0, 0)?;
        let source = Source::Restore(Snapshot::open(&self.folder.0)?.into());
        (spec.paging, spec.handover.totals) = (paging(&source, has_work), stopped.used.network);
        let instance = self.run(source, spec, stopped.used)?;
        self.folder.unmark_stopped()?;
        Ok(instance)
    }

    fn run(&self, mut source: Source, spec: Spec<'_>, used: Used) -> Result<Arc<Instance>> {
        let Record { snapshot, parent, terms, .. } = self.record;
        let audit = self.record.open_log(self.name, self.audit_id.clone())?;
        let lineage = Lineage { snapshot: snapshot.clone(), parent: parent.clone(), ttl: terms.ttl };
        let spec = Spec {
            limits: Limits { cpu_spent: used.host.cpu, ..terms.limits },
            name: Some(self.name),
            audit: audit.map(|log| (Arc::new(Audit::new(log).after(used.commands)), lineage)),
            outlives_commands: true,
            folder: Some(&self.folder.0),
            ..spec
        };
        if let Source::Restore(restore) = &mut source {
            // They would be a sixth of an idle supervisor's memory. A save takes them from the folder.
            restore.snapshot.manifest.guest.working_sets = Vec::new();
        }
        let (instance, connection) = Instance::start(self.store, &self.kvm, source, spec)?;
        instance.wake(connection).inspect_err(|error| _ = instance.vm.monitor.end(error.clone()))?;
        Ok(instance)
    }
}

/// Unless it `has_work` waiting, the guest may stay idle, so it gets no private page before it writes to one.
fn paging(source: &Source, has_work: bool) -> Paging {
    let set = source.machine().1.working_sets.first().cloned().unwrap_or_default();
    Paging::Ahead(if has_work { set } else { WorkingSet { read: set.read, ..WorkingSet::default() } })
}
