//! What can be done with a lasting sandbox.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::audited;
use super::folder::Folder;
use super::remote::{PATIENCE, Remote};
use super::wire::{Answer, Note, Record, Request};
use crate::audit::{Invocation, Text};
use crate::command::{bytes, path};
use crate::error::Context;
use crate::link::Link;
use crate::staging::{self, Staging};
use crate::store::check_name;
use crate::{Command, Error, ErrorKind, Grants, Process, Result, Rule, Store, snapshots};

const MAX_FORKS: usize = 4096;

/// A handle on a sandbox that [`Store::create`] started. Dropping it leaves the sandbox running, unless that is
/// [transient](crate::Settings::transient).
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) store: Store,
    pub(crate) record: Record,
    pub(super) remote: Arc<Remote>,
    /// The supervisor of a transient sandbox ends it when this closes.
    pub(super) tie: Option<Arc<UnixStream>>,
}

impl Store {
    /// The sandbox called `name`, alive or dead.
    pub fn sandbox(&self, name: &str) -> Result<Sandbox> {
        check_name("sandbox", name)?;
        let folder = Folder::of(self, name);
        match folder.record() {
            Ok(record) => Ok(Sandbox::new(self, name, record)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::new(ErrorKind::NotFound, format!("there is no sandbox {name}"), "`cinderbox ls` lists them"))
            }
            Err(error) => {
                Err(error).on("read", &folder.0).map_err(|error| error.with_remedy("`cinderbox gc` removes it"))
            }
        }
    }

    /// Every sandbox, by name.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        Ok(self.names("sandboxes")?.iter().filter_map(|name| self.sandbox(name).ok()).collect())
    }

    /// Removes this host's dead sandboxes, and returns their names.
    pub(crate) fn remove_dead_sandboxes(&self) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        for name in self.names("sandboxes")? {
            let folder = Folder::of(self, &name);
            // A record is unreadable only if its host lost power just after writing it.
            if folder.record().map_or(true, |record| record.host.is_this_host()) && folder.remove_if_free(self)? {
                removed.push(name);
            }
        }
        Ok(removed)
    }
}

impl Sandbox {
    pub(super) fn new(store: &Store, name: &str, record: Record) -> Self {
        let patience = record.terms.limits.patience;
        let remote = Remote { name: name.into(), folder: Folder::of(store, name), host: record.host.clone(), patience };
        Self { store: store.clone(), record, remote: Arc::new(remote), tie: None }
    }

    pub fn name(&self) -> &str {
        &self.remote.name
    }

    pub(crate) fn folder(&self) -> &std::path::Path {
        &self.remote.folder.0
    }

    pub(crate) fn link(&self) -> Arc<dyn Link> {
        self.remote.clone()
    }

    /// Starts `command`. Any number may run at once, and what they leave in the background goes on.
    pub fn exec(&self, command: &Command) -> Result<Process> {
        let command = self.with_defaults(command);
        command.check()?;
        let request = command.request(&self.record.image)?;
        let invocation = self.record.terms.audit.is_some().then(|| Invocation::new(&request, command.timeout));
        let start = || Process::start(self.link(), self.remote.connect()?, None, request, command.timeout);
        match invocation {
            Some(invocation) => audited::exec(&self.remote, invocation, start),
            None => start(),
        }
    }

    /// `command`, with what it leaves open taken from the sandbox's [`Settings`](crate::Settings).
    pub(crate) fn with_defaults(&self, command: &Command) -> Command {
        let (mut command, terms) = (command.clone(), &self.record.terms);
        command.env.splice(..0, terms.env.iter().map(|(name, value)| (path(name).into(), path(value).into())));
        command.workdir = command.workdir.or(terms.workdir.as_ref().map(|workdir| path(workdir).into()));
        command.user = command.user.or(terms.user.clone());
        command.timeout = command.timeout.or(terms.timeout);
        command
    }

