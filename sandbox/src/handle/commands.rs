//! Starting commands in a named sandbox, as processes and as jobs.

use std::time::Duration;

use cinderbox_protocol::{Request, Start};

use super::Sandbox;
use super::audited::LoggedCommand;
use crate::agent::{Connection, Follower, Job, JobInfo, Process};
use crate::audit::Invocation;
use crate::base::{Error, Result, path_from_bytes};
use crate::types::Command;

const MAX_LABEL: usize = 256 << 10;

impl Sandbox {
    /// Starts `command`. Any number may run at once, and what they leave in the background goes on.
    pub fn exec(&self, command: &Command) -> Result<Process> {
        let (start, timeout) = (self.start_request(command)?, command.timeout.or(self.record.terms.timeout));
        let logged = self.log_command(|| Invocation::new(&start, timeout), true)?;
        let started = Connection::open(self.remote.clone())
            .and_then(|connection| Process::start(self.remote.clone(), connection, None, start, timeout));
        LoggedCommand::attach(logged, started, Process::on_exit)
    }

    /// Starts `command` as a job. Unlike a [`Process`], a job can be found, followed and written to
    /// by any program at any time, in a fork or a restored snapshot too. `label` is for [`jobs`](Self::jobs), and may
    /// have 256 KiB.
    ///
    /// A missing or relative working folder starts at the user's home. The guest keeps the time limit, and kills the job
    /// and its descendants with SIGKILL.
    pub fn spawn(&self, command: &Command, label: &str) -> Result<Follower> {
        self.spawn_job(command, label, None)
    }

    /// Like [`spawn`](Self::spawn), with a `limit` that the host keeps too, whatever the command's own is. Unless the
    /// follower has seen the job end, the supervisor demands the kill a second after it, and ends a sandbox that does not
    /// confirm that. In a fork or a restored snapshot, only the guest keeps the limit.
    pub fn spawn_within(&self, command: &Command, label: &str, limit: Duration) -> Result<Follower> {
        self.spawn_job(command, label, Some(limit))
    }

    fn spawn_job(&self, command: &Command, label: &str, hosts_limit: Option<Duration>) -> Result<Follower> {
        let timeout = command.timeout.or(self.record.terms.timeout).into_iter().chain(hosts_limit).min();
        let start = self.start_request(command)?;
        if label.len() > MAX_LABEL {
            return Err(Error::invalid("the job's label is over 256 KiB", "shorten it"));
        }
        let logged = self.log_command(|| Invocation::new(&start, timeout), false).map_err(super::remote::of_sandbox)?;
        let request = Request::Spawn { start, label: label.into(), time_limit_ms: milliseconds(timeout) };
        let started = Follower::open(self.remote.for_calls(), request);
        let mut follower = LoggedCommand::attach(logged, started, Follower::on_exit)?;
        if let Some(limit) = hosts_limit {
            follower.limit_time(&*self.remote, limit).map_err(super::remote::of_sandbox)?;
        }
        Ok(follower)
    }

    /// The jobs that run, oldest first.
    pub fn jobs(&self) -> Result<Vec<JobInfo>> {
        Job::list(&self.remote.for_calls())
    }

    /// The job whose main process has `pid` in the guest.
    pub fn job(&self, pid: u32) -> Job {
        Job { transport: self.remote.for_calls(), pid }
    }

    /// What `command` leaves open is taken from the sandbox's [`Settings`](crate::Settings), or else from its image.
    pub(super) fn start_request(&self, command: &Command) -> Result<Start> {
        let (mut command, terms) = (command.clone(), &self.record.terms);
        let env = terms.env.iter().map(|(name, value)| (path_from_bytes(name).into(), path_from_bytes(value).into()));
        command.env.splice(..0, env);
        command.workdir = command.workdir.or(terms.workdir.as_ref().map(|workdir| path_from_bytes(workdir).into()));
        command.user = command.user.or(terms.user.clone());
        command.check()?;
        command.request(&self.record.image, &[])
    }
}

pub(super) fn milliseconds(limit: Option<Duration>) -> Option<u64> {
    limit?.as_millis().try_into().ok()
}
