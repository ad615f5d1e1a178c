//! What each request does.

use std::time::{Duration, Instant};

use cinderbox_protocol::frame::Kind;
use cinderbox_protocol::{Bytes, Failure, Reply, Request, Start, VERSION, Wake};

use super::jobs::Spawn;
use super::network::Purpose;
use super::{Role, Server, Task};
use crate::cgroup::Watch;
use crate::command::Command;
use crate::error::{Context, Error, Result};
use crate::network::Network;
use crate::transfer::{Transfer, TransferKind};
use crate::watch::{self, Limits};

/// What becomes of a request's connection.
pub enum Outcome {
    Reply(Reply),
    Replies(Vec<Reply>),
    /// Some of a job's log, which `Done` follows.
    Output {
        header: Reply,
        pieces: Vec<(Kind, Vec<u8>)>,
    },
    /// It gets this job's output from now on.
    Follow(u64),
    Wait(Wait),
    /// It carries the streams of this command from now on.
    Attach(u64),
    /// It leaves the event loop.
    Transfer(Transfer),
    /// It leaves the event loop, to carry observations.
    Watch(Limits),
    Network(Purpose),
    /// It leaves the agent.
    Interpreter,
}

pub const DONE: Outcome = Outcome::Reply(Reply::Done);

/// What a request waits for.
pub enum Wait {
    AllKilled(Watch),
    AllKilledForShutDown(Watch),
    AllFrozen {
        watch: Watch,
        deadline: Instant,
    },
    /// A child in a frozen cgroup would never reach `execve`, and the agent would hang with it.
    Thaw(Box<Start>),
    Drained,
    ThawForJob(Box<Spawn>),
    /// A job's input must take the `rest`, or else its end.
    Input {
        id: u64,
        rest: Option<Bytes>,
    },
    JobEnd(u64),
    JobOutput {
        id: u64,
        from: u64,
        waits: bool,
    },
}

impl Server {
    pub(super) fn dispatch(&mut self, request: Request) -> Result<Outcome> {
        match request {
            Request::Wake(wake) => self.wake(&wake),
            Request::Start(start) if self.workload.is_frozen() => Ok(Outcome::Wait(Wait::Thaw(Box::new(start)))),
            Request::Start(start) => self.start(&start),
            Request::Attach { id } => self.take_over(id),
            Request::Signal { id, signal, group } => self.running(id)?.signal(signal, group).map(|()| DONE),
            Request::Kill { id } => self.kill(id),
            Request::Resize { id, size } => self.running(id)?.resize(size).map(|()| DONE),
            Request::Freeze { deadline_ms } => self.freeze(Duration::from_millis(deadline_ms.into())),
            Request::Thaw => self.workload.set_frozen(false).map(|()| DONE),
            Request::CopyIn { destination, name, owner } => {
                Transfer::prepare(TransferKind::Receive { destination, name, owner }).map(Outcome::Transfer)
            }
            Request::CopyOver { destination, owner } => {
                Transfer::prepare(TransferKind::Replace { destination, owner }).map(Outcome::Transfer)
            }
            Request::CopyOut { source } => Transfer::prepare(TransferKind::Send { source }).map(Outcome::Transfer),
            Request::Files { user, path, action } => {
                Transfer::prepare(TransferKind::Operate { user, path, action }).map(Outcome::Transfer)
            }
            Request::Spawn { start, label, time_limit_ms } => {
                Ok(Outcome::Wait(Wait::ThawForJob(Box::new(Spawn { start, label, time_limit_ms, is_detached: false }))))
            }
            Request::Detach { start, time_limit_ms } => {
                let spawn = Spawn { start, label: String::new(), time_limit_ms, is_detached: true };
                Ok(Outcome::Wait(Wait::ThawForJob(Box::new(spawn))))
            }
            Request::JobHistory => Ok(self.list_history()),
            Request::AwaitJob { id } => Ok(Outcome::Wait(Wait::JobEnd(id))),
            Request::ReadJob { id, from, waits } => Ok(Outcome::Wait(Wait::JobOutput { id, from, waits })),
            Request::SignalJob { id, signal } => self.signal_job(id, signal),
            Request::Jobs => Ok(self.list_jobs()),
            Request::Job { pid, action } => self.act_on_job(pid, action),
            Request::Usage => crate::usage::measure().map(|usage| Outcome::Reply(Reply::Usage(usage))),
            Request::ShutDown => Ok(Outcome::Wait(Wait::AllKilledForShutDown(self.workload.kill(&self.poller)?))),
            Request::Watch => Limits::from_now(&self.workload).map(Outcome::Watch),
            Request::CatchUp => Err(Error::other("this connection does not watch")),
            Request::Network => Ok(Outcome::Network(Purpose::Verdicts)),
            Request::Allow { .. } | Request::Records { .. } | Request::Refuse { .. } => {
                Err(Error::other("this connection carries no questions"))
            }
            Request::Carry { id } => Ok(Outcome::Network(Purpose::Flow(id))),
            Request::Reach { port } => self.reach(port).map(Outcome::Network),
            Request::Settle => {
                self.reporter.release_now();
                crate::fragments::set_aside().map(|()| DONE)
            }
            Request::ReleaseMemory => {
                self.reporter.release_now();
                Ok(DONE)
            }
            Request::Mount(mounts) => mounts.iter().try_for_each(crate::boot::mount_image).map(|()| DONE),
            Request::Interpreter => Ok(Outcome::Interpreter),
            Request::Drain => Ok(Outcome::Wait(Wait::Drained)),
        }
    }

