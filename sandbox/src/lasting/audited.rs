//! What the users of a sandbox tell its supervisor, for its audit log. Without a log they tell it nothing.

use std::os::unix::net::UnixStream;
use std::path::Path;

use cinderbox_vmm::control;

use super::remote::{PATIENCE, Remote};
use super::wire::{Answer, Note, Request};
use crate::audit::{Audit, Event, Invocation, Log, Outcome, Text};
use crate::{Process, Report, Result, Sandbox};

/// Calls `start` with the log of a new sandbox, if it is to have one. A start that fails leaves no supervisor, so
/// that is logged here.
pub fn starting<T>(path: Option<&Path>, name: &str, start: impl FnOnce(Option<&Log>) -> Result<T>) -> Result<T> {
    let Some(path) = path else { return start(None) };
    let audit = Audit::new(Log::open(path, None, Some(name))?);
    start(Some(audit.log())).inspect_err(|error| audit.fail(error))
}

/// Logs a command, calls `start`, and arranges for its ending to be logged.
pub fn exec(remote: &Remote, invocation: Invocation, start: impl FnOnce() -> Result<Process>) -> Result<Process> {
    let socket = remote.send(&Request::Command(invocation), &[])?;
    remote.receive(&socket, Some(PATIENCE))?;
    let tell = move |report: &Report| {
        // A supervisor that has gone has logged the ending with its own.
        if control::send(&socket, &Outcome::from(report), &[]).is_ok() {
            let _ = control::receive::<Answer>(&socket);
        }
    };
    match start() {
        Ok(process) => Ok(process.on_ending(tell)),
        Err(error) => {
            tell(&Report::from(&error));
            Err(error)
        }
    }
}

/// A job in the log. If this is dropped first, the log says that its ending is unknown.
pub struct Entry(UnixStream);

impl Entry {
    /// Does not wait for the supervisor.
    pub fn end(&self, report: &Report) {
        let _ = control::send(&self.0, &Outcome::from(report), &[]);
    }
}

/// The supervisor's side of [`exec`]. It returns when the command has ended, or its `client` has.
pub fn follow(audit: &Audit, invocation: Invocation, client: &UnixStream, is_alive: impl Fn() -> bool) -> Result<()> {
    let command = audit.command(invocation)?;
    let outcome = control::send(client, &Answer::Done, &[]).and_then(|()| control::receive(client));
    // Otherwise the sandbox's end speaks for its commands.
    if is_alive() {
        audit.command_ended(command, outcome.ok().flatten().map(|(outcome, _)| outcome));
    }
    Ok(())
}

impl Sandbox {
    /// Logs a job that is about to start.
    pub(crate) fn log_command(&self, invocation: impl FnOnce() -> Invocation) -> Result<Option<Entry>> {
        if self.record.terms.audit.is_none() {
            return Ok(None);
        }
        let socket = self.remote.send(&Request::Command(invocation()), &[])?;
        self.remote.receive(&socket, Some(PATIENCE)).map(|_| Some(Entry(socket)))
    }

    /// Logs the `notes` on what was done, or else its failure.
    pub(super) fn log<T>(&self, result: Result<T>, notes: impl FnOnce(&T) -> Vec<Note>) -> Result<T> {
        if self.record.terms.audit.is_some() {
            let notes = result.as_ref().map_or_else(|error| vec![Note::Failed(Text::new(error.to_string()))], notes);
            let _ = self.remote.ask(&Request::Notes(notes), &[], Some(PATIENCE));
        }
        result
    }

    /// Logs how far an apply got, and its failure.
    pub(crate) fn log_apply<T>(&self, applied: crate::Applied, result: Result<T>) -> Result<T> {
        self.log(Ok(()), |()| vec![Note::Applied(applied)])?;
        result.or_else(|error| self.log(Err(error), |_| Vec::new()))
    }
}

impl From<Note> for Event {
    fn from(note: Note) -> Self {
        match note {
            Note::Saved(snapshot) => Self::Save { snapshot },
            Note::Forked(child) => Self::Fork { child },
            Note::Applied(applied) => Self::Apply(applied),
            Note::Failed(message) => Self::Failure { message },
        }
    }
}
