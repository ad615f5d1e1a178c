//! Jobs: commands that any number of connections follow, and that keep their input open without one.
//!
//! Output is copied to every follower, at the pace of the slowest. With none, it goes to the backlog. Either way
//! the job's log gets it too.

use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use cinderbox_protocol::{Bytes, Failure, JobAction, Reply, Start};

use super::history::History;
use super::requests::{DONE, Outcome, Wait};
use super::{Role, Server, Task};
use crate::command::{Command, JobState};
use crate::error::{Error, Result};
use crate::files;
use crate::launch::Account;

pub struct Spawn {
    pub start: Start,
    pub label: String,
    pub time_limit_ms: Option<u64>,
    pub is_detached: bool,
}

impl Server {
    #[inline(never)]
    pub(super) fn spawn(&mut self, spawn: &mut Spawn) -> Result<Outcome> {
        let start = &mut spawn.start;
        let workdir = start.workdir.as_ref().map_or(&[][..], |workdir| workdir);
        if !spawn.is_detached && !workdir.starts_with(b"/") {
            let home = Account::look_up(start.user.as_deref().unwrap_or_default())?.home;
            let resolved = files::resolve(workdir, &home);
            // Many system accounts have a home that does not exist.
            let is_usable = !workdir.is_empty() || resolved.is_dir();
            start.workdir = is_usable.then(|| resolved.into_os_string().into_vec().into());
        }
        let (id, mut command) = self.launch(start)?;
        let (pid, label) = (command.pid(), std::mem::take(&mut spawn.label));
        command.job = Some(JobState { label, followers: Vec::new(), is_detached: spawn.is_detached });
        self.history.begin(id, pid, spawn);
        self.commands.push(id, command);
        let deadline = spawn.time_limit_ms.and_then(|limit| Instant::now().checked_add(Duration::from_millis(limit)));
        self.time_limits.extend(deadline.map(|deadline| (id, deadline)));
        if spawn.is_detached {
            return Ok(Outcome::Reply(Reply::Job { pid, label: String::new(), id: Some(id) }));
        }
        Ok(Outcome::Follow(id))
    }

    #[inline(never)]
    pub(super) fn list_jobs(&mut self) -> Outcome {
        let jobs = self.commands.newest_first().filter(|(_, command)| command.is_running()).filter_map(|(id, it)| {
            Some(Reply::Job { pid: it.pid(), label: it.job.as_ref()?.label.clone(), id: Some(id) })
        });
        Outcome::Replies(jobs.chain([Reply::Done]).collect())
    }

    #[inline(never)]
    pub(super) fn act_on_job(&mut self, pid: u32, action: JobAction) -> Result<Outcome> {
        let takes_ended = action == JobAction::Follow;
        let is_meant = |command: &Command| {
            let is_there = command.is_running() || takes_ended && !command.is_forgotten();
            command.job.is_some() && command.pid() == pid && is_there
        };
        let found = self.commands.newest_first().find(|(_, command)| is_meant(command));
        let (id, command) = found.ok_or_else(|| Error::new(Failure::NotFound, format!("no command has pid {pid}")))?;
        match action {
            JobAction::Follow => Ok(Outcome::Follow(id)),
            JobAction::Write(bytes) => Ok(Outcome::Wait(Wait::Input { id, rest: Some(bytes) })),
            JobAction::CloseInput => Ok(Outcome::Wait(Wait::Input { id, rest: None })),
            JobAction::Signal(signal) => command.signal(signal, true).map(|()| DONE),
            JobAction::Resize(size) => command.resize(size).map(|()| DONE),
        }
    }

    /// Writes some of `rest` to a job's input, or ends the input if there is none. `None` means that the job must
    /// read first.
    #[inline(never)]
    pub(super) fn feed(&mut self, id: u64, rest: Option<&mut Bytes>) -> Option<Result<Outcome>> {
        let Some(command) = self.commands.get_mut(id).filter(|command| command.is_running()) else {
            return Some(Err(Error::new(Failure::NotFound, "the command has ended")));
        };
        let Some(rest) = rest else { return command.input.close().then_some(Ok(DONE)) };
        while !rest.is_empty() && command.input.is_open() {
            let len = command.input.write(rest)?;
            rest.drain(..len);
        }
        let closed = || Error::other("the command's input is closed, or was not asked for at its start");
        Some(command.input.is_open().then_some(DONE).ok_or_else(closed))
    }

    /// Gives the followers of a job some of its output, and in the end its exit.
    #[inline(never)]
    pub(super) fn broadcast(&mut self, id: u64) {
        let Some(command) = self.commands.get_mut(id) else { return };
        let followers = command.followers().to_vec();
        let clients = &mut self.clients;
        // The follower that has no room schedules this again, when it has some or closes.
        if !followers.iter().all(|&it| clients.get_mut(it).is_none_or(|client| client.connection.make_room())) {
            return;
        }
        let mut output = Vec::new();
        command.outputs.drain(|kind, bytes| output.push((kind, bytes)));
        output.iter().for_each(|(kind, bytes)| self.history.log(id, *kind, bytes));
        for follower in followers {
            let Some(client) = clients.get_mut(follower).filter(|it| it.role == Role::Following(id)) else { continue };
            for (kind, bytes) in &output {
                client.connection.queue_frame(*kind, |payload| payload.extend_from_slice(bytes));
            }
            if let Some(exit) = command.final_exit() {
                client.connection.queue_reply(&Reply::Exited(exit));
                client.role = Role::Finished(id);
            }
            client.connection.flush();
        }
        if command.outputs.needs_absorbing(false) {
            self.schedule(Task::Tend { command: id });
        }
    }

    /// Kills the jobs whose time is up, with their descendants.
    #[inline(never)]
    pub(super) fn enforce_time_limits(&mut self) {
        let now = Instant::now();
        self.time_limits.retain(|&(id, deadline)| {
            let Some(command) = self.commands.get_mut(id).filter(|command| command.is_running()) else { return false };
            if now >= deadline {
                self.history.mark_overdue(id);
                let _ = command.kill(&self.poller);
            }
            now < deadline
        });
    }
}

/// Reads some output of the job `id`, which has no follower.
#[inline(never)]
pub fn absorb(id: u64, command: &mut Command, history: &mut History) {
    let is_detached = command.job.as_ref().is_some_and(|job| job.is_detached);
    let mut backlog = std::mem::take(&mut command.outputs.backlog);
    command.outputs.drain(|kind, bytes| {
        history.log(id, kind, &bytes);
        if !is_detached {
            backlog.push(kind, &bytes);
        }
    });
    command.outputs.backlog = backlog;
    if is_detached && command.final_exit().is_some() {
        command.forget();
    }
}
