//! The supervisor's hold on one monitor process: commands out, events in, and how it ended.
//!
//! A guest may have taken the monitor over, so every wait for it has a deadline and every buffer a bound.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cinderbox_vmm::Cause;
use cinderbox_vmm::control::{self, Command, Event};
use cinderbox_vmm::jail::Layers;
use cinderbox_vmm::virtio::MAX_CONNECTIONS;
use rustix::process::{Pid, Signal};

use super::usage::{so_far, wait_for_exit};
use crate::agent::{Dialler, describe_symptom};
use crate::base::{Context, Error, ErrorKind, Result, Tail, lock, printable};
use crate::store::Store;
use crate::types::{Limits, Measurements, Usage};

const CONNECT: Command = Command::Connect { port: cinderbox_protocol::AGENT_PORT, is_watched: false };
const SOCKET_BUFFER: usize = 512 << 10;

/// Dropping it kills the monitor. Nobody waits for the kernel to take the guest apart: a thread reaps it.
pub struct Monitor {
    shared: Arc<Shared>,
}

struct Shared {
    pid: Pid,
    limits: Limits,
    socket: UnixStream,
    sending: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State {
    /// Set when the vCPUs are about to run.
    pub jail: Option<Layers>,
    /// The agent listens, after a boot.
    pub ready: bool,
    /// The agent has asked for the network.
    knocked: bool,
    on_knock: Option<Box<dyn FnOnce(Dialler) + Send>>,
    pub console: Tail,
    pub log: Tail,
    logged: bool,
    measurements: Measurements,
    /// The answer to the last command that has one.
    pub answer: Option<Event>,
    pub ending: Option<Error>,
    connect_failure: Option<(Instant, Error)>,
    /// Set when the process is about to be reaped. From then on its id may be someone else's.
    final_usage: Option<Usage>,
    is_reaped: bool,
    /// From just before it was killed. On a busy host, taking a large guest apart takes seconds.
    usage_at_end: Option<Usage>,
    /// How many watched connections are open, and when the last one closed.
    watched: (usize, Option<Instant>),
}

impl Monitor {
    /// `echo` copies the guest's console to standard error.
    pub fn spawn(
        store: Option<&Store>,
        launch: &Command,
        files: &[BorrowedFd<'_>],
        limits: Limits,
        echo: bool,
    ) -> Result<Self> {
        let (child, socket) = crate::store::embedded::MONITOR.start(store).to("start the monitor")?;
        let pid = Pid::from_child(&child);
        let shared =
            Shared { pid, limits, socket, sending: Mutex::default(), state: Mutex::default(), changed: Condvar::new() };
        let monitor = Self { shared: Arc::new(shared) };
        monitor.shared.socket.set_write_timeout(Some(limits.timeout)).to("start the monitor")?;
        let sent = control::send(&monitor.shared.socket, launch, files);
        let shared = Arc::clone(&monitor.shared);
        let watcher = std::thread::Builder::new().name("monitor-events".into());
        let measures = matches!(launch, Command::Launch(launch) if launch.measure);
        watcher.spawn(move || shared.watch(echo, measures)).to("start a thread")?;
        match sent {
            Err(error) if is_of_the_host(&error) => Err(Error::io("pass the monitor its files", &error)),
            // A monitor that failed at once has said why, and the thread will read that.
            _ => Ok(monitor),
        }
    }

    pub fn limits(&self) -> Limits {
        self.shared.limits
    }

    pub fn jail(&self) -> Option<Layers> {
        lock(&self.shared.state).jail
    }

    pub fn send(&self, command: &Command, files: &[BorrowedFd<'_>]) -> Result<()> {
        self.shared.send(command, files).map_err(|error| match is_of_the_host(&error) {
            true => Error::io("pass the monitor a file", &error),
            false => self.explain(&error),
        })
    }

    /// A stream to the agent.
    pub fn connect(&self) -> Result<UnixStream> {
        let (ours, theirs) = socket_pair().to("create a socket")?;
        self.send(&CONNECT, &[theirs.as_fd()])?;
        Ok(ours)
    }

    /// Joins a client's socket to the agent. One that `is_watched` counts for [`quiet_for`](Self::quiet_for).
    pub fn connect_client(&self, client: BorrowedFd<'_>, is_watched: bool) -> Result<()> {
        lock(&self.shared.state).watched.0 += usize::from(is_watched);
        let sent = self.send(&Command::Connect { port: cinderbox_protocol::AGENT_PORT, is_watched }, &[client]);
        if is_watched && sent.is_err() {
            lock(&self.shared.state).record(Event::Closed, Vec::new());
        }
        sent
    }

    /// How long it has had no watched connection.
    pub fn quiet_for(&self) -> Duration {
        match lock(&self.shared.state).watched {
            (0, closed) => closed.map_or(Duration::MAX, |time| time.elapsed()),
            _ => Duration::ZERO,
        }
    }

    /// Acts as if the agent had asked for the network.
    pub fn knock(&self) {
        lock(&self.shared.state).knocked = true;
        self.shared.answer_knock();
    }

    /// Calls `start` when the agent asks for the network, or else `at_once`.
    pub fn on_network_knock(&self, at_once: bool, start: impl FnOnce(Dialler) + Send + 'static) {
        let mut state = lock(&self.shared.state);
        state.knocked |= at_once;
        state.on_knock = Some(Box::new(start));
        drop(state);
        self.shared.answer_knock();
    }

    /// Waits until `take` gives something. If the monitor ends first or takes too long, that is the error.
    pub fn wait<T>(&self, mut take: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        let mut taken = None;
        drop(self.shared.wait_for(self.limits().timeout, |state| {
            taken = take(state);
            taken.is_some() || state.ending.is_some()
        }));
        taken.ok_or_else(|| self.explain(&io::ErrorKind::TimedOut.into()))
    }

    /// Ends the sandbox after `symptom` on a stream to it, and returns the real cause.
    pub fn explain(&self, symptom: &io::Error) -> Error {
        use io::ErrorKind::{InvalidData, TimedOut, Unsupported, WouldBlock};
        if !matches!(symptom.kind(), TimedOut | WouldBlock | InvalidData | Unsupported) {
            // If the monitor is going, its last event may still be on the way.
            self.wait_for_ending(Duration::from_secs(2));
        }
        if let Some(cause) = self.connect_failure() {
            return self.end(cause);
        }
        let problem = describe_symptom(symptom, self.limits().timeout);
        let crash = crash(&problem, &lock(&self.shared.state).console);
        self.end(crash.caused_by(symptom))
    }

    /// Notes why a connection did not reach the guest. Its other end sees only that it closed.
    pub fn note_connect_failure(&self, cause: Error) {
        lock(&self.shared.state).connect_failure = Some((Instant::now(), cause));
    }

    /// The latest, if it was recent enough to explain a connection that has just closed.
    pub fn connect_failure(&self) -> Option<Error> {
        let (time, cause) = lock(&self.shared.state).connect_failure.clone()?;
        (time.elapsed() < Duration::from_secs(5)).then_some(cause)
    }

    /// Kills the monitor. Returns why it ended: `reason`, unless it had ended before.
    pub fn end(&self, reason: Error) -> Error {
        self.shared.end(reason)
    }

    /// Kills the monitor, and waits until nothing is left of it.
    pub fn kill_and_wait(&self) {
        self.shared.kill(&lock(&self.shared.state));
        drop(self.shared.wait_for(self.limits().timeout, |state| state.is_reaped));
    }

    pub fn ending(&self) -> Option<Error> {
        lock(&self.shared.state).ending.clone()
    }

    pub fn wait_for_ending(&self, limit: Duration) -> Option<Error> {
        self.shared.wait_for(limit, |state| state.ending.is_some()).ending.clone()
    }

    /// Waits until the logs have grown since the last call, or the monitor has ended. False if `limit` came first.
    pub fn wait_for_news(&self, limit: Duration) -> bool {
        let mut state = self.shared.wait_for(limit, |state| state.logged || state.ending.is_some());
        std::mem::take(&mut state.logged) || state.ending.is_some()
    }

    /// Adds a line to the monitor's log.
    pub fn note(&self, line: String) {
        lock(&self.shared.state).record(Event::Log(line), Vec::new());
    }

    /// Ends a [`wait_for_news`](Self::wait_for_news).
    pub fn make_news(&self) {
        lock(&self.shared.state).logged = true;
        self.shared.changed.notify_all();
    }

    /// The ends of the guest's console and of the monitor's log, safe to print.
    pub fn logs(&self) -> (String, String) {
        let state = lock(&self.shared.state);
        (state.console.text(), state.log.text())
    }

    pub fn measurements(&self) -> Measurements {
        std::mem::take(&mut lock(&self.shared.state).measurements)
    }

    pub fn pid(&self) -> u32 {
        self.shared.pid.as_raw_pid().unsigned_abs()
    }

    pub fn usage(&self) -> Option<Usage> {
        let state = lock(&self.shared.state);
        state.final_usage.or(state.usage_at_end).or_else(|| so_far(self.shared.pid)).or_else(|| {
            drop(state);
            self.shared.wait_for(self.limits().timeout, |state| state.final_usage.is_some()).final_usage
        })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.shared.kill(&lock(&self.shared.state));
    }
}

impl Shared {
    fn send(&self, command: &Command, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let _turn = lock(&self.sending);
        control::send(&self.socket, command, files)
    }

    fn answer_knock(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        let Some(start) = (if state.knocked { state.on_knock.take() } else { None }) else { return };
        drop(state);
        let shared = Arc::clone(self);
        start(Box::new(move || {
            let (ours, theirs) = socket_pair()?;
            let _ = rustix::net::sockopt::set_socket_send_buffer_size(&ours, SOCKET_BUFFER);
            shared.send(&CONNECT, &[theirs.as_fd()]).map(|()| ours)
        }));
    }

    fn wait_for(&self, limit: Duration, mut done: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(lock(&self.state), limit, |state| !done(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn kill(&self, state: &State) {
        if state.final_usage.is_none() {
            // On a busy host, taking the guest apart then does not keep the caller from its result.
            let _ = rustix::process::setpriority_pgrp(Some(self.pid), 10);
            let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        }
    }

    fn end(&self, reason: Error) -> Error {
        let mut state = lock(&self.state);
        if state.ending.is_none() && state.final_usage.is_none() {
            state.usage_at_end = so_far(self.pid);
        }
        self.kill(&state);
        self.changed.notify_all();
        state.ending.get_or_insert(reason).clone()
    }

    /// Has a write that found the host's disk full tried again, unless it has been full for too long.
    /// `full_disk` is when this spell began, and when it was last tried.
    fn retry(&self, full_disk: &mut Option<(Instant, Instant)>) -> bool {
        const INTERVAL: Duration = Duration::from_millis(250);
        let began = full_disk.filter(|(_, tried)| tried.elapsed() < 20 * INTERVAL).map(|(began, _)| began);
        let began = began.unwrap_or_else(|| {
            lock(&self.state).record(Event::Log("the host's disk is full: the guest's writes wait".into()), Vec::new());
            Instant::now()
        });
        if began.elapsed() >= self.limits.wait_for_space {
            return false;
        }
        std::thread::sleep(INTERVAL);
        *full_disk = Some((began, Instant::now()));
        self.send(&Command::Retry, &[]).is_ok()
    }

    /// Takes in events until the monitor ends, and then reaps it.
    fn watch(self: &Arc<Self>, echo: bool, measures: bool) {
        let expects_files = || measures && lock(&self.state).jail.is_none();
        let mut full_disk = None;
        while let Ok(Some((event, files))) = control::receive_event(&self.socket, expects_files()) {
            if matches!(event, Event::DiskFailed { errno: libc::ENOSPC | libc::EDQUOT }) && self.retry(&mut full_disk) {
                continue;
            }
            if let (Event::Console(text), true) = (&event, echo) {
                let _ = io::stderr().write_all(printable(text).replace("\\r\n", "\n").as_bytes());
            }
            let ending = lock(&self.state).record(event, files);
            self.changed.notify_all();
            self.answer_knock();
            if let Some(reason) = ending {
                self.end(reason);
            }
        }
        self.kill(&lock(&self.state));
        let (signal, usage) = wait_for_exit(self.pid);
        lock(&self.state).final_usage = Some(usage);
        let _ = rustix::process::waitpid(Some(self.pid), rustix::process::WaitOptions::empty());
        lock(&self.state).is_reaped = true;
        self.end(match (signal, self.limits.cpu_time) {
            // The kernel's two ways of counting differ by a little.
            (libc::SIGKILL, Some(limit)) if self.limits.cpu_spent + usage.cpu + Duration::from_millis(2) >= limit => {
                let message = format!("the sandbox was killed after its CPU time limit of {limit:?}");
                Error::new(ErrorKind::CpuTimeLimit, message, "give it more with --cpu-time")
            }
            (libc::SIGSYS, _) => {
                let message = "the monitor was killed for a system call that its jail forbids";
                Error::new(ErrorKind::Host, message, "this is a bug, or the guest attacked it: please report it")
            }
            _ => {
                let remedy = "if nobody killed it, look in the host's kernel log: it may have run out of memory";
                Error::new(ErrorKind::Host, format!("the monitor was killed by signal {signal}"), remedy)
            }
        });
    }
}

impl State {
    /// Returns why the sandbox ends, if `event` says that it does.
    fn record(&mut self, event: Event, files: Vec<OwnedFd>) -> Option<Error> {
        let shutdown = |how: &str| Error::new(ErrorKind::GuestShutdown, format!("the guest {how}"), "");
        self.logged |= matches!(event, Event::Log(_) | Event::Console(_));
        match event {
            // Only the first counts: after it, the guest may be speaking.
            Event::Running(layers) => self.jail = self.jail.or(Some(layers)),
            Event::Measured(steps) if self.jail.is_none() => {
                self.measurements = Measurements { steps, statistics: files }
            }
            Event::Measured(_) => {}
            Event::Closed => self.watched = (self.watched.0.saturating_sub(1), Some(Instant::now())),
            Event::Knocked { port: cinderbox_protocol::NETWORK_PORT } => self.knocked = true,
            Event::Knocked { port } => self.ready |= port == cinderbox_protocol::READY_PORT,
            Event::Log(line) => self.log.push((line + "\n").as_bytes()),
            Event::Saved(_) | Event::Touched(_) | Event::Shared => self.answer = Some(event),
            Event::Console(text) => {
                self.console.push(&text);
                // With no ACPI, a guest that powers off can only say so and halt.
                let said = |words: &[u8]| text.windows(words.len()).any(|window| window == words);
                if said(b"] reboot: System halted") || said(b"] reboot: Power") {
                    return Some(shutdown("powered off"));
                }
            }
            Event::DiskFailed { errno } => {
                return Some(Error::io("store the guest's disk on the host", &io::Error::from_raw_os_error(errno)));
            }
            Event::ConnectFailed { errno } => self.connect_failure = Some((Instant::now(), cannot_connect(errno))),
            Event::Reset => {
                let console = self.console.text();
                return Some(match console.rsplit_once("Kernel panic - not syncing: ") {
                    Some((_, rest)) => crash(
                        &format!("the guest's kernel panicked: {}", rest.lines().next().unwrap_or("")),
                        &self.console,
                    ),
                    None if console.contains("] reboot: Restarting system") => shutdown("rebooted"),
                    None => crash("the guest crashed", &self.console),
                });
            }
            Event::Failed(error) => return Some(self.failure(error)),
        }
        None
    }

    fn failure(&self, cinderbox_vmm::Error { cause, mut message }: cinderbox_vmm::Error) -> Error {
        message.truncate(message.floor_char_boundary(1000));
        if let Some(shortage) = shortage_in(&message) {
            return shortage;
        }
        match cause {
            Cause::Host => Error::new(ErrorKind::Host, message, "`cinderbox doctor` checks this host"),
            Cause::Kernel => Error::invalid(
                format!("cannot boot the kernel: {message}"),
                "give --kernel an uncompressed vmlinux with virtio-mmio, virtio-blk and vsock built in, or leave it out",
            ),
            Cause::Memory => Error::invalid(message, "give it more with --memory"),
            Cause::State => Error::new(ErrorKind::Snapshot, message, "get a whole copy of it, or save it again"),
            Cause::Cpu => Error::new(ErrorKind::Snapshot, message, "use a host like the one that saved it"),
            Cause::Baseline => Error::new(ErrorKind::Host, message, "give a lower --cpu-baseline, or leave it out"),
            Cause::Jail => {
                Error::new(ErrorKind::Host, message, "`cinderbox doctor` has the remedies; or leave out --jail strict")
            }
            Cause::Guest => crash(&message, &self.console),
        }
    }
}

/// Whether a message was not sent for want of something on the host. The monitor is then as it was.
fn is_of_the_host(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ETOOMANYREFS | libc::ENOMEM | libc::ENOBUFS))
}

fn cannot_connect(errno: Option<i32>) -> Error {
    match errno {
        Some(errno) => Error::io("connect to the guest", &io::Error::from_raw_os_error(errno)),
        None => {
            let message = format!("the sandbox has {MAX_CONNECTIONS} commands, copies and connections open already");
            Error::new(ErrorKind::Host, message, "wait until some have ended")
        }
    }
}

/// Our end of a stream, and the monitor's.
pub fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // What fits here, the monitor does not have to copy aside while the reader is busy.
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(&theirs, SOCKET_BUFFER);
    Ok((ours, theirs))
}

/// Whatever the monitor blames, the cause is a shortage if its `message` ends with the number of one.
fn shortage_in(message: &str) -> Option<Error> {
    let (words, errno) = message.strip_prefix("cannot ")?.strip_suffix(')')?.rsplit_once(" (os error ")?;
    let error = Error::io(words.rsplit_once(": ")?.0, &io::Error::from_raw_os_error(errno.parse().ok()?));
    error.is_shortage().then_some(error)
}

/// A guest's failure, with the end of its console.
fn crash(problem: &str, console: &Tail) -> Error {
    const LINES: usize = 25;
    let console = console.text();
    let lines: Vec<&str> = console.lines().collect();
    let shown = lines[lines.len().saturating_sub(LINES)..].iter().map(|line| &line[..line.floor_char_boundary(300)]);
    let console = match shown.map(|line| format!("\n| {line}")).collect::<String>() {
        text if text.is_empty() => "its console is empty".into(),
        text => format!("its console ends with:{text}"),
    };
    let remedy = "if the command did not cause this, try more --memory, the default kernel, or --cold --console";
    Error::new(ErrorKind::GuestCrash, format!("{problem}\n{console}"), remedy)
}
