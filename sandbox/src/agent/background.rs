//! Jobs by their ids: starting one that nobody follows, and what the guest remembers of each.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::frame::Kind;
use cinderbox_protocol::{Failure, JobEnd, JobFacts, MAX_JOB_COMMAND, Reply, Request};
use serde::Serialize;

use super::process::failed_start;
use super::{Connection, Frame, Transport};
use crate::base::{Error, ErrorKind, Result};
use crate::types::{Ending, Report};

/// The most output in one answer, with [`PIECE_COST`] added for each frame. An honest agent keeps about half as much.
const MAX_ANSWER: usize = 2 << 20;
const PIECE_COST: usize = 64;

/// What became of [`Sandbox::exec_detached`](crate::Sandbox::exec_detached).
#[derive(Clone, Debug)]
#[must_use]
pub enum Detached {
    /// The program runs, as the job with this id.
    Started(u64),
    /// The program is missing or cannot run, so there is no job. The status is 127 or 126.
    Failed(Box<Report>),
}

/// A job that runs or has ended, in the guest's words. As JSON, this is what `cinderbox jobs --json` lists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct JobRecord {
    /// No other job of the sandbox ever has it.
    pub id: u64,
    /// The id of its main process in the guest.
    pub pid: u32,
    /// The program and its arguments, up to 1 KiB and 64 words. They are not escaped for printing.
    pub command: Vec<String>,
    /// Whether its main process runs.
    pub running: bool,
    /// As in a [`Report`], once it has ended.
    pub status: Option<u8>,
    /// What ended it.
    pub ending: Option<Ending>,
    /// Seconds since 1970.
    pub started_at: u64,
    /// Seconds since 1970.
    pub ended_at: Option<u64>,
}

/// Reads a job's output from its beginning, as far as the guest has kept it. It never holds the job up. After an error,
/// it gives nothing more.
#[derive(Debug)]
pub struct JobLog {
    connection: Connection,
    id: u64,
    follows: bool,
    /// How much of the output has been fetched or dropped.
    position: u64,
    unread: VecDeque<JobOutput>,
    is_finished: bool,
}

/// What a [`JobLog`] gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobOutput {
    /// Also all that a job writes to its terminal.
    Stdout(Vec<u8>),
    /// Bytes of its standard error.
    Stderr(Vec<u8>),
    /// This many bytes of both streams are missing here, because the guest no longer has them.
    Dropped(u64),
}

/// `request` is a `Detach`.
pub fn start(transport: &Arc<dyn Transport>, request: Request) -> Result<Detached> {
    let mut connection = Connection::request(transport, request)?;
    match connection.frame()? {
        Frame::Reply(Reply::Job { id: Some(id), .. }) => Ok(Detached::Started(id)),
        Frame::Reply(Reply::Failed { kind, message }) if kind != Failure::Unsupported => {
            Ok(Detached::Failed(failed_start(kind, &message)?.into()))
        }
        other => Err(connection.error_for(other)),
    }
}

/// Oldest first.
pub fn list(transport: &Arc<dyn Transport>) -> Result<Vec<JobRecord>> {
    let mut jobs = Connection::request(transport, Request::JobHistory)?.list(|reply| match reply {
        Reply::JobFacts(facts) => Some(JobRecord::of(&facts)),
        _ => None,
    })?;
    jobs.reverse();
    Ok(jobs)
}

pub fn wait(transport: &Arc<dyn Transport>, id: u64) -> Result<Report> {
    let mut connection = Connection::request(transport, Request::AwaitJob { id })?;
    connection.clear_deadline();
    match connection.frame()? {
        Frame::Reply(Reply::JobFacts(JobFacts { end: Some(end), .. })) => Ok(report(end)),
        other => Err(error_for(&connection, other)),
    }
}

pub fn signal(transport: &Arc<dyn Transport>, id: u64, signal: i32) -> Result<()> {
    let mut connection = Connection::request(transport, Request::SignalJob { id, signal })?;
    match connection.frame()? {
        Frame::Reply(Reply::Done) => Ok(()),
        other => Err(error_for(&connection, other)),
    }
}

fn report(end: JobEnd) -> Report {
    let Some(limit) = end.exceeded_limit_ms.map(Duration::from_millis) else { return Report::of_exit(end.exit) };
    let message = format!("the command was killed after its time limit of {limit:?}");
    Report::failed(Ending::TimeLimit, 124, Error::new(ErrorKind::Limit, message, ""))
}

fn error_for(connection: &Connection, frame: Frame) -> Error {
    let error = connection.error_for(frame);
    match error.kind() {
        ErrorKind::NotFound => error.with_remedy("`cinderbox jobs` lists those that run, and the last 256 that ended"),
        _ => error,
    }
}

impl JobRecord {
    fn of(facts: &JobFacts) -> Self {
        let line = &facts.command[..facts.command.len().min(MAX_JOB_COMMAND)];
        // Empty arguments cost the host far more than the guest, so their number has a bound of its own.
        let arguments = line.strip_suffix(&[0]).unwrap_or(line).split(|&byte| byte == 0).take(64);
        let report = facts.end.map(report);
        Self {
            id: facts.id,
            pid: facts.pid,
            command: arguments.map(|argument| String::from_utf8_lossy(argument).into()).collect(),
            running: facts.end.is_none(),
            status: report.as_ref().map(|report| report.status),
            ending: report.map(|report| report.ending),
            started_at: facts.started_at,
            ended_at: facts.end.map(|end| end.ended_at),
        }
    }
}

impl JobLog {
    pub(crate) fn open(transport: Arc<dyn Transport>, id: u64, follows: bool) -> Result<Self> {
        let connection = Connection::open(transport)?;
        Ok(Self { connection, id, follows, position: 0, unread: VecDeque::new(), is_finished: false })
    }

    /// Reads one whole answer, so that the agent need not hold it for a slow caller. Returns whether it was the last.
    fn fetch(&mut self) -> Result<bool> {
        let (connection, from) = (&mut self.connection, self.position);
        connection.send(&[Request::ReadJob { id: self.id, from, waits: self.follows }])?;
        if self.follows {
            connection.clear_deadline();
        }
        let is_last = match connection.frame()? {
            Frame::Reply(Reply::JobOutput { offset, is_final }) if offset >= from => {
                self.unread.extend((offset > from).then(|| JobOutput::Dropped(offset - from)));
                self.position = offset;
                is_final || !self.follows
            }
            other => return Err(error_for(connection, other)),
        };
        connection.renew_deadline();
        let mut size = 0;
        loop {
            match connection.frame()? {
                Frame::Bytes(kind @ (Kind::Stdout | Kind::Stderr)) if size <= MAX_ANSWER => {
                    let bytes = connection.payload().to_vec();
                    size += bytes.len() + PIECE_COST;
                    self.position = self.position.saturating_add(bytes.len() as u64);
                    let piece = if kind == Kind::Stdout { JobOutput::Stdout } else { JobOutput::Stderr };
                    self.unread.push_back(piece(bytes));
                }
                // Answers that bring nothing would have the caller ask for ever.
                Frame::Reply(Reply::Done) if is_last || self.position > from => return Ok(is_last),
                other => return Err(connection.out_of_turn(other)),
            }
        }
    }
}

impl Iterator for JobLog {
    type Item = Result<JobOutput>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.unread.is_empty() && !self.is_finished {
            let is_last = self.fetch();
            self.is_finished = !matches!(is_last, Ok(false));
            if let Err(error) = is_last {
                self.unread.clear();
                return Some(Err(error));
            }
        }
        self.unread.pop_front().map(Ok)
    }
}
