//! A command that runs in a guest: its streams, its signals and its time limit.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::{Failure, Reply, Request, Start};

use crate::agent::{Connection, Stream, unexpected};
use crate::error::Context;
use crate::gateway::Audience;
use crate::link::Link;
use crate::trace::{Moment, Trace};
use crate::{Ending, Error, ErrorKind, Origin, Phases, Port, Report, Result, TerminalSize};

/// A command that has been started. It stalls once its output fills the buffers, until that is read with
/// [`wait`](Self::wait) or [`output`](Self::output).
pub struct Process {
    link: Arc<dyn Link>,
    connection: Connection,
    /// The agent's name for it, or why it could not start.
    id: std::result::Result<u64, Report>,
    input: Option<Input>,
    timer: Option<Timer>,
    started: Instant,
    origin: Option<Origin>,
    phases: Phases,
    witness: Option<Witness>,
    audience: Option<Audience>,
    /// The agent still held bytes for the network when the command ended.
    has_unsent: bool,
    /// A moment before the launch, if a trace is wanted.
    pub(crate) traced_from: Option<Moment>,
}

type Witness = Box<dyn FnOnce(&Report) + Send + Sync>;

/// Signals and resizes a process, from any thread. Once the process has ended, it does nothing, except that a
/// signal to quit gives up on the changes for [`Options::apply`](crate::Options::apply) if they take 5 s more to read.
#[derive(Clone)]
pub struct Control {
    link: Weak<dyn Link>,
    id: Option<u64>,
}

/// A process's standard input. Dropping it ends the input.
pub struct Input {
    stream: Stream,
    frame: Vec<u8>,
}

/// All that a command wrote, and how it ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub report: Report,
}

impl Process {
    /// Sends `wake`, if any, and `start` in one write, and waits until the program runs.
    pub(crate) fn start(
        link: Arc<dyn Link>,
        mut connection: Connection,
        wake: Option<Request>,
        start: Start,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let (asked, wants_input) = (Instant::now(), start.stdin);
        let id = match request_start(&mut connection, wake, start).map_err(|symptom| link.explain(&symptom))? {
            Reply::Started { id, .. } => Ok(id),
            Reply::Failed { kind, message } => Err(refusal(kind, &message)?),
            other => return Err(link.explain(&unexpected(&other))),
        };
        let started = Instant::now();
        connection.stream().deadline = None;
        let stream = connection.stream().clone();
        let timer = match (timeout, &id) {
            (Some(limit), Ok(id)) => Some(Timer::start(limit, Arc::clone(&link), *id, stream.clone())?),
            _ => None,
        };
        let input = (wants_input && id.is_ok()).then(|| Input { stream, frame: Vec::new() });
        let phases = Phases { guest: started - asked, ..Phases::default() };
        Ok(Self {
            link,
            connection,
            id,
            input,
            timer,
            started,
            origin: None,
            phases,
            witness: None,
            audience: None,
            has_unsent: false,
            traced_from: None,
        })
    }

    /// Notes when the start began, when the monitor was launched and when the guest first ran.
    pub(crate) fn record_start(&mut self, origin: Origin, [began, launched, running]: [Instant; 3]) {
        self.origin = Some(origin);
        self.phases.prepare = launched - began;
        self.phases.monitor = running - launched;
        self.phases.guest = self.started - running;
    }

    /// Shows `witness` the report before `wait` returns it.
    pub(crate) fn on_ending(mut self, witness: impl FnOnce(&Report) + Send + Sync + 'static) -> Self {
        self.witness = Some(Box::new(witness));
        self
    }

    /// While the process is waited for, tells `listener` what its sandbox was denied or could not reach, and which rule
    /// would permit it. That is one line for each host, safe to print.
    pub fn on_denial(&mut self, listener: impl FnMut(&str) + Send + Sync + 'static) {
        self.audience = Some(Audience::new(Box::new(listener)));
    }

