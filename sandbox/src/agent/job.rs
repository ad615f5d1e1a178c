//! Jobs: commands that the guest keeps track of, so that they need no handle on the host.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::{JobAction, Reply, Request};

use super::execution::{Event, Execution};
use super::time_limit;
use super::transport::blame_guest;
use super::{Connection, ExitCallback, Frame, Transport};
use crate::base::{Error, ErrorKind, Result};
use crate::types::{Report, TerminalSize};

const INPUT_CHUNK: usize = 64 << 10;

/// A job of a sandbox, from [`Sandbox::job`](crate::Sandbox::job). If no job has its pid, each call fails with the
/// kind `NotFound`.
#[derive(Clone)]
pub struct Job {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) pid: u32,
}

/// A running job, in the guest's words.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobInfo {
    /// The id of its main process in the guest.
    pub pid: u32,
    /// The label that it was started with.
    pub label: String,
}

/// Receives a job's output and ending. The job stalls while a follower does not read, and goes on if it is dropped.
/// An event loop can wait for its descriptor to become readable.
pub struct Follower {
    execution: Execution,
    pid: u32,
    label: String,
    /// An agent before version 4 tells none.
    id: Option<u64>,
    /// Cancels the supervisor's timer. If it is only closed, the timer stays.
    cancel_limit: Option<UnixStream>,
}

/// What a [`Follower`] receives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum JobEvent {
    /// Also all that a job writes to its terminal.
    Stdout(Vec<u8>),
    /// Bytes of its standard error.
    Stderr(Vec<u8>),
    /// The last event.
    Ended(Box<Report>),
}

impl Job {
    /// Those that run, oldest first.
    pub(crate) fn list(transport: &Arc<dyn Transport>) -> Result<Vec<JobInfo>> {
        let mut jobs = Connection::request(transport, Request::Jobs)?.list(|reply| match reply {
            Reply::Job { pid, label, .. } => Some(JobInfo { pid, label }),
            _ => None,
        })?;
        jobs.reverse();
        Ok(jobs)
    }

    /// Follows it from now on, after the last 256 KiB of what it wrote while nobody did. A job that ended in that
    /// time can still be followed once.
    pub fn follow(&self) -> Result<Follower> {
        Follower::open(Arc::clone(&self.transport), Request::Job { pid: self.pid, action: JobAction::Follow })
    }

    /// Writes to its standard input or terminal. If it stops reading, this fails in time with the kind `Limit`.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(INPUT_CHUNK).try_for_each(|chunk| self.feed(JobAction::Write(chunk.to_vec().into())))
    }

    /// Ends its standard input. On a terminal, this types the end-of-file character.
    pub fn close_input(&self) -> Result<()> {
        self.feed(JobAction::CloseInput)
    }

    /// Sends `signal`, by its Linux number, to its process group.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.ask(JobAction::Signal(signal))?.expect_done()
    }

    /// Changes the size of its terminal.
    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        self.ask(JobAction::Resize(size.into()))?.expect_done()
    }

    fn feed(&self, action: JobAction) -> Result<()> {
        let mut connection = self.ask(action)?;
        match connection.frame_in_time()? {
            Some(Frame::Reply(Reply::Done)) => Ok(()),
            Some(other) => Err(connection.error_for(other)),
            None => Err(Error::new(ErrorKind::Limit, "the command does not read its input", "")),
        }
    }

    fn ask(&self, action: JobAction) -> Result<Connection> {
        Connection::request(&self.transport, Request::Job { pid: self.pid, action })
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("pid", &self.pid).finish_non_exhaustive()
    }
}

impl Follower {
    /// `request` starts a job or follows one.
    pub(crate) fn open(transport: Arc<dyn Transport>, request: Request) -> Result<Self> {
        let mut connection = Connection::request(&transport, request)?;
        match connection.frame()? {
            Frame::Reply(Reply::Job { pid, label, id }) => {
                Ok(Self { execution: Execution::new(transport, connection), pid, label, id, cancel_limit: None })
            }
            other => Err(connection.error_for(other)),
        }
    }

    /// Has `supervisor` keep the time limit of the job, which has just started.
    pub(crate) fn limit_time(&mut self, supervisor: &dyn Transport, limit: Duration) -> Result<()> {
        // A pid may be another job's by then, so an old agent is asked to kill an id that it never gave out. That harms
        // nothing, and still ends a sandbox whose agent no longer answers, and so no longer keeps limits.
        let id = self.id.unwrap_or(u64::MAX - u64::from(self.pid));
        self.cancel_limit = time_limit::back_up(supervisor, id, limit)?;
        Ok(())
    }

    pub(crate) fn on_exit(&mut self, callback: Arc<dyn ExitCallback>) {
        self.execution.exit_callback = Some(callback);
    }

    /// The id of the job's main process in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The label that the job was started with, in the guest's words.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Waits for the next event, for as long as it takes.
    pub fn wait(&mut self) -> Result<JobEvent> {
        let event =
            self.execution.wait().map_err(|symptom| blame_guest(&symptom, self.execution.transport.timeout()))?;
        Ok(self.deliver(event))
    }

    /// The next event, if one has arrived. It never blocks.
    pub fn try_next(&mut self) -> Result<Option<JobEvent>> {
        Ok(self.execution.try_next()?.map(|event| self.deliver(event)))
    }

    fn deliver(&mut self, event: Event) -> JobEvent {
        match event {
            Event::Stdout => JobEvent::Stdout(self.execution.connection.payload().into()),
            Event::Stderr => JobEvent::Stderr(self.execution.connection.payload().into()),
            Event::Exited(mut report) => {
                time_limit::cancel(self.cancel_limit.take());
                self.execution.conclude(&mut report);
                JobEvent::Ended(report)
            }
        }
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower").field("pid", &self.pid).finish_non_exhaustive()
    }
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.execution.connection.as_fd()
    }
}
