//! The detached process that owns one lasting sandbox: it serves the sandbox's socket and enforces its lifetime.

mod requests;
mod save;

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cinderbox_snapshot::{IMAGE_FILE, STATE_FILE, Snapshot};
use cinderbox_vmm::control;

use super::GrantsInfo;
use super::folder::Folder;
use super::lifetime::Expiry;
use super::wire::{Answer, Plan, Status};
use crate::audit::{Audit, Lineage, Log, Reason};
use crate::command::path;
use crate::error::Context;
use crate::gateway::Gateway;
use crate::link::Link;
use crate::options::Watch;
use crate::vm::{Boot, Source, Vm};
use crate::{Error, ErrorKind, Report, Result, Store, lock, staging, start};

/// A guest that floods its console makes the status file change no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);

struct Supervisor {
    store: Store,
    folder: Folder,
    vm: Vm,
    gateway: Arc<Gateway>,
    expiry: Mutex<Expiry>,
    /// Saves take turns, and the end waits for its turn too.
    saving: Mutex<()>,
    last_pause: Mutex<Option<Duration>>,
    audit: Option<Audit>,
    /// Whether the audit log had all of the guest's reports when the sandbox was removed.
    caught_up: AtomicBool,
    abandoned: AtomicBool,
    _lock: File,
}

/// Runs as the whole of a process whose standard input is a socket to its creator.
pub fn main() -> ! {
    // SAFETY: this process has one thread. Its creator reaps the parent, and the child belongs to nobody.
    if unsafe { libc::fork() } != 0 {
        std::process::exit(0);
    }
    let _ = (rustix::process::setsid(), rustix::process::chdir("/"));
    // SAFETY: nothing else in this process uses its standard input.
    let creator: &UnixStream = Box::leak(Box::new(unsafe { UnixStream::from_raw_fd(0) }));
    if let Ok(Some((plan, files))) = control::receive(creator) {
        match Supervisor::start(&plan, files) {
            Ok((supervisor, listener)) => match control::send(creator, &Answer::Done, &[]) {
                Ok(()) => Arc::new(supervisor).serve(listener, plan.transient.then_some(creator)),
                // Nobody has learnt of this sandbox.
                Err(_) => {
                    supervisor.audit.as_ref().inspect(|audit| audit.end(Reason::Abandoned, None, false));
                    drop(staging::discard(&supervisor.store, &supervisor.folder.0));
                }
            },
            Err(error) => drop(control::send(creator, &Answer::Failed(error), &[])),
        }
    }
    std::process::exit(0)
}

impl Supervisor {
    fn start(plan: &Plan, files: Vec<OwnedFd>) -> Result<(Self, UnixListener)> {
        let mut files = files.into_iter().map(File::from);
        let mut next_file = || files.next().ok_or(std::io::Error::from_raw_os_error(libc::EMFILE)).to("receive a file");
        let (kvm, _staging_lock) = (next_file()?, next_file()?);
        let (store, staged) = (Store::at(path(&plan.store))?, Folder(path(&plan.staging).into()));
        let record = staged.record().on("read", &staged.0)?;
        let source = match plan.boot.clone() {
            Some(guest) => {
                let image = File::open(staged.0.join(IMAGE_FILE)).on("open the image in", &staged.0)?;
                Source::Boot(Box::new(Boot {
                    shape: record.shape,
                    kernel: next_file()?,
                    image,
                    guest,
                    for_template: false,
                }))
            }
            None => start::idle_source(Snapshot::open(&staged.0)?.into()),
        };
        let watch = Watch { console: plan.console, trace: false };
        let vm = Vm::launch(&store, &kvm, source, record.terms.limits, watch)?;
        let gateway = Arc::clone(Gateway::open(&store, &plan.grants, &vm)?);
        let (_lock, listener) = staged.occupy().on("write to", &staged.0)?;
        let _ = fs::remove_file(staged.0.join(STATE_FILE));

        let (mut agent, _) = vm.first_connection()?;
        let is_fork = record.parent.is_some();
        let log = record.terms.audit.map(|file| Log::open(path(&file), plan.audit_id.clone(), Some(&plan.name)));
        let audit = log.transpose()?.map(Audit::new);
        if let Some(audit) = &audit {
            audit.start(&vm, Lineage { snapshot: record.snapshot, parent: record.parent, ttl: record.terms.ttl })?;
        }
        if let Some(root) = record.terms.workspace.as_ref().map(path) {
            audit.iter().try_for_each(|audit| audit.workspace(root))?;
            if !is_fork {
                crate::workspace::install(&store, &vm, root, record.terms.user.as_deref(), &staged.0)?;
                agent.stream().deadline = Instant::now().checked_add(vm.monitor.patience());
            }
        }
        gateway.attend(&vm);
        agent
            .send([vm.wake(&plan.name)])
            .and_then(|()| agent.expect_awake())
            .map_err(|symptom| vm.explain(&symptom))?;
        let folder = Folder::of(&store, &plan.name);
        staging::rename(&staged.0, &folder.0)?;
        let expiry = Mutex::new(Expiry::after(record.terms.ttl, None));
        let (saving, last_pause, caught_up, abandoned) = Default::default();
        let this = Self { store, folder, vm, gateway, expiry, saving, last_pause, audit, caught_up, abandoned, _lock };
        Ok((this, listener))
    }

