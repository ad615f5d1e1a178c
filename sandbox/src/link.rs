//! The way to a sandbox, whether this process supervises it or another does.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cinderbox_protocol::Request;

use crate::agent::Connection;
use crate::gateway::{DRAIN_TIME, Notice};
use crate::trace::Measurements;
use crate::vm::Vm;
use crate::{Error, ErrorKind, Port, Report, Result, Usage};

/// A second Ctrl-C that was meant for the command must not cost its changes, which are usually read by then.
const LAST_CHANCE: Duration = Duration::from_secs(5);

pub trait Link: Send + Sync {
    /// A new connection to the agent, with a deadline for its first answer.
    fn connect(&self) -> Result<Connection>;
    /// The real cause of `symptom` on a connection.
    fn explain(&self, symptom: &io::Error) -> Error;
    /// Kills a command and its descendants. The sandbox goes too, unless it lasts and its guest confirms.
    fn kill(&self, id: u64);
    /// Has a sandbox that outlives this process kill a command `after` a time, unless a byte comes on the socket.
    fn kill_later(&self, _id: u64, _after: Duration) -> Result<Option<UnixStream>> {
        Ok(None)
    }
    fn usage(&self) -> Option<Usage>;
    /// Does what is left to do when a command has ended with `report`.
    fn conclude(&self, _report: &mut Report) {}
    /// Ends a `conclude` that is under way, unless it is done soon.
    fn interrupt_conclusion(&self) {}
    /// Takes what the monitor measured of its start. Only that of a traced run measures anything.
    fn measurements(&self) -> Measurements {
        Measurements::default()
    }
    /// The words for a denial that the agent has mentioned.
    fn notice(&self, _id: u64) -> Option<Notice> {
        None
    }
    fn ports(&self) -> Vec<Port> {
        Vec::new()
    }
    /// Closes the network of a sandbox that ends with its command. The agent has said whether it `has_unsent` bytes.
    fn close_network(&self, _has_unsent: bool) {}
}

impl Link for Vm {
    fn connect(&self) -> Result<Connection> {
        Ok(Connection::new(self.monitor.connect()?, self.monitor.patience()))
    }

    fn explain(&self, symptom: &io::Error) -> Error {
        self.monitor.explain(symptom)
    }

    fn kill(&self, id: u64) {
        if self.workspace.get().is_some_and(|workspace| workspace.applies) && self.confirms_kill(id) {
            return;
        }
        self.monitor.end(Error::new(ErrorKind::Limit, "the sandbox was killed to stop a command", ""));
    }

    fn usage(&self) -> Option<Usage> {
        self.monitor.usage()
    }

    fn conclude(&self, report: &mut Report) {
        self.workspace.get().inspect(|workspace| workspace.conclude(self, report));
    }

    fn interrupt_conclusion(&self) {
        if self.workspace.get().is_some_and(|workspace| workspace.is_fetching_after(LAST_CHANCE)) {
            self.monitor.end(Error::new(ErrorKind::Limit, "a signal came while they were read", ""));
        }
    }

    fn measurements(&self) -> Measurements {
        self.monitor.measurements()
    }

    fn notice(&self, id: u64) -> Option<Notice> {
        self.gateway.get()?.notice(id)
    }

    fn ports(&self) -> Vec<Port> {
        self.gateway.get().map(|gateway| gateway.ports()).unwrap_or_default()
    }

    fn close_network(&self, has_unsent: bool) {
        let Some(gateway) = self.gateway.get() else { return };
        if has_unsent && let Ok(mut agent) = self.connect() {
            agent.stream().deadline = Some(Instant::now() + DRAIN_TIME);
            let _ = agent.ask(Request::Drain);
        }
        gateway.finish();
    }
}

impl Vm {
    /// Asks the agent to kill a command and its descendants, and says whether it did so in time.
    pub fn confirms_kill(&self, id: u64) -> bool {
        self.connect().is_ok_and(|mut agent| {
            agent.stream().deadline = Instant::now().checked_add(agent.grace);
            agent.ask(Request::Kill { id }).is_ok()
        })
    }
}
