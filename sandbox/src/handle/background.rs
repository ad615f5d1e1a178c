//! Background commands: jobs that are named by their ids, and remembered after they have ended.

use cinderbox_protocol::Request;

use super::Sandbox;
use super::commands::milliseconds;
use crate::agent::{Detached, ExitCallback, JobLog, JobRecord, background, time_limit};
use crate::audit::Invocation;
use crate::base::{Error, Result};
use crate::types::{Command, Report};

impl Sandbox {
    /// Starts `command` as a job that nobody follows, with the same defaults as [`exec`](Self::exec). Its time limit is
    /// kept as for [`spawn`](Self::spawn).
    ///
    /// This and the other calls that take or give a job's id fail with the kind `Invalid` in a sandbox from a snapshot
    /// whose agent is older than they are.
    pub fn exec_detached(&self, command: &Command) -> Result<Detached> {
        let (start, timeout) = (self.start_request(command)?, command.timeout.or(self.record.terms.timeout));
        let logged = self.log_command(|| Invocation::new(&start, timeout), true)?;
        let request = Request::Detach { start, time_limit_ms: milliseconds(timeout) };
        let detached = background::start(&self.remote.for_calls(), request);
        let timer = match (&detached, timeout) {
            (Ok(Detached::Started(id)), Some(limit)) => time_limit::back_up(&*self.remote, *id, limit),
            _ => Ok(None),
        };
        if let Some(logged) = logged {
            match &detached {
                Ok(Detached::Started(_)) => logged.leave(),
                Ok(Detached::Failed(report)) => logged.on_exit(&mut report.clone(), false),
                Err(error) => logged.on_exit(&mut Report::from(error), false),
            }
        }
        timer.and(detached)
    }

    /// The jobs that run and at least the last 256 that have ended, oldest first, however they were started.
    pub fn job_records(&self) -> Result<Vec<JobRecord>> {
        background::list(&self.remote.for_calls())
    }

    /// Waits until the job `id` has ended, for as long as that takes. It may have ended already.
    pub fn wait_for_job(&self, id: u64) -> Result<Report> {
        background::wait(&self.remote.for_calls(), id)
    }

    /// What the job `id` has written so far or, with `follow`, until it ends. The guest keeps about the last MiB of a
    /// detached job's output and the last 64 KiB of another's, or less if many jobs have written much.
    pub fn job_log(&self, id: u64, follow: bool) -> Result<JobLog> {
        JobLog::open(self.remote.for_calls(), id, follow)
    }

    /// Sends `signal`, by its Linux number, to the job `id` and all its descendants, also to those that have outlived it.
    /// It fails if there are none. With SIGKILL, it returns when they are gone.
    pub fn signal_job(&self, id: u64, signal: i32) -> Result<()> {
        if !(1..=64).contains(&signal) {
            return Err(Error::invalid(format!("there is no signal {signal}"), "give a number from 1 to 64"));
        }
        background::signal(&self.remote.for_calls(), id, signal)
    }
}
