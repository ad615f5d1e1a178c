//! What the users of a sandbox tell its supervisor, for its audit log. Without a log they tell it nothing.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use cinderbox_vmm::control;

use super::Sandbox;
use crate::agent::ExitCallback;
use crate::audit::{Audit, Invocation, Log, Outcome, Text};
use crate::base::{Error, Result};
use crate::supervisor::wire::{Answer, Note, Request};
use crate::types::Report;

/// Calls `start` with the log of a new sandbox, if it is to have one. A start that fails leaves no supervisor, so
/// that is logged here.
pub fn starting<T>(path: Option<&Path>, name: &str, start: impl FnOnce(Option<&Log>) -> Result<T>) -> Result<T> {
    let Some(path) = path else { return start(None) };
    let audit = Audit::new(Log::open(path, None, Some(name))?);
    start(Some(audit.log())).inspect_err(|error| audit.fail(error))
}

/// A command in the log. If this is dropped before the command's exit, the log says that its ending is unknown.
pub struct LoggedCommand {
    supervisor: UnixStream,
    /// Whether the exit waits until the log has it. A job's follower must never block.
    waits: bool,
}

impl LoggedCommand {
    /// Has the command that was `started` log its ending, or logs why it did not start.
    pub fn attach<T>(
        logged: Option<Self>,
        started: Result<T>,
        on_exit: fn(&mut T, Arc<dyn ExitCallback>),
    ) -> Result<T> {
        let Some(logged) = logged else { return started };
        let mut command = started.inspect_err(|error| logged.on_exit(&mut Report::from(error), false))?;
        on_exit(&mut command, Arc::new(logged));
        Ok(command)
    }

    /// Waits until the log says that the ending is unknown. An end of the sandbox is then not taken for the command's.
    pub fn leave(self) {
        if self.supervisor.shutdown(std::net::Shutdown::Write).is_ok() {
            let _ = control::receive::<Answer>(&self.supervisor);
        }
    }
}

impl ExitCallback for LoggedCommand {
    fn on_exit(&self, report: &mut Report, _has_unsent: bool) {
        // A supervisor that has gone has logged the ending with its own.
        if control::send(&self.supervisor, &Outcome::from(&*report), &[]).is_ok() && self.waits {
            let _ = control::receive::<Answer>(&self.supervisor);
        }
    }
}

impl Sandbox {
    /// Logs a command that is about to start.
    pub(super) fn log_command(
        &self,
        invocation: impl FnOnce() -> Invocation,
        waits: bool,
    ) -> Result<Option<LoggedCommand>> {
        if self.record.terms.audit.is_none() {
            return Ok(None);
        }
        let supervisor = self.remote.send(&Request::Command(invocation()), &[])?;
        // An idle sandbox has to start first.
        self.remote.watch(&supervisor)?;
        Ok(Some(LoggedCommand { supervisor, waits }))
    }

    pub(super) fn log(&self, notes: Vec<Note>) {
        if self.record.terms.audit.is_none() {
            return;
        }
        match self.remote.stopped() {
            Some(stopped) => notes.into_iter().for_each(|note| _ = self.log_while_stopped(&stopped, &note.into())),
            None => drop(self.remote.ask(&Request::Notes(notes))),
        }
    }

    pub(super) fn log_failure(&self, error: &Error) {
        self.log(vec![Note::Failed(Text::new(error.to_string()))]);
    }
}