    /// Applies the outcome of a request to its client.
    pub(super) fn conclude(&mut self, client_id: u64, outcome: Result<Outcome>) {
        let Some(client) = self.clients.get_mut(client_id) else { return };
        client.role = match outcome.unwrap_or_else(|error| Outcome::Reply(error.into())) {
            Outcome::Reply(reply) => {
                client.connection.queue_reply(&reply);
                Role::Requests
            }
            Outcome::Replies(replies) => {
                replies.iter().for_each(|reply| client.connection.queue_reply(reply));
                Role::Requests
            }
            Outcome::Output { header, pieces } => {
                client.connection.queue_reply(&header);
                for (kind, bytes) in pieces {
                    client.connection.queue_frame(kind, |payload| payload.extend_from_slice(&bytes));
                }
                client.connection.queue_reply(&Reply::Done);
                Role::Requests
            }
            Outcome::Follow(id) => {
                let Some(command) = self.commands.get_mut(id) else { return };
                command.attach(id, client_id, &mut client.connection);
                Role::Following(id)
            }
            Outcome::Wait(wait) => {
                self.waits.push((client_id, wait));
                Role::Waiting
            }
            Outcome::Attach(id) => {
                let Some(command) = self.commands.get_mut(id) else { return };
                command.attach(id, client_id, &mut client.connection);
                Role::Attached(id)
            }
            Outcome::Transfer(transfer) => return self.hand_over(client_id, transfer),
            Outcome::Network(purpose) => return self.give_to_network(client_id, purpose),
            Outcome::Interpreter => return self.give_to_interpreter(client_id),
            Outcome::Watch(limits) => {
                let Some(client) = self.clients.remove(client_id) else { return };
                self.poller.forget(&client.connection);
                return watch::begin(client.connection, limits);
            }
        };
    }

    #[cold]
    #[inline(never)]
    fn hand_over(&mut self, client_id: u64, transfer: Transfer) {
        let Some(client) = self.clients.remove(client_id) else { return };
        let parts = client.connection.into_parts();
        self.poller.forget(&parts.socket);
        self.reporter.remind();
        transfer.begin(parts);
    }

    /// Answers the waiting requests whose time has come.
    pub(super) fn settle_waits(&mut self) {
        for (client, mut wait) in std::mem::take(&mut self.waits) {
            let is_frozen = self.workload.is_frozen();
            let outcome = match &mut wait {
                Wait::AllKilled(watch) if watch.is_empty() => Ok(DONE),
                Wait::AllKilledForShutDown(watch) if watch.is_empty() => self.leave_disk(),
                Wait::Drained if !self.network.as_mut().is_ok_and(Network::has_unsent) => Ok(DONE),
                Wait::AllFrozen { watch, deadline }
                    if !is_frozen || watch.is_frozen() || Instant::now() >= *deadline =>
                {
                    Ok(DONE)
                }
                // A start that was queued when a snapshot was taken belongs to the original, not to its clones.
                Wait::Thaw(_) | Wait::ThawForJob(_) if !is_frozen && !self.is_listening(client) => {
                    self.close(client);
                    continue;
                }
                Wait::Thaw(start) if !is_frozen => self.start(start),
                Wait::ThawForJob(spawn) if !is_frozen => self.spawn(spawn),
                Wait::Input { id, rest } => match self.feed(*id, rest.as_mut()) {
                    Some(outcome) => outcome,
                    None => {
                        self.waits.push((client, wait));
                        continue;
                    }
                },
                Wait::JobEnd(id) if let Some(outcome) = self.job_ending(*id) => outcome,
                Wait::JobOutput { id, from, waits } if let Some(outcome) = self.read_job(*id, *from, *waits) => outcome,
                _ => {
                    self.waits.push((client, wait));
                    continue;
                }
            };
            self.conclude(client, outcome);
            self.schedule(Task::Serve { client });
        }
    }

