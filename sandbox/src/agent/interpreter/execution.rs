//! One cell that runs, or waits for its turn.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::{Exit, Status};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::wire::{Answer, CodeError, CodeResult, Line};
use crate::agent::transport::blame_guest;
use crate::agent::{Connection, ExitCallback, unexpected};
use crate::base::{Error, ErrorKind, Result};
use crate::types::Report;

/// How long the interpreter lets code go on after the interrupt at its time limit.
const GRACE: Duration = Duration::from_secs(5);
/// An honest answer has at most 16. The limit keeps a guest from holding an event loop with tiny ones.
const MAX_FRAMES: usize = 64;

/// An event loop can wait for its descriptor to become readable, and must ask now and then in any case.
pub struct CodeExecution {
    connection: Connection,
    line: Line,
    /// When the host gives up on a guest that has not kept the cell's time limit.
    deadline: Option<Instant>,
    has_failed: bool,
    exit_callback: Option<Arc<dyn ExitCallback>>,
}

#[derive(Debug)]
pub enum CodeEvent {
    /// With the cell's number in its context.
    Started(u64),
    Stdout(String),
    Stderr(String),
    Result(Box<CodeResult>),
    Error(CodeError),
    /// The last event.
    Ended,
}

impl CodeExecution {
    pub(super) fn new(connection: Connection, limit: Option<Duration>, guests_timeout: Duration) -> Self {
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit.checked_add(GRACE + guests_timeout)?));
        Self { connection, line: Line::default(), deadline, has_failed: false, exit_callback: None }
    }

    pub(crate) fn on_exit(&mut self, callback: Arc<dyn ExitCallback>) {
        self.exit_callback = Some(callback);
    }

    /// The next event, unless `timeout` passes first.
    pub fn next_within(&mut self, timeout: Duration) -> Result<Option<CodeEvent>> {
        if let Some(event) = self.try_next()? {
            return Ok(Some(event));
        }
        let timeout = Timespec::try_from(timeout).ok();
        let _ = rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.as_ref());
        self.try_next()
    }

    /// The next event, if one has arrived. It never blocks.
    pub fn try_next(&mut self) -> Result<Option<CodeEvent>> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Error::new(ErrorKind::GuestCrash, "the guest did not end the code at its time limit", ""));
        }
        let broken = |symptom: io::Error| blame_guest(&symptom, Duration::ZERO);
        for _ in 0..MAX_FRAMES {
            let Some(frame) = self.connection.try_frame()? else { return Ok(None) };
            if let Some(answer) = self.line.add(&frame, &self.connection).map_err(broken)? {
                return self.deliver(answer).map(Some).map_err(broken);
            }
        }
        Err(broken(unexpected(&"an answer in too many frames")))
    }

    fn deliver(&mut self, answer: Answer) -> io::Result<CodeEvent> {
        Ok(match answer {
            Answer::Started(count) => CodeEvent::Started(count),
            Answer::Stdout(text) => CodeEvent::Stdout(text),
            Answer::Stderr(text) => CodeEvent::Stderr(text),
            Answer::Result(result) => CodeEvent::Result(result),
            Answer::Error(error) => {
                self.has_failed = true;
                CodeEvent::Error(error)
            }
            Answer::Ended => {
                if let Some(callback) = self.exit_callback.take() {
                    let status = Status::Code(self.has_failed.into());
                    let exit = Exit { status, out_of_memory: false, cpu_us: 0, peak_memory: 0 };
                    callback.on_exit(&mut Report::of_exit(exit), false);
                }
                CodeEvent::Ended
            }
            _ => return Err(unexpected(&"an answer of the interpreter's")),
        })
    }
}

impl fmt::Debug for CodeExecution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeExecution").field("connection", &self.connection).finish_non_exhaustive()
    }
}

impl AsFd for CodeExecution {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

impl AsRawFd for CodeExecution {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
