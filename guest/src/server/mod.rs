//! The event loop. An event only records what has become possible and schedules a task. A task does a bounded
//! amount of work and schedules itself again if there is more, so no connection or command can hold up another.

mod children;
mod clients;
mod history;
mod interpreter;
mod job_ids;
mod job_log;
mod jobs;
mod network;
mod requests;

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cinderbox_protocol::frame::Kind;
use rustix::event::epoll::EventFlags;

use crate::cgroup::Workload;
use crate::command::Command;
use crate::connection::Connection;
use crate::error::Result;
use crate::events::{Poller, Source};
use crate::identity::Identity;
use crate::launch::Launcher;
use crate::memory::Reporter;
use crate::network::Network;
use crate::sudo::Sudo;
use crate::table::Table;
use crate::trust::Trust;
use children::Children;
use history::History;
use requests::Wait;

const EVENTS_PER_TURN: usize = 64;
/// How many exits are kept for `Attach`, and how much output with them. Those of the newest commands stay.
const MAX_UNCLAIMED_EXITS: usize = 256;
const MAX_UNCLAIMED_OUTPUT: usize = 4 << 20;
/// The logs of all jobs together may take as much as this many buffers for bulk data, which grow with the guest.
const LOG_BUFFERS: usize = 8;

pub struct Server {
    poller: Poller,
    listener: OwnedFd,
    children: Children,
    identity: Identity,
    workload: Workload,
    launcher: Launcher,
    /// A kernel of the user's may lack what it takes.
    network: Result<Network>,
    trust: Trust,
    sudo: Sudo,
    reporter: Reporter,
    clients: Table<Client>,
    last_client_id: u64,
    commands: Table<Command>,
    history: History,
    /// The requests that cannot be answered yet, oldest first, each with its client's id.
    waits: Vec<(u64, Wait)>,
    /// When to kill which job.
    time_limits: Vec<(u64, Instant)>,
    tasks: Vec<Task>,
}

/// A connection from the host, and what it is being used for.
struct Client {
    connection: Connection,
    role: Role,
    /// The denials of which it has yet to be told.
    notices: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Requests,
    /// Replies come in order, so no further request is read until the one in `waits` is answered.
    Waiting,
    /// Carries the streams of this command.
    Attached(u64),
    /// Gets a copy of this job's output.
    Following(u64),
    /// This command's exit is queued. Input is discarded until the host closes, because to close a socket
    /// with unread input may reset it and lose output.
    Finished(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    Serve { client: u64 },
    Tend { command: u64 },
    PrepareLaunch,
    Advance { flow: u64 },
}

impl Server {
    pub fn new(listener: OwnedFd, identity: Identity, workload: Workload, bulk_pipe_size: usize) -> Result<Self> {
        let poller = Poller::new()?;
        let children = Children::new()?;
        poller.watch(&listener, Source::Listener)?;
        poller.watch(&children, Source::Children)?;
        Ok(Self {
            network: Network::new(&poller),
            trust: Trust::default(),
            sudo: Sudo::default(),
            reporter: Reporter::open(),
            poller,
            listener,
            children,
            identity,
            workload,
            launcher: Launcher::new(bulk_pipe_size)?,
            clients: Table::new(),
            last_client_id: 0,
            commands: Table::new(),
            history: History::new(LOG_BUFFERS * bulk_pipe_size),
            waits: Vec::new(),
            time_limits: Vec::new(),
            tasks: Vec::new(),
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_TURN];
        let mut due = Vec::new();
        loop {
            let timeout = if self.tasks.is_empty() { self.time_to_deadline() } else { Some(Duration::ZERO) };
            for (source, flags) in self.poller.wait(&mut events, timeout)? {
                self.notice(source, flags);
            }
            std::mem::swap(&mut due, &mut self.tasks);
            for task in due.drain(..) {
                match task {
                    Task::Serve { client } => self.serve(client),
                    Task::Tend { command } => self.tend(command),
                    Task::PrepareLaunch => self.launcher.prepare(&self.workload, &self.poller),
                    Task::Advance { flow } => self.advance(flow),
                }
            }
            if !self.waits.is_empty() {
                self.settle_waits();
            }
            if !self.time_limits.is_empty() {
                self.enforce_time_limits();
            }
            if let Ok(network) = &mut self.network {
                network.expire(&self.poller);
            }
        }
    }

    fn schedule(&mut self, task: Task) {
        if !self.tasks.contains(&task) {
            self.tasks.push(task);
        }
    }

    /// Schedules all that a change in a command may have made possible.
    fn schedule_command(&mut self, id: u64) {
        if let Some(client) = self.commands.get_mut(id).and_then(|command| command.connection()) {
            self.schedule(Task::Serve { client });
        }
        self.schedule(Task::Tend { command: id });
    }

    fn notice(&mut self, source: Source, flags: EventFlags) {
        match source {
            Source::Listener => self.accept(),
            Source::Children => self.reap(),
            // Every turn checks the waiting requests.
            Source::AwaitedCgroup => {}
            Source::Connection(id) => {
                if let Some(client) = self.clients.get_mut(id) {
                    client.connection.notice(flags);
                    self.schedule(Task::Serve { client: id });
                }
            }
            Source::Stdout(id) | Source::Stderr(id) => {
                if let Some(command) = self.commands.get_mut(id) {
                    let kind = if source == Source::Stdout(id) { Kind::Stdout } else { Kind::Stderr };
                    command.outputs.notice(kind, flags);
                    self.schedule_command(id);
                }
            }
            Source::Stdin(id) | Source::Cgroup(id) => self.schedule_command(id),
            Source::Outbound
            | Source::Packets
            | Source::NameServer
            | Source::NameStream(_)
            | Source::Verdicts
            | Source::Flow(_) => self.notice_network(source, flags),
        }
    }

    fn reap(&mut self) {
        self.children.acknowledge();
        while let Some((pid, exit)) = self.children.reap() {
            let Some((id, command)) = self.commands.newest_first().find(|(_, command)| command.is_running_as(pid))
            else {
                continue;
            };
            let exit = command.record_exit(exit, self.workload.oom_kills());
            if command.job.is_some() {
                self.history.end(id, exit);
            }
            if command.is_unclaimed() {
                self.limit_unclaimed();
            }
            self.schedule_command(id);
        }
    }

    /// Does the work for a command that involves no connection.
    fn tend(&mut self, id: u64) {
        let Some(command) = self.commands.get_mut(id) else { return };
        if !command.followers().is_empty() {
            return self.broadcast(id);
        }
        let is_attached = command.connection().is_some();
        match command.job {
            Some(_) => jobs::absorb(id, command, &mut self.history),
            None => command.outputs.absorb(is_attached),
        }
        if command.clean_up(id, &self.workload, &self.poller) {
            self.commands.remove(id);
        } else if command.outputs.needs_absorbing(is_attached) {
            self.schedule(Task::Tend { command: id });
        }
    }

    fn limit_unclaimed(&mut self) {
        let mut output_len = 0;
        let unclaimed = self.commands.newest_first().filter(|(_, command)| command.is_unclaimed());
        for (newer_count, (id, command)) in unclaimed.enumerate() {
            output_len += command.outputs.backlog.len();
            if newer_count >= MAX_UNCLAIMED_EXITS {
                command.forget();
                self.tasks.push(Task::Tend { command: id });
            } else if output_len > MAX_UNCLAIMED_OUTPUT {
                command.outputs.backlog.drop_all();
            }
        }
    }
}
