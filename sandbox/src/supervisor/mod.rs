//! The detached process that keeps one named sandbox: it serves the sandbox's socket and enforces its lifetime.
//!
//! There is no daemon. Each sandbox has a supervisor of its own, and a [`folder`] through which anyone finds it.

mod expiry;
pub mod folder;
#[cfg(test)]
mod recorded;
mod requests;
mod save;
pub mod wire;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use cinderbox_snapshot::{IMAGE_FILE, Mount, STATE_FILE, Snapshot, WorkingSet};
use cinderbox_vmm::control::{self, Paging};
use rustix::process::{Resource, Rlimit};

use self::expiry::Expiry;
use self::folder::Folder;
use self::save::Pause;
use self::wire::{Answer, Plan, Record, Status};
use crate::audit::{Audit, Lineage, Log, Reason};
use crate::base::{Context, Error, ErrorKind, Result, lock, path_from_bytes};
use crate::instance::{Instance, Spec, WorkspaceSpec};
use crate::store::mounts::Attachment;
use crate::store::{Store, staging};
use crate::types::{Diagnostics, GrantsInfo, Report};
use crate::vm::{Boot, Source};
use crate::workspace::NamedWorkspace;

/// A guest that floods its console makes the status file change no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);

struct Supervisor {
    store: Store,
    folder: Folder,
    instance: Arc<Instance>,
    expiry: Mutex<Expiry>,
    /// Saves take turns, and the end waits for its turn too.
    saving: Mutex<()>,
    pause: Mutex<Pause>,
    resumed: Condvar,
    /// Whether the audit log had all of the guest's reports when the sandbox was removed.
    caught_up: AtomicBool,
    /// The creator of a transient sandbox has gone.
    abandoned: AtomicBool,
    _lock: File,
}

/// Runs as the whole of a process whose standard input is a socket to its creator.
pub fn main() -> ! {
    // SAFETY: this process has one thread. Its creator reaps the parent, and the child belongs to nobody.
    if unsafe { libc::fork() } != 0 {
        std::process::exit(0);
    }
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir("/");
    // The usual soft limit is too low for a sandbox's commands and connections.
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // SAFETY: nothing else in this process uses its standard input.
    let creator: &UnixStream = Box::leak(Box::new(unsafe { UnixStream::from_raw_fd(0) }));
    if let Ok(Some((plan, files))) = control::receive(creator) {
        match Supervisor::start(&plan, files) {
            Ok((supervisor, listener)) => match control::send(creator, &supervisor.answer_to(&plan), &[]) {
                Ok(()) => Arc::new(supervisor).serve(listener, plan.transient.then_some(creator)),
                // Nobody has learnt of this sandbox.
                Err(_) => {
                    supervisor.instance.end(Reason::Abandoned, None, false);
                    let _ = staging::discard(&supervisor.store, &supervisor.folder.0);
                }
            },
            Err(error) => drop(control::send(creator, &Answer::Failed(error), &[])),
        }
    }
    std::process::exit(0)
}

impl Supervisor {
    /// Starts the guest, and then gives the sandbox's folder its name.
    fn start(plan: &Plan, files: Vec<OwnedFd>) -> Result<(Self, UnixListener)> {
        let mut files = files.into_iter().map(File::from);
        let mut next_file = || files.next().ok_or(io::Error::from_raw_os_error(libc::EMFILE)).to("receive a file");
        let (kvm, _staging_lock) = (next_file()?, next_file()?);
        let store = Store::at(path_from_bytes(&plan.store))?;
        let staged = Folder(path_from_bytes(&plan.staging).into());
        let Record { shape, snapshot, parent, terms, mounts, .. } = staged.record().on("read", &staged.0)?;
        let source = match plan.boot.clone() {
            Some(guest) => {
                let image = File::open(staged.0.join(IMAGE_FILE)).on("open the image in", &staged.0)?;
                Source::Boot(Box::new(Boot {
                    shape,
                    kernel: next_file()?,
                    image,
                    guest,
                    for_template: false,
                    can_be_saved: true,
                    mounts: Vec::new(),
                    empty_disks: 0,
                }))
            }
            None => Source::Restore(Snapshot::open(&staged.0)?.into()),
        };
        let new_mounts = mounts.into_iter().flatten().enumerate().skip(source.machine().1.mounts().len());
        let new_mounts =
            new_mounts.map(|(index, mount)| Attachment::open(mount, staged.0.join(Mount::file_name(index))));
        let source = source.with_new_mounts(new_mounts.collect::<Result<_>>()?);
        // The guest may stay idle, so it gets no private page before it writes to one.
        let read = source.machine().1.working_sets.first().map(|set| set.read.clone()).unwrap_or_default();
        let (lock, listener) = staged.occupy().on("write to", &staged.0)?;
        let _ = fs::remove_file(staged.0.join(STATE_FILE));

        let git = plan.git.clone().unwrap_or_default();
        let workspace = terms.workspace.as_ref().map(|root| WorkspaceSpec {
            root: path_from_bytes(root),
            owner: terms.user.as_deref(),
            search_path: None,
            git: &git,
            folder: Some(&staged.0),
            is_inherited: parent.is_some(),
            updates: terms.update_workspace == Some(true),
        });
        let log = terms.audit.map(|file| Log::open(path_from_bytes(&file), plan.audit_id.clone(), Some(&plan.name)));
        let lineage = Lineage { snapshot, parent, ttl: terms.ttl };
        let spec = Spec {
            paging: Paging::Ahead(WorkingSet { read, ..WorkingSet::default() }),
            limits: terms.limits,
            diagnostics: Diagnostics { console: plan.console, trace: false },
            name: Some(&plan.name),
            grants: plan.grants.clone(),
            audit: log.transpose()?.map(|log| (Arc::new(Audit::new(log)), lineage)),
            workspace,
            outlives_commands: true,
            ca_pem: None,
        };
        let (instance, connection) = Instance::start(&store, &kvm, source, spec)?;
        instance.wake(connection)?;

        // It holds the room for why the sandbox ends, even if that is a full disk.
        staged.write_status(&Status::default()).on("write to", &staged.0)?;
        let folder = Folder::of(&store, &plan.name);
        staging::rename(&staged.0, &folder.0)?;
        let supervisor = Self {
            store,
            folder,
            instance,
            expiry: Mutex::new(Expiry::after(terms.ttl, None)),
            saving: Mutex::default(),
            pause: Mutex::default(),
            resumed: Condvar::new(),
            caught_up: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            _lock: lock,
        };
        Ok((supervisor, listener))
    }

