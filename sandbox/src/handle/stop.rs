//! Stopping and starting a named sandbox, and working on the folder of one that has no supervisor.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::remote::{Remote, SUPERVISOR_TIMEOUT};
use super::{Sandbox, defaults, spawn};
use crate::audit::Log;
use crate::base::{Context, Error, ErrorKind, Result, to_bytes};
use crate::instance::disk_only;
use crate::store::Store;
use crate::supervisor::folder::Folder;
use crate::supervisor::wire::{HostId, Plan, Record, Request, Stopped};
use crate::types::{Grants, Limits, Options, Secret};
use crate::vm::host;

impl Sandbox {
    /// Saves memory, processes and disk durably, and ends all of the sandbox's processes on the host. If that fails, it
    /// goes on. Its network connections end, and commands lose their callers but go on after a start.
    ///
    /// Its time to live goes on running. Stopping it again changes nothing.
    pub fn stop(&self) -> Result<()> {
        match self.remote.ask_and_watch(&Request::Stop, &[]) {
            Err(error) if error.kind() != ErrorKind::Stopped => {
                Err(error.prefixed(format_args!("cannot stop {}", self.name())))
            }
            _ => {
                // The lock is the last thing that its supervisor gives up.
                let has_left = || Ok((!self.is_running() || !self.remote.folder.is_stopped()).then_some(()));
                retry(&self.remote, has_left)
            }
        }
    }

    /// Resumes a stopped sandbox, with the secrets' values from this process's variables. If that fails, it stays
    /// stopped. Starting one that runs changes nothing.
    pub fn start(&self) -> Result<()> {
        start(&self.store, &self.remote, None, false)
    }

    /// Like [`start`](Self::start), but a sandbox that has no supervisor gets the grants and limits of `options` in place
    /// of its own: `grants` but for the workspace, `pids`, `cpu_time`, `strict_jail`, `start_timeout`, and `audit` if that
    /// is set. The handle that is returned knows them, and its commands get the new secrets' variables.
    pub fn start_with(&self, options: &Options) -> Result<Self> {
        start(&self.store, &self.remote, Some(options), false)?;
        self.store.sandbox(self.name())
    }

    /// Keeps only the disk of a stopped sandbox, with all that its processes had written. Its next start is a boot.
    #[doc(hidden)]
    pub fn drop_memory(&self) -> Result<()> {
        let folder = &self.remote.folder;
        let runs = || Error::invalid(format!("the sandbox {} is not stopped", self.name()), "stop it first");
        let locked = || if folder.is_stopped() { lock_stopped(folder) } else { Err(runs()) };
        let _lock = retry(&self.remote, locked)?;
        let dropped = disk_only::drop_memory(&self.store, &folder.0, self.record.terms.limits, |manifest| {
            folder.replace_stopped_state(manifest)
        });
        dropped.map_err(|error| error.prefixed(format_args!("cannot drop the memory of {}", self.name())))
    }

    /// Has the supervisor do `request`, or else `edit`s what was stored when the sandbox stopped.
    pub(super) fn ask_or_edit(&self, request: &Request, edit: impl Fn(&mut Stopped) -> Result<()>) -> Result<()> {
        let ask = || self.remote.ask_and_watch(request, &[]).map(drop);
        self.ask_or_lock(ask, |mut stopped| edit(&mut stopped).and_then(|()| self.remote.folder.mark_stopped(&stopped)))
    }

    /// Calls `ask`. If the sandbox turns out to be stopped, it calls `work` instead, while nobody can start it.
    pub(super) fn ask_or_lock<T>(&self, ask: impl Fn() -> Result<T>, work: impl Fn(Stopped) -> Result<T>) -> Result<T> {
        retry(&self.remote, || match ask() {
            Err(error) if error.kind() == ErrorKind::Stopped => {
                lock_stopped(&self.remote.folder)?.map(|(_lock, stopped)| work(stopped)).transpose()
            }
            other => other.map(Some),
        })
    }
}

