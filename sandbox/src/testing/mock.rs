//! For tests and fuzzers: each of the host's conversations with an agent, held with whatever is behind a socket.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::{Bytes, RecordType, Request, Start};
pub use cinderbox_relay::probes as egress;

use crate::agent::interpreter::{Cell, CodeExecution, Interpreter};
use crate::agent::{Connection, Copied, Files, Job, JobInfo, JobLog, JobRecord, Process, Transport, background, copy};
use crate::audit::{Feed, Log};
use crate::base::{Context, Result};
use crate::network::{Gateway, Handover};
use crate::store::Store;
use crate::types::{Grants, Report};
use crate::workspace;
use crate::workspace::Changes;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct MockAgent(pub UnixStream);

impl MockAgent {
    pub fn run(self, wake: Option<Request>, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<Report> {
        let agent = Arc::new(self);
        let connection = Connection::open(agent.clone())?;
        Ok(Process::start(agent, connection, wake, Start::default(), None)?.wait(stdout, stderr))
    }

    pub fn copy_out(self, from: &Path, to: &Path, limit: u64) -> Result<Copied> {
        copy::copy_out(Arc::new(self), from, to, Path::new("/"), limit)
    }

    /// Takes the guest's tree for a changed copy of `root`, writes its patch, and applies it.
    pub fn apply(self, store: &Store, root: &Path, limit: u64, patch: &mut dyn Write) -> Result<Changes> {
        workspace::rehearse(Arc::new(self), store, root, limit, patch)
    }

    pub fn files(self) -> Files {
        Files { transport: Arc::new(self), user: None }
    }

    pub fn usage(self) -> Result<Option<cinderbox_protocol::GuestUsage>> {
        crate::agent::usage::ask(&(Arc::new(self) as Arc<dyn Transport>))
    }

    pub fn job(self) -> Job {
        Job { transport: Arc::new(self), pid: 2 }
    }

    pub fn jobs(self) -> Result<Vec<JobInfo>> {
        Job::list(&(Arc::new(self) as Arc<dyn Transport>))
    }

    pub fn job_records(self) -> Result<Vec<JobRecord>> {
        background::list(&(Arc::new(self) as Arc<dyn Transport>))
    }

    pub fn wait_for_job(self) -> Result<Report> {
        background::wait(&(Arc::new(self) as Arc<dyn Transport>), 1)
    }

    pub fn job_log(self, follow: bool) -> Result<JobLog> {
        JobLog::open(Arc::new(self), 1, follow)
    }

    pub fn interpreter(self) -> Interpreter {
        Interpreter { transport: Arc::new(self), start: Start::default(), sandbox_id: 1 }
    }

    pub fn run_code(self) -> Result<CodeExecution> {
        self.interpreter().execute(&Cell::default(), false)
    }

    /// Logs what the socket holds already.
    pub fn watch(self, log: &Path) -> Result<()> {
        Feed::subscribe(Connection::open(Arc::new(self))?, Arc::new(Log::open(log, None, None)?))
            .map(|feed| feed.finish())
    }

    /// Answers the questions that the socket holds, for a sandbox with no grants. Returns the notices for its user.
    pub fn ask(self, store: &Store, log: &Path) -> Result<String> {
        let gateway = Gateway::new(
            store,
            None,
            Grants::default(),
            Handover::default(),
            TIMEOUT,
            Some(Arc::new(Log::open(log, None, None)?)),
        )?;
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

impl Transport for MockAgent {
    fn open_socket(&self) -> Result<UnixStream> {
        self.0.try_clone().to("copy a socket")
    }

    fn timeout(&self) -> Duration {
        TIMEOUT
    }
}

/// The paths that a workspace finds in the bytes of git's index.
pub fn index_paths(index: &[u8], hash_len: usize) -> Vec<Vec<u8>> {
    workspace::git::index::paths(index, hash_len)
}

/// The header that the host would write for a guest's bundle, and the pack that follows it.
pub fn bundle_header(mut bundle: &[u8]) -> Option<(String, &[u8])> {
    workspace::bundle::Header::read(&mut bundle).map(|header| (header.render(), bundle))
}

/// The records that a guest would get of a name server's `reply`.
pub fn dns_records(reply: &[u8], record_type: RecordType) -> Option<Vec<Bytes>> {
    crate::network::egress::read_reply(reply, record_type)
}