    fn answer_to(&self, plan: &Plan) -> Answer {
        match &self.instance.workspace {
            Some(workspace) if plan.git.is_some() => Answer::Started(workspace.warnings.clone()),
            _ => Answer::Done,
        }
    }

    /// Returns when the sandbox has ended, which it does at the latest when its `liveness` socket closes.
    fn serve(self: Arc<Self>, listener: UnixListener, liveness: Option<&'static UnixStream>) {
        let monitor = &self.instance.vm.monitor;
        if let Err(error) = self.start_threads(listener, liveness).to("start a thread") {
            monitor.end(error);
        }
        let expired = loop {
            // A full disk only makes the logs of a dead sandbox older.
            let _ = self.folder.write_status(&self.status());
            let left = lock(&self.expiry).left();
            if left.is_zero() {
                let _ = self.save_at_expiry();
                monitor.end(Error::new(ErrorKind::Limit, "its time to live ran out", "give it a longer --ttl"));
                break true;
            }
            if monitor.wait_for_news(left) && monitor.wait_for_ending(STATUS_INTERVAL).is_some() {
                break false;
            }
        };
        let _turn = lock(&self.saving);
        self.end_instance(expired);
        if expired {
            let _ = staging::discard(&self.store, &self.folder.0);
        } else if self.abandoned.load(Ordering::SeqCst) {
            let _ = staging::discard(&self.store, &self.folder.0);
            // A creator that was killed has left its checkpoints too.
            staging::sweep(&self.store);
        } else {
            let _ = self.folder.write_last_status(&self.status());
        }
    }

    fn start_threads(
        self: &Arc<Self>,
        listener: UnixListener,
        liveness: Option<&'static UnixStream>,
    ) -> io::Result<()> {
        if let Some(socket) = liveness {
            let supervisor = Arc::clone(self);
            spawn(move || supervisor.end_with(socket))?;
        }
        let supervisor = Arc::clone(self);
        spawn(move || supervisor.accept(&listener))
    }

    fn end_with(&self, mut liveness: &UnixStream) {
        // Nothing more is ever sent.
        let _ = liveness.read_exact(&mut [0]);
        self.abandoned.store(true, Ordering::SeqCst);
        // Nobody is left to tell of a failure.
        let _ = self.save_workspace();
        self.instance.vm.monitor.end(Error::new(ErrorKind::NotFound, "the sandbox was removed", ""));
    }

    fn save_workspace(&self) -> Result<()> {
        let record = self.folder.record().on("read", &self.folder.0)?;
        let is_wanted = record.terms.save_if_abandoned == Some(true) && self.instance.vm.monitor.ending().is_none();
        let Some(workspace) = record.workspace(&self.store).filter(|_| is_wanted) else { return Ok(()) };
        let name = self.folder.0.file_name().unwrap_or_default().to_string_lossy();
        NamedWorkspace::open(workspace, &self.folder.0, self.instance.clone())?.conclude(&name, false).map(drop)
    }

    fn end_instance(&self, expired: bool) {
        let Some(ending) = self.instance.vm.monitor.ending() else { return };
        let report = Report::from(&ending);
        let reason = match ending.kind() {
            ErrorKind::Limit if expired => Reason::Ttl,
            ErrorKind::Limit => Reason::TimeLimit,
            ErrorKind::NotFound if self.abandoned.load(Ordering::SeqCst) => Reason::Abandoned,
            ErrorKind::NotFound => Reason::Removed,
            _ => Reason::of_ending(report.ending),
        };
        self.instance.end(reason, Some(&report), self.caught_up.load(Ordering::SeqCst));
    }

    fn status(&self) -> Status {
        let (monitor, gateway) = (&self.instance.vm.monitor, &self.instance.gateway);
        let (console, log) = monitor.logs();
        let pause = *lock(&self.pause);
        Status {
            supervisor_pid: std::process::id(),
            monitor_pid: monitor.pid(),
            console,
            log,
            usage: monitor.usage().map(|usage| (usage.cpu, usage.peak_memory_bytes)),
            last_pause: pause.length,
            paused_ago: pause.ago(),
            connect_failure: monitor.connect_failure(),
            ending: monitor.ending(),
            expires_at: lock(&self.expiry).date(),
            jail: monitor.jail(),
            grants: Some(GrantsInfo::from(&gateway.grants())),
            denials: Some(gateway.notices()),
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().spawn(work).map(drop)
}
