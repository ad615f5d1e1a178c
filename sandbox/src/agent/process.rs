//! A command that belongs to one connection: its streams, its signals and its time limit.

use std::fmt;
use std::io::{self, Write};
use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cinderbox_protocol::{Failure, Reply, Request, Start};

use super::denials::DenialListener;
use super::execution::{Event, Execution};
use super::input::{Input, only_prompts};
use super::time_limit::TimeLimit;
use super::{Connection, ExitCallback, Frame, Transport, refusal};
use crate::base::{Error, ErrorKind, Result};
use crate::types::{Ending, Phases, Port, Report, TerminalSize};

/// A command that has been started. It stalls once its output fills the buffers, until that is read with
/// [`wait`](Self::wait) or [`output`](Self::output).
pub struct Process {
    execution: Execution,
    /// The agent's name for it, or why it could not start.
    id: std::result::Result<u64, Report>,
    input: Option<Input>,
    /// Dropped when a process with a terminal has ended, which tells its `Input`.
    terminal: Option<Arc<()>>,
    time_limit: Option<TimeLimit>,
    asked: Instant,
    pub(crate) started: Instant,
    pub(crate) ports: Vec<Port>,
}

/// Signals and resizes a process, from any thread. Once the process has ended, it does nothing, except that a
/// signal to quit gives up on a run's outputs, or the changes for [`Options::apply`](field@crate::Options::apply), if
/// they take 5 s more to read.
#[derive(Clone, Debug)]
pub struct Control {
    transport: Weak<dyn Transport>,
    exit_callback: Option<Weak<dyn ExitCallback>>,
    id: Option<u64>,
}

/// All that a command wrote, and how it ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its standard output, or all that it wrote to its terminal.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
    /// How it ended.
    pub report: Report,
}

impl Process {
    /// Sends `wake`, if any, and `start` in one write, and waits until the program runs.
    pub(crate) fn start(
        transport: Arc<dyn Transport>,
        mut connection: Connection,
        wake: Option<Request>,
        mut start: Start,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let asked = Instant::now();
        let terminal = start.terminal.map(|_| Arc::new(()));
        // Nobody can type at this prompt, so it gets an input that has ended. Other programs keep an idle terminal,
        // since a server may quit on Ctrl-D.
        let is_unattended = terminal.is_some() && !start.stdin && only_prompts(&start.argv);
        start.stdin |= is_unattended;
        let wants_input = start.stdin;
        if let Some(wake) = wake {
            connection.send(&[wake, Request::Start(start)])?;
            connection.expect_awake()?;
        } else {
            connection.send(&[Request::Start(start)])?;
        }
        let id = match connection.frame()? {
            Frame::Reply(Reply::Started { id, .. }) => Ok(id),
            Frame::Reply(Reply::Failed { kind, message }) => Err(failed_start(kind, &message)?),
            other => return Err(connection.out_of_turn(other)),
        };
        let started = Instant::now();
        let execution = Execution::new(Arc::clone(&transport), connection);
        let socket = execution.connection.socket().clone();
        let time_limit = match (timeout, &id) {
            (Some(limit), Ok(id)) => Some(TimeLimit::start(limit, transport, *id, Arc::clone(&socket.socket))?),
            _ => None,
        };
        let mut input = (wants_input && id.is_ok()).then(|| Input::new(socket, terminal.as_ref().map(Arc::downgrade)));
        if is_unattended {
            drop(input.take());
        }
        Ok(Self { execution, id, input, terminal, time_limit, asked, started, ports: Vec::new() })
    }

    pub(crate) fn on_exit(&mut self, callback: Arc<dyn ExitCallback>) {
        self.execution.exit_callback = Some(callback);
    }

    /// While the process is waited for, tells `listener` what its sandbox was denied or could not reach, and which rule
    /// would permit it. That is one line for each host, safe to print.
    pub fn on_denial(&mut self, listener: impl FnMut(&str) + Send + Sync + 'static) {
        self.execution.denial_listener = Some(DenialListener::new(Box::new(listener)));
    }

    /// The ports that [`Store::run`](crate::Store::run) has published, with the host's as they were chosen.
    pub fn ports(&self) -> Vec<Port> {
        self.ports.clone()
    }

    /// A handle for signals, which works while another thread waits.
    pub fn control(&self) -> Control {
        Control {
            transport: Arc::downgrade(&self.execution.transport),
            exit_callback: self.execution.exit_callback.as_ref().map(Arc::downgrade),
            id: self.id.as_ref().ok().copied(),
        }
    }

    /// The standard input of a command that asked for one. Write to it from another thread than the one that waits.
    pub fn take_input(&mut self) -> Option<Input> {
        self.input.take()
    }

