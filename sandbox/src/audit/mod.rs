//! The audit log, which a sandbox's supervisor writes. `docs/security.md` describes it.

mod event;
mod feed;
mod log;
mod network;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};

pub use event::{Event, Invocation, Lineage, List, Outcome, Reason, StartEvent, Text};
pub use feed::Feed;
pub use log::Log;
pub use network::{Direction, Granted};

use crate::agent::Connection;
use crate::base::{Error, Result, lock};
use crate::types::{Ending, Report};
use event::Limit;

/// Keeps the log of one sandbox, from its start to its end.
pub struct Audit {
    log: Arc<Log>,
    feed: OnceLock<Feed>,
    commands: Mutex<Commands>,
}

#[derive(Default)]
struct Commands {
    count: u64,
    /// Those whose ending has not been logged.
    open: BTreeSet<u64>,
}

impl Audit {
    pub fn new(log: Log) -> Self {
        Self { log: Arc::new(log), feed: OnceLock::new(), commands: Mutex::default() }
    }

    /// For a sandbox that had `count` commands before it was stopped.
    pub fn after(self, count: u64) -> Self {
        Self { commands: Mutex::new(Commands { count, ..Commands::default() }), ..self }
    }

    pub fn command_count(&self) -> u64 {
        lock(&self.commands).count
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// Logs the start of a guest that takes requests, and has it report from now on. Call it before waking the guest,
    /// which sets a snapshot's processes running.
    pub fn start(&self, start: StartEvent, agent: Connection) -> Result<()> {
        self.log.write(&Event::Start(start.into()))?;
        let _ = self.feed.set(Feed::subscribe(agent, Arc::clone(&self.log))?);
        Ok(())
    }

    /// Logs that the folder `root` is about to be copied in.
    pub fn workspace(&self, root: &std::path::Path) -> Result<()> {
        self.log.write(&Event::Workspace { path: Text::new(root.as_os_str().as_encoded_bytes()) })
    }

    /// Logs a command that is about to start, and returns its number. After an error, it must not start.
    pub fn command(&self, invocation: Invocation) -> Result<u64> {
        let mut commands = lock(&self.commands);
        let command = commands.count + 1;
        self.log.write(&Event::Command { command, invocation })?;
        commands.count = command;
        commands.open.insert(command);
        Ok(command)
    }

    /// Waits a moment for all that the guest has seen so far, and says whether it is in the log.
    pub fn catch_up(&self) -> bool {
        self.feed.get().is_some_and(Feed::catch_up)
    }

    /// Logs the ending of a command that leaves its sandbox running. There is no `outcome` if its caller went away.
    pub fn command_ended(&self, command: u64, outcome: Option<Outcome>) {
        let caught_up = self.catch_up();
        let mut commands = lock(&self.commands);
        if !commands.open.remove(&command) {
            return;
        }
        let trouble = outcome.as_ref().and_then(|it| trouble(Reason::of_ending(it.ending), it.message.clone()));
        self.log.note(&Event::CommandEnd { command, outcome, caught_up });
        if let Some(event) = trouble {
            self.log.note(&event);
        }
    }

    /// Ends the log, and gives `report` as the ending of every command that still runs.
    pub fn end(&self, reason: Reason, report: Option<&Report>, caught_up: bool) {
        if let Some(feed) = self.feed.get() {
            feed.finish();
        }
        let mut commands = lock(&self.commands);
        for command in std::mem::take(&mut commands.open) {
            self.log.note(&Event::CommandEnd { command, outcome: report.map(Outcome::from), caught_up });
        }
        let message = report.and_then(|report| report.message.as_ref()).map(Text::new);
        self.log.end(trouble(reason, message), reason, caught_up);
    }

    /// Ends the log of a sandbox that `error` ended, or kept from starting.
    pub fn fail(&self, error: &Error) {
        let report = Report::from(error);
        self.end(Reason::of_ending(report.ending), Some(&report), false);
    }
}

/// The limit or the failure behind `reason`.
fn trouble(reason: Reason, message: Option<Text>) -> Option<Event> {
    let limit = |limit| Some(Event::Limit { limit, count: 1 });
    match reason {
        Reason::TimeLimit => limit(Limit::Time),
        Reason::CpuTimeLimit => limit(Limit::CpuTime),
        Reason::Ttl => limit(Limit::Ttl),
        Reason::GuestCrash | Reason::Failure => Some(Event::Failure { message: message.unwrap_or_default() }),
        Reason::Finished | Reason::Abandoned | Reason::Removed | Reason::GuestShutdown | Reason::Stopped => None,
    }
}

impl Reason {
    pub fn of_ending(ending: Ending) -> Self {
        match ending {
            Ending::Exit | Ending::Signal | Ending::OutOfMemory | Ending::NotFound | Ending::NotExecutable => {
                Self::Finished
            }
            Ending::TimeLimit => Self::TimeLimit,
            Ending::CpuTimeLimit => Self::CpuTimeLimit,
            Ending::GuestCrash => Self::GuestCrash,
            Ending::GuestShutdown => Self::GuestShutdown,
            Ending::Failure => Self::Failure,
        }
    }
}
