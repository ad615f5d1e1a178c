//! Turns a [`Start`] request into a running [`Command`].

mod accounts;
mod program;
pub mod scheduling;
mod spawn;
mod stdio;
pub mod vfork;

use std::os::fd::{AsFd, OwnedFd};

use cinderbox_protocol::Start;
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use crate::cgroup::{CommandGroup, Workload};
use crate::command::Command;
use crate::error::{Context, Result};
use crate::events::Poller;
pub use accounts::{Account, Names};
use program::Program;
use stdio::Stdio;

pub struct Launcher {
    null: OwnedFd,
    bulk_pipe_size: usize,
    last_id: u64,
    spare: Option<Spare>,
    /// Root's account as of the last `prepare`, which spares most commands the reading of two files.
    root: Option<Account>,
}

/// What the next command needs, whatever it is.
struct Spare {
    id: u64,
    cgroup: CommandGroup,
    stdio: Stdio,
}

impl Launcher {
    pub fn new(bulk_pipe_size: usize) -> Result<Self> {
        scheduling::become_agent().or_cannot("raise the agent's priority")?;
        // Rust ignores SIGPIPE, which children would inherit. PID 1 is immune to the default action anyway.
        // SAFETY: no handler is installed.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let null = rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            .or_cannot("open /dev/null")?;
        Ok(Self { null, bulk_pipe_size, last_id: 0, spare: None, root: None })
    }

    /// Whether `id` was given to a command, which may be long gone.
    pub fn has_issued(&self, id: u64) -> bool {
        (1..=self.last_id).contains(&id) && self.spare.as_ref().is_none_or(|spare| spare.id != id)
    }

    /// Does ahead of time what can be done for the next command. `launch` repeats and reports whatever fails here.
    pub fn prepare(&mut self, workload: &Workload, poller: &Poller) {
        self.spare = self.take_spare(workload, poller).ok();
        self.root = Account::look_up("").ok();
    }

    /// Returns the new command and its id. The workload must not be frozen.
    pub fn launch(&mut self, start: &Start, workload: &Workload, poller: &Poller) -> Result<(u64, Command)> {
        let Spare { id, cgroup, stdio } = self.take_spare(workload, poller)?;
        let oom_kills = workload.oom_kills();
        let outcome = self.fit_stdio(stdio, start, id, poller).map(|stdio| (self.spawn(start, &stdio, &cgroup), stdio));
        match outcome {
            Ok((Ok(pid), stdio)) => Ok((id, Command::new(pid, cgroup, stdio.input, stdio.outputs, oom_kills))),
            Ok((Err(error), _)) | Err(error) => {
                cgroup.remove(workload);
                Err(error)
            }
        }
    }

    fn take_spare(&mut self, workload: &Workload, poller: &Poller) -> Result<Spare> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        self.last_id += 1;
        let id = self.last_id;
        let stdio = Stdio::pipes(id, poller, self.bulk_pipe_size)?;
        Ok(Spare { id, cgroup: workload.add_command(id)?, stdio })
    }

    fn fit_stdio(&self, mut stdio: Stdio, start: &Start, id: u64, poller: &Poller) -> Result<Stdio> {
        if let Some(size) = start.terminal {
            stdio = Stdio::terminal(id, poller, size)?;
        }
        if start.stdin {
            stdio.open_input(id, poller, self.bulk_pipe_size)?;
        }
        Ok(stdio)
    }

    fn spawn(&self, start: &Start, stdio: &Stdio, cgroup: &CommandGroup) -> Result<Pid> {
        let account = match (&start.user, &self.root) {
            (None, Some(root)) => root,
            (user, _) => &Account::look_up(user.as_deref().unwrap_or_default())?,
        };
        if !account.uid.is_root() {
            stdio.child.give_to(account.uid)?;
        }
        spawn::spawn(&spawn::Plan {
            program: &Program::new(start, &account.home)?,
            account,
            stdio: stdio.child.descriptors(&self.null),
            has_terminal: start.terminal.is_some(),
            cgroup: cgroup.as_fd(),
        })
    }
}