    /// The ports that [`Store::run`](crate::Store::run) has published, with the host's as they were chosen.
    pub fn ports(&self) -> Vec<Port> {
        self.link.ports()
    }

    pub fn control(&self) -> Control {
        Control { link: Arc::downgrade(&self.link), id: self.id.as_ref().ok().copied() }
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
            Ok(id) => {
                let streamed = self.stream(stdout, stderr);
                match (self.timer.take().and_then(Timer::stop), streamed) {
                    (Some(limit), _) => {
                        let message = format!("the command was killed after its time limit of {limit:?}");
                        Report::new(Ending::TimeLimit, 124, Some(message))
                    }
                    (None, Ok(Ok(report))) => report,
                    (None, Ok(Err(error))) => self.abandon(id, &error),
                    (None, Err(symptom)) => Report::from(&self.link.explain(&symptom)),
                }
            }
            Err(refusal) => refusal,
        };
        self.link.close_network(self.has_unsent);
        report.start = self.origin;
        report.phases = Phases { command: self.started.elapsed(), ..self.phases };
        report.trace = self.traced_from.map(|from| Trace::new(from, report.phases, self.link.measurements()).into());
        report.host = self.link.usage();
        self.link.conclude(&mut report);
        if let Some(witness) = self.witness.take() {
            witness(&report);
        }
        report
    }

    /// Waits, and collects the output. A command that writes more than 64 MiB to a stream is killed, with an error.
    pub fn output(self) -> Result<Output> {
        let (mut stdout, mut stderr) = (Collected::default(), Collected::default());
        let report = self.wait(&mut stdout, &mut stderr);
        match stdout.overflowed || stderr.overflowed {
            true => Err(Error::new(ErrorKind::Limit, "the command wrote more than 64 MiB", "stream it with `wait`")),
            false => Ok(Output { stdout: stdout.bytes, stderr: stderr.bytes, report }),
        }
    }

    /// The outer error is the guest's, and the inner one a writer's.
    fn stream(&mut self, stdout: &mut dyn Write, stderr: &mut dyn Write) -> io::Result<io::Result<Report>> {
        loop {
            let written = match self.connection.header()? {
                (Kind::Stdout, len) => self.connection.copy(len, stdout)?,
                (Kind::Stderr, len) => self.connection.copy(len, stderr)?,
                (Kind::Message, len) => match self.connection.message(len)? {
                    Reply::Exited(exit) => return Ok(Ok(Report::of_exit(exit))),
                    Reply::Denied { notice } => {
                        self.audience
                            .iter_mut()
                            .for_each(|audience| audience.tell(notice, || self.link.notice(notice)));
                        continue;
                    }
                    Reply::Unsent => {
                        self.has_unsent = true;
                        continue;
                    }
                    other => return Err(unexpected(&other)),
                },
                (other, _) => return Err(unexpected(&other)),
            };
            if let Err(error) = written {
                return Ok(Err(error));
            }
        }
    }

    /// Kills a command whose output has nowhere to go. A closed pipe ends it as it would on the host.
    fn abandon(&self, id: u64, error: &io::Error) -> Report {
        const SIGPIPE: u8 = 13;
        self.link.kill(id);
        match error.kind() {
            io::ErrorKind::BrokenPipe => Report::killed_by(SIGPIPE),
            _ => Report::from(&Error::io("write the command's output", error).with_remedy("send it somewhere else")),
        }
    }
}

impl Drop for Process {
    /// An `Input` shares the socket, and must not keep the connection open.
    fn drop(&mut self) {
        let _ = self.connection.stream().socket.shutdown(Shutdown::Both);
        self.link.close_network(false);
    }
}

fn request_start(connection: &mut Connection, wake: Option<Request>, start: Start) -> io::Result<Reply> {
    let wakes = wake.is_some();
    connection.send(wake.into_iter().chain([Request::Start(start)]))?;
    if wakes {
        connection.expect_awake()?;
    }
    connection.reply()
}

