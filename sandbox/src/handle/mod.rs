//! [`Sandbox`], the handle on a named sandbox, and every method of it.

mod audited;
mod background;
mod checkpoint;
mod code;
mod commands;
mod commit;
mod create;
mod defaults;
mod files;
mod follow_logs;
mod info;
mod lifetime;
mod origin;
mod ports;
mod recovery;
mod remote;
mod spawn;
mod stats;
mod stop;
mod tar;
mod update;
mod workspace;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

pub use self::checkpoint::Checkpoint;
pub use self::info::{Logs, SandboxInfo, SandboxState};
use self::remote::Remote;
pub use self::stats::Stats;
use crate::base::{Context, Error, ErrorKind, Result, path_from_bytes};
use crate::store::{Store, check_name};
use crate::supervisor::folder::Folder;
use crate::supervisor::wire::{Answer, Record, Request};
use crate::types::{Grants, NetworkDenial};

/// A handle on a sandbox that [`Store::create`] started. Dropping it leaves the sandbox running, unless that is
/// [transient](field@crate::Settings::transient).
#[derive(Clone, Debug)]
pub struct Sandbox {
    store: Store,
    record: Record,
    remote: Arc<Remote>,
    /// The supervisor of a transient sandbox ends it when this closes.
    liveness: Option<Arc<UnixStream>>,
}

impl Store {
    /// The sandbox called `name`, be it running, stopped or dead. One whose time to live has run out while it was
    /// stopped is removed here.
    pub fn sandbox(&self, name: &str) -> Result<Sandbox> {
        check_name("sandbox", name)?;
        let folder = Folder::of(self, name);
        let missing =
            || Error::new(ErrorKind::NotFound, format!("there is no sandbox {name}"), "`cinderbox ls` lists them");
        let record = match folder.record() {
            Ok(record) => record,
            Err(_) if !folder.0.exists() => return Err(missing()),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
                Record::lost()
            }
            Err(error) => return Err(error).on("read", &folder.0),
        };
        Some(Sandbox::new(self, name, record)).filter(|sandbox| !sandbox.remove_if_expired()).ok_or_else(missing)
    }

    /// Every sandbox, by name.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        Ok(self.names("sandboxes")?.iter().filter_map(|name| self.sandbox(name).ok()).collect())
    }

    /// Removes this host's dead sandboxes, and returns their names. It adds to `stuck` why any is left.
    pub(crate) fn remove_dead_sandboxes(&self, stuck: &mut Vec<Error>) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        for sandbox in self.sandboxes()?.iter().filter(|sandbox| sandbox.record.host.is_this_host()) {
            match sandbox.remote.folder.remove_if_free(self, || !sandbox.remote.folder.is_stopped()) {
                Ok(is_gone) => removed.extend(is_gone.then(|| sandbox.name().to_owned())),
                Err(error) => stuck.push(error),
            }
        }
        Ok(removed)
    }
}

impl Sandbox {
    fn new(store: &Store, name: &str, record: Record) -> Self {
        let remote = Remote {
            name: name.into(),
            folder: Folder::of(store, name),
            host: record.host.clone(),
            timeout: record.terms.limits.timeout,
            has_lost_record: record.is_lost(),
            starts_on_demand: record.terms.idle_stop.map(|_| store.clone()),
        };
        Self { store: store.clone(), record, remote: Arc::new(remote), liveness: None }
    }

    /// Its name in the store.
    pub fn name(&self) -> &str {
        &self.remote.name
    }

    /// The working folder of commands that name none.
    pub fn workdir(&self) -> &Path {
        let of_image = Path::new(self.record.image.workdir.as_deref().unwrap_or("/"));
        self.record.terms.workdir.as_ref().map_or(of_image, |workdir| path_from_bytes(workdir))
    }

    /// What the sandbox was denied or could not reach from `time` on: at most 20 that differ, oldest first.
    /// They are those of all its processes. A supervisor that is older than this call knows of none.
    pub fn denials_since(&self, time: SystemTime) -> Result<Vec<NetworkDenial>> {
        let request = Request::Denials(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        match self.remote.ask(&request) {
            Ok(Answer::Denials(denials)) => Ok(denials),
            Err(error) if error.kind() != ErrorKind::Invalid => Err(error),
            _ => Ok(Vec::new()),
        }
    }

    fn folder(&self) -> &Path {
        &self.remote.folder.0
    }

    fn default_user(&self) -> Option<&str> {
        self.record.terms.user.as_deref().or(self.record.image.user.as_deref())
    }

    fn grants(&self) -> Result<Grants> {
        match self.remote.ask(&Request::Grants) {
            Ok(Answer::Grants(grants)) => Ok(*grants),
            Err(error) if error.kind() == ErrorKind::Stopped => {
                stop::grants_from_env(&self.remote.folder, &self.record)
            }
            Err(error) if error.kind() != ErrorKind::Invalid => Err(error),
            // A supervisor that is older than the request has none.
            _ => Ok(Grants::default()),
        }
    }
}
