//! Jobs: commands that the guest keeps track of, so that they need no handle on the host.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use cinderbox_protocol::frame::Kind;
use cinderbox_protocol::{JobAction, Reply, Request};

use crate::audit::Invocation;
use crate::exchange::{Exchange, Frame, of_sandbox};
use crate::lasting::Entry;
use crate::link::Link;
use crate::{Command, Error, ErrorKind, Report, Result, Sandbox, TerminalSize};

const MAX_LABEL: usize = 256 << 10;
const INPUT_CHUNK: usize = 64 << 10;

/// A job of a sandbox, from [`Sandbox::job`]. If no job has its pid, each call fails with the kind `NotFound`.
#[derive(Clone)]
pub struct Job {
    pub(crate) link: Arc<dyn Link>,
    pub(crate) pid: u32,
}

/// A running job, in the guest's words.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobInfo {
    pub pid: u32,
    pub label: String,
}

/// Receives a job's output and ending. The job stalls while a follower does not read, and goes on if it is dropped.
/// An event loop can wait for its descriptor to become readable.
pub struct Follower {
    exchange: Exchange,
    pid: u32,
    label: String,
    entry: Option<Entry>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum JobEvent {
    /// Also all that a job writes to its terminal.
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The last event.
    Ended(Box<Report>),
}

impl Sandbox {
    /// Starts `command` as a job. Unlike a [`Process`](crate::Process), a job can be found, followed and written to
    /// by any program at any time, in a fork or a restored snapshot too. `label` is for [`jobs`](Self::jobs), and may
    /// have 256 KiB.
    ///
    /// A missing or relative working folder starts at the user's home. The guest keeps the time limit, and kills
    /// the job and its descendants with SIGKILL; against a hostile guest, use [`exec`](Self::exec) or a time to live.
    pub fn spawn(&self, command: &Command, label: &str) -> Result<Follower> {
        let command = self.with_defaults(command);
        command.check()?;
        if label.len() > MAX_LABEL {
            return Err(Error::invalid("the job's label is over 256 KiB", "shorten it"));
        }
        let start = command.request(&self.record.image)?;
        let entry = self.log_command(|| Invocation::new(&start, command.timeout)).map_err(of_sandbox)?;
        let time_limit_ms = command.timeout.and_then(|limit| limit.as_millis().try_into().ok());
        match Follower::open(self.link(), &Request::Spawn { start, label: label.into(), time_limit_ms }) {
            Ok(follower) => Ok(Follower { entry, ..follower }),
            Err(error) => {
                entry.inspect(|entry| entry.end(&Report::from(&error)));
                Err(error)
            }
        }
    }

    /// The jobs that run, oldest first.
    pub fn jobs(&self) -> Result<Vec<JobInfo>> {
        list(self.link())
    }

    /// The job whose main process has `pid` in the guest.
    pub fn job(&self, pid: u32) -> Job {
        Job { link: self.link(), pid }
    }
}

pub(crate) fn list(link: Arc<dyn Link>) -> Result<Vec<JobInfo>> {
    let mut jobs = Exchange::open(link, &Request::Jobs)?.list(|reply| match reply {
        Reply::Job { pid, label } => Some(JobInfo { pid, label }),
        _ => None,
    })?;
    jobs.reverse();
    Ok(jobs)
}

impl Job {
    /// Follows it from now on, after the last 256 KiB of what it wrote while nobody did. A job that ended in that
    /// time can still be followed once.
    pub fn follow(&self) -> Result<Follower> {
        Follower::open(Arc::clone(&self.link), &Request::Job { pid: self.pid, action: JobAction::Follow })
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
        self.ask(JobAction::Signal(signal))?.confirmation()
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        self.ask(JobAction::Resize(size.into()))?.confirmation()
    }

    fn feed(&self, action: JobAction) -> Result<()> {
        let mut exchange = self.ask(action)?;
        match exchange.frame_in_time()? {
            Some(Frame::Reply(Reply::Done)) => Ok(()),
            Some(other) => Err(exchange.out_of_turn(&other)),
            None => Err(Error::new(ErrorKind::Limit, "the command does not read its input", "")),
        }
    }

    fn ask(&self, action: JobAction) -> Result<Exchange> {
        Exchange::open(Arc::clone(&self.link), &Request::Job { pid: self.pid, action })
    }
}

impl Follower {
    fn open(link: Arc<dyn Link>, request: &Request) -> Result<Self> {
        let mut exchange = Exchange::open(link, request)?;
        match exchange.frame()? {
            Frame::Reply(Reply::Job { pid, label }) => Ok(Self { exchange, pid, label, entry: None }),
            other => Err(exchange.out_of_turn(&other)),
        }
    }

    /// The id of the job's main process in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    /// Waits for the next event, for as long as it takes.
    pub fn wait(&mut self) -> Result<JobEvent> {
        loop {
            match self.try_next()? {
                Some(event) => return Ok(event),
                None => self.exchange.wait(None),
            }
        }
    }

    /// The next event, if one has arrived. It never blocks.
    pub fn try_next(&mut self) -> Result<Option<JobEvent>> {
        let Some(frame) = self.exchange.try_frame()? else { return Ok(None) };
        Ok(Some(match frame {
            Frame::Raw(Kind::Stdout, bytes) => JobEvent::Stdout(bytes),
            Frame::Raw(Kind::Stderr, bytes) => JobEvent::Stderr(bytes),
            Frame::Reply(Reply::Exited(exit)) => {
                let report = Report::of_exit(exit);
                self.entry.take().inspect(|entry| entry.end(&report));
                JobEvent::Ended(report.into())
            }
            other => return Err(self.exchange.out_of_turn(&other)),
        }))
    }
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exchange.as_fd()
    }
}