    /// Streams the command's output until it ends. If a writer fails, the command is killed.
    /// Every ending gives a report, a crash of the guest too.
    pub fn wait(mut self, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Report {
        self.finish(stdout, stderr)
    }

    /// Like `wait`, but the connection stays open, so the agent does not clean up yet.
    pub(crate) fn finish(&mut self, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Report {
        drop(self.input.take());
        let mut report = match self.id.clone() {
            Ok(id) => self.stream(id, stdout, stderr),
            Err(failed_start) => failed_start,
        };
        self.terminal = None;
        report.phases = Phases { guest: self.started - self.asked, command: self.started.elapsed(), ..report.phases };
        self.execution.conclude(&mut report);
        report
    }

    /// Waits, and collects the output. A command that writes more than 64 MiB to a stream is killed, with an error.
    pub fn output(self) -> Result<Output> {
        let (mut stdout, mut stderr) = (BoundedBuffer::default(), BoundedBuffer::default());
        let report = self.wait(&mut stdout, &mut stderr);
        if stdout.overflowed || stderr.overflowed {
            return Err(Error::new(ErrorKind::Limit, "the command wrote more than 64 MiB", "stream it with `wait`"));
        }
        Ok(Output { stdout: stdout.bytes, stderr: stderr.bytes, report })
    }

    fn stream(&mut self, id: u64, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Report {
        let end = loop {
            let writer: &mut dyn Write = match self.execution.wait() {
                Ok(Event::Stdout) => stdout,
                Ok(Event::Stderr) => stderr,
                Ok(Event::Exited(report)) => break StreamEnd::Exited(report),
                Err(symptom) => break StreamEnd::ConnectionFailed(symptom),
            };
            if let Err(error) = writer.write_all(self.execution.connection.payload()).and_then(|()| writer.flush()) {
                break StreamEnd::WriterFailed(error);
            }
        };
        // The limit cuts the connection, which is then no fault of the guest's.
        if let Some(limit) = self.time_limit.take().and_then(TimeLimit::stop) {
            let message = format!("the command was killed after its time limit of {limit:?}");
            return Report::failed(Ending::TimeLimit, 124, Error::new(ErrorKind::Limit, message, ""));
        }
        match end {
            StreamEnd::Exited(report) => *report,
            StreamEnd::ConnectionFailed(symptom) => Report::from(&self.execution.connection.explain(&symptom)),
            StreamEnd::WriterFailed(error) => {
                self.execution.transport.kill(id);
                lost_output(&error)
            }
        }
    }
}

enum StreamEnd {
    Exited(Box<Report>),
    ConnectionFailed(io::Error),
    WriterFailed(io::Error),
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("id", &self.id.as_ref().ok()).finish_non_exhaustive()
    }
}

impl Drop for Process {
    /// An `Input` shares the socket, and must not keep the connection open.
    fn drop(&mut self) {
        let _ = self.execution.connection.socket().socket.shutdown(Shutdown::Both);
    }
}

/// The report for a program that is missing or cannot run. Anything else that the agent refuses is an error.
pub(super) fn failed_start(failure: Failure, message: &str) -> Result<Report> {
    let error = refusal(failure, message);
    let (ending, status, remedy) = match failure {
        Failure::NotFound => (Ending::NotFound, 127, "check its name, and that the image has it"),
        Failure::NotExecutable => (Ending::NotExecutable, 126, "check its mode, and that it is a program for x86-64"),
        _ => return Err(error.with_kind(ErrorKind::Invalid).with_remedy("check -u, -w and the sandbox's limits")),
    };
    Ok(Report::failed(ending, status, error.with_remedy(remedy)))
}

/// The report for a command whose output had nowhere to go. A closed pipe ends it as it would on the host.
fn lost_output(error: &io::Error) -> Report {
    const SIGPIPE: u8 = 13;
    match error.kind() {
        io::ErrorKind::BrokenPipe => Report::killed_by(SIGPIPE),
        _ => Report::from(&Error::io("write the command's output", error).with_remedy("send it somewhere else")),
    }
}

impl Control {
    /// Sends `signal`, by its Linux number, to the command.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.send(signal, false)
    }

    /// Sends `signal` to the command's whole process group, as a terminal does.
    pub fn signal_group(&self, signal: i32) -> Result<()> {
        self.send(signal, true)
    }

    /// Kills the command and all that it started. A guest that does not confirm this is ended.
    pub fn kill(&self) {
        if let (Some(transport), Some(id)) = (self.transport.upgrade(), self.id) {
            transport.kill(id);
        }
    }

    /// Changes the size of the command's terminal.
    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        self.ask(|id| Request::Resize { id, size: size.into() })
    }

    fn send(&self, signal: i32, group: bool) -> Result<()> {
        if matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGTERM)
            && let Some(callback) = self.exit_callback.as_ref().and_then(Weak::upgrade)
        {
            callback.interrupt();
        }
        self.ask(|id| Request::Signal { id, signal, group })
    }

    fn ask(&self, request: impl FnOnce(u64) -> Request) -> Result<()> {
        let (Some(transport), Some(id)) = (self.transport.upgrade(), self.id) else { return Ok(()) };
        let mut connection = Connection::request(&transport, request(id))?;
        match connection.frame()? {
            // It fails if the command has just ended.
            Frame::Reply(Reply::Done | Reply::Failed { .. }) => Ok(()),
            other => Err(connection.out_of_turn(other)),
        }
    }
}

#[derive(Default)]
struct BoundedBuffer {
    bytes: Vec<u8>,
    overflowed: bool,
}

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.overflowed = self.bytes.len() + bytes.len() > 64 << 20;
        if self.overflowed { Err(io::ErrorKind::OutOfMemory.into()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