    pub(super) fn time_to_deadline(&self) -> Option<Duration> {
        let deadlines = self.waits.iter().filter_map(|(_, wait)| match wait {
            Wait::AllFrozen { deadline, .. } => Some(deadline),
            _ => None,
        });
        let deadlines = deadlines.chain(self.time_limits.iter().map(|(_, deadline)| deadline));
        let deadlines = deadlines.chain(self.network.as_ref().ok().and_then(Network::deadline));
        deadlines.min().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn is_listening(&mut self, client: u64) -> bool {
        self.clients.get_mut(client).is_some_and(|client| {
            client.connection.probe();
            !client.connection.is_broken()
        })
    }

    fn wake(&mut self, wake: &Wake) -> Result<Outcome> {
        self.identity.assume(wake)?;
        self.workload.limit_processes(wake.max_processes)?;
        self.wake_network(wake.network.as_ref())?;
        self.sudo.set(wake.sudo == Some(true)).or_cannot("take sudo away from user")?;
        self.workload.set_frozen(false)?;
        Ok(Outcome::Reply(Reply::Awake { version: VERSION }))
    }

    /// The next boot's agent would not know what this one has written for the host.
    #[cold]
    fn leave_disk(&mut self) -> Result<Outcome> {
        self.trust.set(None).and_then(|()| self.sudo.set(false)).or_cannot("take the grants back")?;
        // The first may only move a file system's data into the file that holds it.
        rustix::fs::sync();
        rustix::fs::sync();
        Ok(DONE)
    }

    fn start(&mut self, start: &Start) -> Result<Outcome> {
        let (id, command) = self.launch(start)?;
        self.commands.push(id, command);
        Ok(Outcome::Attach(id))
    }

    pub(super) fn launch(&mut self, start: &Start) -> Result<(u64, Command)> {
        let amended = self.trust.amend(start);
        self.launcher.launch(amended.as_ref().unwrap_or(start), &self.workload, &self.poller)
    }

    fn take_over(&mut self, id: u64) -> Result<Outcome> {
        if let Some(previous) = self.commands.get_mut(id).and_then(|command| command.connection()) {
            self.close(previous);
        }
        match self.commands.get_mut(id) {
            Some(command) if !command.is_forgotten() && command.job.is_none() => Ok(Outcome::Attach(id)),
            _ => Err(no_such_process(id)),
        }
    }

    fn kill(&mut self, id: u64) -> Result<Outcome> {
        match self.commands.get_mut(id) {
            // The job has ended in time, so what it has left in the background may go on.
            Some(command) if command.job.is_some() && !command.is_running() => Ok(DONE),
            Some(command) => {
                self.history.mark_overdue(id);
                Ok(command.kill(&self.poller)?.map_or(DONE, |watch| Outcome::Wait(Wait::AllKilled(watch))))
            }
            // A kill that loses the race with the command's own end has still got what it wanted.
            None if self.launcher.has_issued(id) => Ok(DONE),
            None => Err(no_such_process(id)),
        }
    }

    fn freeze(&mut self, timeout: Duration) -> Result<Outcome> {
        // A snapshot follows. What is prepared now is prepared in all of its clones.
        self.launcher.prepare(&self.workload, &self.poller);
        let watch = self.workload.watch(&self.poller)?;
        self.workload.set_frozen(true)?;
        Ok(Outcome::Wait(Wait::AllFrozen { watch, deadline: Instant::now() + timeout }))
    }

    fn running(&mut self, id: u64) -> Result<&mut Command> {
        self.commands.get_mut(id).filter(|command| command.is_running()).ok_or_else(|| no_such_process(id))
    }
}

fn no_such_process(id: u64) -> Error {
    Error::new(Failure::NotFound, format!("there is no process with id {id}"))
}