/// If it `has_work` waiting, the pages for that are mapped ahead.
pub fn start(store: &Store, remote: &Remote, options: Option<&Options>, has_work: bool) -> Result<()> {
    let started = retry(remote, || match remote.ask_and_watch(&Request::Start, &[]) {
        Err(error) if error.kind() == ErrorKind::Stopped => match resume(store, remote, options, has_work) {
            // Someone else has the folder, and may be starting it too.
            Err(error) if error.kind() == ErrorKind::Exists => Ok(None),
            other => other.map(Some),
        },
        // A supervisor that is older than the request never stops.
        Err(error) if error.kind() == ErrorKind::Invalid && !remote.folder.is_stopped() && remote.is_on_this_host() => {
            Ok(Some(()))
        }
        other => other.map(|_| Some(())),
    });
    started.map_err(|error| error.prefixed(format_args!("cannot start {}", remote.name)))
}

/// The grants of a stopped sandbox. It names every secret that has no value.
pub fn grants_from_env(folder: &Folder, record: &Record) -> Result<Grants> {
    let mut grants = folder
        .stopped()?
        .ok_or_else(|| Error::new(ErrorKind::Exists, "it has just started", "try again"))?
        .grants(record);
    let mut missing: Vec<_> = grants.secrets.iter().map(Secret::variable).collect();
    missing.retain(|variable| std::env::var_os(variable).is_none());
    missing.sort_unstable();
    missing.dedup();
    if !missing.is_empty() {
        let message = format!("it needs secrets that are not set in cinderbox's environment: {}", missing.join(", "));
        return Err(Error::invalid(message, "their values are never stored, so export those variables again"));
    }
    grants.secrets = grants.secrets.iter().map(Secret::with_value_from_env).collect::<Result<_>>()?;
    Ok(grants)
}

fn resume(
    store: &Store,
    Remote { name, folder, .. }: &Remote,
    options: Option<&Options>,
    has_work: bool,
) -> Result<()> {
    let mut record = Record { host: HostId::of_this_host(), ..folder.record().on("read", &folder.0)? };
    let grants = match options {
        None => grants_from_env(folder, &record)?,
        Some(options) => {
            record.terms.limits = Limits { wait_for_space: record.terms.limits.wait_for_space, ..options.limits() };
            if let Some(path) = &options.audit {
                record.terms.audit = Some(to_bytes(Log::open(path, None, Some(name))?.path()));
            }
            defaults::replace_secrets(store, &mut record.terms, &options.grants)?;
            Grants { workspace: Stopped::default().grants(&record).workspace, ..options.grants.clone() }
        }
    };
    let (kvm, socket) = (host::open_kvm(false)?, spawn::supervisor(store)?);
    let plan = Plan {
        store: to_bytes(store.root()),
        staging: to_bytes(&folder.0),
        name: name.clone(),
        boot: None,
        console: false,
        audit_id: None,
        grants,
        transient: false,
        git: None,
        resume: Some(record),
        has_work: Some(has_work),
    };
    spawn::instruct(store, &socket, &plan, &[kvm.as_fd()]).map(drop).map_err(|error| {
        match error.io_source().map(io::Error::kind) {
            Some(io::ErrorKind::AddrInUse) => error.with_remedy(format!(
                "free that port, or move it with `cinderbox update {name} --unpublish PORT -p PORT`"
            )),
            _ => error,
        }
    })
}

fn lock_stopped(folder: &Folder) -> Result<Option<(File, Stopped)>> {
    let Some(lock) = folder.lock()? else { return Ok(None) };
    Ok(folder.stopped()?.map(|stopped| (lock, stopped)))
}

/// Calls `attempt` until it has a result, while someone else has the sandbox's folder.
pub fn retry<T>(remote: &Remote, attempt: impl Fn() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    while began.elapsed() < remote.timeout.saturating_add(SUPERVISOR_TIMEOUT) {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(250)));
    }
    let message = format!("another process does not let go of the sandbox {}", remote.name);
    Err(Error::new(ErrorKind::Host, message, "try again later"))
}
