//! For tests and fuzzers: each of the host's conversations with an agent, held with whatever is behind a socket.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::{Request, Start};

use crate::agent::{self, Connection};
use crate::audit::{Feed, Log};
pub use crate::egress::probes as egress;
use crate::error::Context;
use crate::gateway::Gateway;
use crate::link::Link;
use crate::{Copied, Error, ErrorKind, Grants, Process, Report, Result, Store, Usage, copy};

const PATIENCE: Duration = Duration::from_secs(60);

pub struct StandIn(pub UnixStream);

impl StandIn {
    pub fn run(self, wake: Option<Request>, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<Report> {
        let connection = self.connect()?;
        Ok(Process::start(Arc::new(self), connection, wake, Start::default(), None)?.wait(stdout, stderr))
    }

    pub fn copy_out(self, from: &Path, to: &Path, limit: u64) -> Result<Copied> {
        copy::copy_out(&self, from, to, Path::new("/"), limit)
    }

    /// Takes the guest's tree for a changed copy of `root`, writes its patch, and applies it.
    pub fn apply(self, store: &crate::Store, root: &Path, limit: u64, patch: &mut dyn Write) -> Result<crate::Changes> {
        crate::workspace::rehearse(&self, store, root, limit, patch)
    }

    pub fn files(self) -> crate::Files {
        crate::Files { link: Arc::new(self), user: None }
    }

    pub fn job(self) -> crate::Job {
        crate::Job { link: Arc::new(self), pid: 2 }
    }

    pub fn jobs(self) -> Result<Vec<crate::JobInfo>> {
        crate::job::list(Arc::new(self))
    }

    /// Logs what the socket holds already.
    pub fn watch(self, log: &Path) -> Result<()> {
        Feed::subscribe(&self, self.connect()?, Arc::new(Log::open(log, None, None)?)).map(|feed| feed.finish())
    }

    /// Answers the questions that the socket holds, for a sandbox with no grants. Returns the notices for its user.
    pub fn ask(self, store: &Store, log: &Path) -> Result<String> {
        let gateway = Gateway::new(store, &Grants::default(), PATIENCE)?;
        gateway.log_to(Arc::new(Log::open(log, None, None)?));
        // The gateway drops its dialler as it ends.
        let (alive, ended) = std::sync::mpsc::channel::<()>();
        Arc::clone(&gateway).start(Box::new(move || {
            let _ = &alive;
            self.0.try_clone()
        }));
        let _ = ended.recv();
        gateway.finish();
        Ok(gateway.notices())
    }
}

impl Link for StandIn {
    fn connect(&self) -> Result<Connection> {
        Ok(Connection::new(self.0.try_clone().to("copy a socket")?, PATIENCE))
    }

    fn explain(&self, symptom: &io::Error) -> Error {
        Error::new(ErrorKind::GuestCrash, agent::describe(symptom, PATIENCE), "")
    }

    fn kill(&self, _: u64) {}

    fn usage(&self) -> Option<Usage> {
        None
    }
}