/// The report for a program that is missing or cannot run. Anything else that the agent refuses is an error.
fn refusal(kind: Failure, message: &str) -> Result<Report> {
    let error = |remedy: &str| Error::from_guest(ErrorKind::Invalid, message, remedy);
    let (ending, status, remedy) = match kind {
        Failure::NotFound => (Ending::NotFound, 127, "check its name, and that the image has it"),
        Failure::NotExecutable => (Ending::NotExecutable, 126, "check its mode, and that it is a program for x86-64"),
        _ => return Err(error("check -u, -w and the sandbox's limits")),
    };
    Ok(Report::new(ending, status, Some(error(remedy).to_string())))
}

/// Enforces a time limit from a thread of its own, so that it holds while the waiting thread is stuck in a write.
struct Timer {
    limit: Duration,
    expired: Arc<AtomicBool>,
    cancel: mpsc::Sender<()>,
    thread: JoinHandle<()>,
    /// Calls off the supervisor's own timer, which keeps the limit if this process is killed or stopped.
    reprieve: Option<UnixStream>,
}

impl Timer {
    fn start(limit: Duration, link: Arc<dyn Link>, id: u64, stream: Stream) -> Result<Self> {
        let reprieve = link.kill_later(id, limit.saturating_add(Duration::from_secs(1)))?;
        let lasts = reprieve.is_some();
        let (cancel, cancelled) = mpsc::channel();
        let expired = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&expired);
        let thread = std::thread::Builder::new().name("time-limit".into()).spawn(move || {
            if cancelled.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                flag.store(true, Ordering::SeqCst);
                link.kill(id);
                if lasts {
                    // An honest guest now sends the last output, and the end.
                    let _ = cancelled.recv_timeout(Duration::from_secs(1));
                }
                let _ = stream.socket.shutdown(Shutdown::Read);
            }
        });
        Ok(Self { limit, expired, cancel, thread: thread.to("start a thread")?, reprieve })
    }

    /// The limit, if it was reached. The command is then dead.
    fn stop(self) -> Option<Duration> {
        drop(self.cancel);
        let _ = self.thread.join();
        if let Some(socket) = self.reprieve {
            let _ = rustix::net::send(socket, &[0], rustix::net::SendFlags::NOSIGNAL);
        }
        self.expired.load(Ordering::SeqCst).then_some(self.limit)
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
        if let (Some(link), Some(id)) = (self.link.upgrade(), self.id) {
            link.kill(id);
        }
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        self.ask(|id| Request::Resize { id, size: size.into() })
    }

    fn send(&self, signal: i32, group: bool) -> Result<()> {
        if matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGTERM) {
            self.link.upgrade().inspect(|link| link.interrupt_conclusion());
        }
        self.ask(|id| Request::Signal { id, signal, group })
    }

    fn ask(&self, request: impl FnOnce(u64) -> Request) -> Result<()> {
        let (Some(link), Some(id)) = (self.link.upgrade(), self.id) else { return Ok(()) };
        link.connect()?.ask(request(id)).map(drop).map_err(|symptom| link.explain(&symptom))
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(frame::MAX_PAYLOAD)];
        // An empty frame would end the input.
        if !bytes.is_empty() {
            self.frame.clear();
            self.frame.extend_from_slice(&frame::header(Kind::Stdin, bytes.len()));
            self.frame.extend_from_slice(bytes);
            self.stream.write_all(&self.frame)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        let _ = self.stream.write_all(&frame::header(Kind::Stdin, 0));
    }
}

#[derive(Default)]
struct Collected {
    bytes: Vec<u8>,
    overflowed: bool,
}

impl Write for Collected {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.overflowed = self.bytes.len() + bytes.len() > 64 << 20;
        if self.overflowed { Err(io::ErrorKind::OutOfMemory.into()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