    /// Replaces the hosts that it may connect to, and ends the connections that are no longer allowed. The secrets'
    /// hosts stay allowed. Later forks inherit the new rules, and earlier ones keep theirs.
    pub fn set_allowed(&self, rules: &[Rule]) -> Result<()> {
        self.remote.ask(&Request::Allow(rules.into()), &[], Some(PATIENCE)).map(drop)
    }

    /// Saves memory, processes and disk as the snapshot `name`, durably. The sandbox goes on.
    pub fn save(&self, name: &str) -> Result<()> {
        let target = snapshots::vacancy(&self.store, name);
        let saved = target.and_then(|target| snapshots::publish(&self.capture()?, &target, name));
        self.log(saved, |()| vec![Note::Saved(Text::new(name))])
    }

    /// Starts `count` independent copies of this sandbox as it is now. If one fails, none is left. They share its
    /// unchanged memory and disk, and inherit its settings and grants, but no published port.
    /// Each has its whole time to live anew.
    pub fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        self.log(self.start_forks(count), |forks| forks.iter().map(|it| Note::Forked(Text::new(it.name()))).collect())
    }

    fn start_forks(&self, count: usize) -> Result<Vec<Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::invalid(
                format!("cannot make {count} forks at once"),
                format!("ask for 1 to {MAX_FORKS}"),
            ));
        }
        let (checkpoint, mut forks) = (self.checkpoint()?, Vec::new());
        for _ in 0..count {
            match checkpoint.fork() {
                Ok(fork) => forks.push(fork),
                Err(error) => {
                    forks.iter().for_each(|fork| drop(fork.remove()));
                    return Err(error);
                }
            }
        }
        Ok(forks)
    }

    /// Ends the sandbox if it runs, and removes it. Its snapshots and forks stay.
    pub fn remove(&self) -> Result<()> {
        let (Remote { name, folder, host, .. }, store) = (&*self.remote, &self.store);
        if !host.is_this_host() {
            let remedy = format!("remove it there; if that host is gone, use `cinderbox rm --force {name}`");
            return Err(Error::invalid(format!("the sandbox {name} belongs to the host {}", host.name), remedy));
        }
        let is_replaced = || folder.record().is_ok_and(|record| record.id != self.record.id);
        if !is_replaced() {
            self.remote.end(Error::new(ErrorKind::NotFound, "the sandbox was removed", ""));
        }
        let began = Instant::now();
        while !is_replaced() && !folder.remove_if_free(store)? {
            if began.elapsed() > 2 * PATIENCE {
                let remedy = "its supervisor may be stuck in the host's kernel; try again later";
                return Err(Error::new(ErrorKind::Host, format!("the sandbox {name} does not end"), remedy));
            } else if began.elapsed() > PATIENCE {
                let _ = self.remote.kill_supervisor();
            }
            std::thread::sleep((began.elapsed() / 4).max(Duration::from_micros(200)));
        }
        Ok(())
    }

    /// Like [`remove`](Self::remove), but a sandbox of another host is struck from the store without being ended.
    pub fn force_remove(&self) -> Result<()> {
        match self.record.host.is_this_host() {
            true => self.remove(),
            false => staging::discard(&self.store, &self.remote.folder.0),
        }
    }

    pub(super) fn grants(&self) -> Result<Grants> {
        match self.remote.ask(&Request::Grants, &[], Some(PATIENCE)) {
            Ok(Answer::Grants(grants)) => Ok(*grants),
            Err(error) if error.kind() != ErrorKind::Invalid => Err(error),
            // A supervisor that is older than the request has none.
            _ => Ok(Grants::default()),
        }
    }

    /// A snapshot that has no name, and is not synced to disk.
    pub(super) fn capture(&self) -> Result<Staging> {
        let staging = Staging::new(&self.store)?;
        let request = Request::Save { folder: bytes(staging.path()) };
        // The supervisor has deadlines of its own, which follow the sandbox's size.
        let saved = self.remote.ask(&request, &[staging.lock().as_fd()], None);
        saved.map_err(|error| error.prefixed(format_args!("cannot save {}", self.name())))?;
        Ok(staging)
    }
}
