//! A running command, as one connection sees it: its output, the denials meanwhile, and its exit.
//!
//! This is all that a [`Process`](super::Process) and a job's [`Follower`](super::Follower) read. They differ in how
//! the agent names the command, and in who keeps its input and its time limit.

use std::io;
use std::sync::Arc;

use cinderbox_protocol::Reply;
use cinderbox_protocol::frame::Kind;

use super::denials::DenialListener;
use super::{Connection, Frame, Transport};
use crate::base::Result;
use crate::types::Report;

/// What is left to do when a command has ended. If its caller stops reading first, this is only dropped.
pub trait ExitCallback: Send + Sync {
    /// `has_unsent` says that the agent still held bytes for the network.
    fn on_exit(&self, report: &mut Report, has_unsent: bool);

    /// The user wants to quit, perhaps while `on_exit` is at work on another thread.
    fn interrupt(&self) {}
}

pub struct Execution {
    pub transport: Arc<dyn Transport>,
    pub connection: Connection,
    pub exit_callback: Option<Arc<dyn ExitCallback>>,
    pub denial_listener: Option<DenialListener>,
    has_unsent: bool,
}

/// The bytes of an output are the connection's payload.
pub enum Event {
    Stdout,
    Stderr,
    Exited(Box<Report>),
}

impl Execution {
    /// `connection` has just been told that the command runs.
    pub fn new(transport: Arc<dyn Transport>, mut connection: Connection) -> Self {
        connection.clear_deadline();
        Self { transport, connection, exit_callback: None, denial_listener: None, has_unsent: false }
    }

    /// The error is a symptom, for the connection to explain.
    pub fn wait(&mut self) -> io::Result<Event> {
        loop {
            let frame = self.connection.read_frame(true)?;
            if let Some(event) = self.interpret(frame)? {
                return Ok(event);
            }
        }
    }

    /// The next event, if one has arrived. It takes one frame at most, so that no flood of others can hold it up.
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        match self.connection.try_frame()? {
            Some(frame) => self.interpret(frame).map_err(|symptom| self.connection.explain(&symptom)),
            None => Ok(None),
        }
    }

    /// Shows the exit callback the final `report`, once.
    pub fn conclude(&mut self, report: &mut Report) {
        if let Some(callback) = self.exit_callback.take() {
            callback.on_exit(report, self.has_unsent);
        }
    }

    fn interpret(&mut self, frame: Frame) -> io::Result<Option<Event>> {
        match frame {
            Frame::Bytes(Kind::Stdout) => return Ok(Some(Event::Stdout)),
            Frame::Bytes(Kind::Stderr) => return Ok(Some(Event::Stderr)),
            Frame::Reply(Reply::Exited(exit)) => return Ok(Some(Event::Exited(Report::of_exit(exit).into()))),
            Frame::Reply(Reply::Unsent) => self.has_unsent = true,
            Frame::Reply(Reply::Denied { notice }) => {
                if let Some(listener) = &mut self.denial_listener {
                    listener.tell(notice, || self.transport.notice(notice));
                }
            }
            other => return Err(other.as_symptom()),
        }
        Ok(None)
    }
}