    /// Returns when the sandbox has ended, which it does at the latest with `tie`.
    fn serve(self: Arc<Self>, listener: UnixListener, tie: Option<&'static UnixStream>) {
        let (supervisor, follower) = (Arc::clone(&self), Arc::clone(&self));
        let followed = tie.map_or(Ok(()), |tie| spawn(move || follower.end_with(tie)));
        if let Err(error) = followed.and_then(|()| spawn(move || supervisor.accept(&listener))).to("start a thread") {
            self.vm.monitor.end(error);
        }
        let expired = loop {
            // A full disk only makes the logs of a dead sandbox older.
            let _ = self.folder.write_status(&self.status());
            let left = lock(&self.expiry).left();
            if left.is_zero() {
                let _ = self.save_at_expiry();
                self.vm.monitor.end(Error::new(ErrorKind::Limit, "its time to live ran out", "give it a longer --ttl"));
                break true;
            }
            if self.vm.monitor.wait_for_news(left) && self.vm.monitor.wait_for_ending(STATUS_INTERVAL).is_some() {
                break false;
            }
        };
        let _turn = lock(&self.saving);
        self.gateway.finish();
        self.end_audit(expired);
        if expired {
            let _ = staging::discard(&self.store, &self.folder.0);
        } else if self.abandoned.load(Ordering::SeqCst) {
            // A creator that was killed has left its checkpoints too.
            let _ = (staging::discard(&self.store, &self.folder.0), staging::sweep(&self.store));
        } else {
            let _ = self.folder.write_status(&self.status());
        }
    }

    fn end_with(&self, mut tie: &UnixStream) {
        // Nothing more is ever sent.
        let _ = tie.read_exact(&mut [0]);
        self.abandoned.store(true, Ordering::SeqCst);
        self.vm.monitor.end(Error::new(ErrorKind::NotFound, "the sandbox was removed", ""));
    }

    fn end_audit(&self, expired: bool) {
        let (Some(audit), Some(ending)) = (&self.audit, self.vm.monitor.ending()) else { return };
        let report = Report::from(&ending);
        let reason = match ending.kind() {
            ErrorKind::Limit if expired => Reason::Ttl,
            ErrorKind::Limit => Reason::TimeLimit,
            ErrorKind::NotFound if self.abandoned.load(Ordering::SeqCst) => Reason::Abandoned,
            ErrorKind::NotFound => Reason::Removed,
            _ => Reason::of_ending(report.ending),
        };
        audit.end(reason, Some(&report), self.caught_up.load(Ordering::SeqCst));
    }

    fn status(&self) -> Status {
        let monitor = &self.vm.monitor;
        let (console, log) = monitor.logs();
        Status {
            supervisor_pid: std::process::id(),
            monitor_pid: monitor.pid(),
            console,
            log,
            usage: monitor.usage().map(|usage| (usage.cpu, usage.peak_memory_bytes)),
            last_pause: *lock(&self.last_pause),
            ending: monitor.ending(),
            expires_at: lock(&self.expiry).date(),
            jail: monitor.jail(),
            grants: Some(GrantsInfo::from(&self.gateway.grants())),
            denials: Some(self.gateway.notices()),
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().spawn(work).map(drop)
}
