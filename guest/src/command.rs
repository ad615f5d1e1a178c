//! A command: its main process, its cgroup and its streams, from the start until nothing of it is left.

use std::os::fd::{AsFd, BorrowedFd};

use cinderbox_protocol::{Exit, Reply, TerminalSize};
use rustix::process::Pid;

use crate::cgroup::{CommandGroup, Watch, Workload};
use crate::connection::Connection;
use crate::error::{Context, Error, Result, check};
use crate::events::{Poller, Source};
use crate::streams::{self, Input, Outputs};

pub struct Command {
    pid: Pid,
    /// `None` once it is empty and removed.
    cgroup: Option<CommandGroup>,
    pub input: Input,
    pub outputs: Outputs,
    /// The id of the attached connection.
    connection: Option<u64>,
    oom_kills_at_start: u64,
    stage: Stage,
    pub job: Option<JobState>,
}

/// What a command has that is followed instead of attached to.
pub struct JobState {
    pub label: String,
    /// The ids of their connections.
    pub followers: Vec<u64>,
    /// Nobody is expected to follow it, so only its log and its history keep its output and its exit.
    pub is_detached: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Exited(Exit),
    /// The exit was delivered or given up. Only descendants may remain.
    Forgotten,
}

impl Command {
    pub fn new(pid: Pid, cgroup: CommandGroup, input: Input, outputs: Outputs, oom_kills_at_start: u64) -> Self {
        Self {
            pid,
            cgroup: Some(cgroup),
            input,
            outputs,
            connection: None,
            oom_kills_at_start,
            stage: Stage::Running,
            job: None,
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    pub fn cgroup(&self) -> Option<BorrowedFd<'_>> {
        self.cgroup.as_ref().map(AsFd::as_fd)
    }

    pub fn followers(&self) -> &[u64] {
        self.job.as_ref().map_or(&[], |job| &job.followers)
    }

    /// Whether any connection is attached or follows.
    pub fn has_readers(&self) -> bool {
        self.connection.is_some() || !self.followers().is_empty()
    }

    pub fn connection(&self) -> Option<u64> {
        self.connection
    }

    pub fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub fn is_running_as(&self, pid: Pid) -> bool {
        self.is_running() && self.pid == pid
    }

    pub fn is_forgotten(&self) -> bool {
        self.stage == Stage::Forgotten
    }

    /// Whether it has exited and waits for a connection to tell.
    pub fn is_unclaimed(&self) -> bool {
        matches!(self.stage, Stage::Exited(_)) && !self.has_readers()
    }

    /// Queues the first reply and the output that was kept.
    pub fn attach(&mut self, id: u64, connection_id: u64, connection: &mut Connection) {
        let (pid, backlog) = (self.pid(), std::mem::take(&mut self.outputs.backlog));
        if let Some(job) = &mut self.job {
            job.followers.push(connection_id);
            connection.queue_reply(&Reply::Job { pid, label: job.label.clone(), id: Some(id) });
        } else {
            self.connection = Some(connection_id);
            connection.queue_reply(&Reply::Started { id, pid, dropped: backlog.dropped() });
        }
        backlog.replay(|kind, bytes| connection.queue_frame(kind, |payload| payload.extend_from_slice(bytes)));
    }

    pub fn detach(&mut self, connection_id: u64) {
        if let Some(job) = &mut self.job {
            return job.followers.retain(|&follower| follower != connection_id);
        }
        self.connection = None;
        self.input.hang_up();
        self.outputs.detach();
    }

    pub fn forget(&mut self) {
        self.stage = Stage::Forgotten;
        self.outputs.backlog.drop_all();
    }

    /// Moves some input and output. Returns whether to call again without waiting for an event.
    pub fn exchange(&mut self, connection: &mut Connection) -> bool {
        self.input.receive(connection) | self.outputs.send(connection)
    }

    /// Records the end of the main process. `oom_kills` is the workload's count so far.
    pub fn record_exit(&mut self, exit: Exit, oom_kills: u64) -> Exit {
        let exit = Exit { out_of_memory: oom_kills > self.oom_kills_at_start, ..exit };
        self.stage = Stage::Exited(exit);
        self.input = Input::Closed;
        self.outputs.mark_end();
        exit
    }

    /// How it ended, once all of its output has been passed on.
    pub fn final_exit(&self) -> Option<Exit> {
        match self.stage {
            Stage::Exited(exit) if self.outputs.is_complete() => Some(exit),
            _ => None,
        }
    }

    /// The main process must be running, or its id might be another's by now.
    pub fn signal(&self, signal: i32, whole_group: bool) -> Result<()> {
        let pid = self.pid.as_raw_pid();
        // SAFETY: the call takes only numbers.
        let sent = check(unsafe { libc::kill(if whole_group { -pid } else { pid }, signal) });
        sent.map(drop).or_cannot(format_args!("send signal {signal} to process {pid}"))
    }

    /// Kills all of its processes. Returns a watch on them, unless they were gone already.
    pub fn kill(&self, poller: &Poller) -> Result<Option<Watch>> {
        let watch = self.cgroup.as_ref().map(|cgroup| cgroup.kill(poller)).transpose();
        // As root, the main process may have moved itself to another cgroup.
        if self.is_running() {
            self.signal(libc::SIGKILL, false)?;
        }
        watch
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        let master = self.outputs.terminal().ok_or_else(|| Error::other("the process has no terminal to resize"))?;
        streams::resize_terminal(master, size).or_cannot("resize the terminal")
    }

    /// Frees what is no longer needed, and returns whether that was everything. It does nothing while a connection
    /// is attached, so the host never waits for it.
    pub fn clean_up(&mut self, id: u64, workload: &Workload, poller: &Poller) -> bool {
        if self.is_running() || self.has_readers() {
            return false;
        }
        self.cgroup.take_if(|cgroup| cgroup.remove_or_watch(workload, poller, Source::Cgroup(id)));
        self.outputs.close_spent() && self.cgroup.is_none() && self.is_forgotten()
    }
}
