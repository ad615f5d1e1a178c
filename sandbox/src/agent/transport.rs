//! The way to a guest's agent, whether this process supervises the sandbox or another does.

use std::fmt::Debug;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::Notice;
use crate::base::{Error, ErrorKind, Result};

pub trait Transport: Send + Sync {
    /// A new socket that leads to the agent.
    fn open_socket(&self) -> Result<UnixStream>;

    /// How long the guest may take to answer.
    fn timeout(&self) -> Duration;

    /// The real cause of `symptom` on a connection. Finding it may take a moment, and may end the sandbox.
    fn explain(&self, symptom: &io::Error) -> Error {
        blame_guest(symptom, self.timeout())
    }

    /// How much longer the guest gets once a deadline has passed, because a save has paused it meanwhile.
    fn extension(&self) -> Option<Duration> {
        None
    }

    /// Kills a command and its descendants. If the guest does not confirm that, the sandbox goes too.
    fn kill(&self, _id: u64) {}

    /// Has a sandbox that outlives this process kill a command `after` a time. A byte on the socket cancels that.
    fn kill_later(&self, _id: u64, _after: Duration) -> Result<Option<UnixStream>> {
        Ok(None)
    }

    /// The words for a denial that the agent has mentioned.
    fn notice(&self, _id: u64) -> Option<Notice> {
        None
    }
}

/// Opens a socket to the agent, and never waits to learn why it could not.
pub type Dialler = Box<dyn Fn() -> io::Result<UnixStream> + Send + Sync>;

pub(super) fn blame_guest(symptom: &io::Error, timeout: Duration) -> Error {
    Error::from_guest(ErrorKind::GuestCrash, &describe_symptom(symptom, timeout), "").caused_by(symptom)
}

/// What `symptom` on a connection says of a guest that is still there.
pub fn describe_symptom(symptom: &io::Error, timeout: Duration) -> String {
    match symptom.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => format!("the guest did not answer within {timeout:?}"),
        io::ErrorKind::InvalidData => format!("the guest's agent broke the protocol: {symptom}"),
        io::ErrorKind::Unsupported => format!("the guest cannot start: {symptom}"),
        _ => "the guest's agent hung up".into(),
    }
}

/// The symptom for something that the protocol does not allow at this point.
pub fn unexpected(what: &impl Debug) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {:.100} out of turn", format!("{what:?}")))
}
