//! One use of the binary: preparing it, attending to it under a deadline, and judging how it ended.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::pty::OpenptFlags;
use serde_json::Value;

use super::processes::Process;
use super::{DEADLINE, GIT_USER, Scratch, wait_until};

/// A command line that has not been started. By default its input is empty, and its outputs are pipes.
#[must_use]
pub struct Call {
    wrapper: Vec<String>,
    arguments: Vec<String>,
    env: Vec<(OsString, OsString)>,
    stdin: Stdio,
    stdout: Stdio,
    input: Option<Vec<u8>>,
    on_terminal: bool,
    prepare: Box<dyn Fn() + Send + Sync>,
    report: Option<Scratch>,
    deadline: Duration,
    sessions: Arc<Mutex<Vec<i32>>>,
}

impl Call {
    pub(super) fn new(arguments: &[&str], sessions: Arc<Mutex<Vec<i32>>>) -> Self {
        Self {
            wrapper: Vec::new(),
            arguments: arguments.iter().map(|&word| word.into()).collect(),
            env: Vec::new(),
            stdin: Stdio::null(),
            stdout: Stdio::piped(),
            input: None,
            on_terminal: false,
            prepare: Box::new(|| {}),
            report: None,
            deadline: DEADLINE,
            sessions,
        }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn with_git_user(self) -> Self {
        GIT_USER.iter().fold(self, |call, (name, value)| call.env(name, value))
    }

    pub fn stdin(self, stdin: impl Into<Stdio>) -> Self {
        Self { stdin: stdin.into(), ..self }
    }

    pub fn stdout(self, stdout: impl Into<Stdio>) -> Self {
        Self { stdout: stdout.into(), ..self }
    }

    /// Writes `bytes` to a pipe on its standard input, and closes that.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: Some(bytes.into()), stdin: Stdio::piped(), ..self }
    }

    /// Makes its standard error a terminal, of which it is the foreground job.
    pub fn on_terminal(self) -> Self {
        Self { on_terminal: true, ..self }.env("TERM", "xterm")
    }

    /// Adds `--report`, for [`Outcome::report`].
    pub fn reported(mut self) -> Self {
        let scratch = Scratch::new();
        self.arguments.insert(1, format!("--report={}", scratch.path("report")));
        Self { report: Some(scratch), ..self }
    }

    /// Runs `prepare`, which may only make system calls, in the new process.
    pub fn before_exec(self, prepare: impl Fn() + Send + Sync + 'static) -> Self {
        let earlier = self.prepare;
        let both = move || {
            earlier();
            prepare();
        };
        Self { prepare: Box::new(both), ..self }
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Starts it through another program, such as `nohup`. Later wrappers run inside earlier ones.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrapper.extend(wrapper.iter().map(|&word| word.into()));
        self
    }

    /// Starts it from a shell on the host that has run `script`.
    pub fn after(self, script: &str) -> Self {
        self.under(&["sh", "-ec", &format!("{script}\nexec \"$@\""), "sh"])
    }

    /// The same, in user and mount namespaces of its own, so that `script` can mount a different host for it.
    pub fn after_mounting(self, script: &str) -> Self {
        self.under(&["unshare", "--map-root-user", "--mount"]).after(script)
    }

    pub fn spawn(self) -> Job {
        let words = [self.wrapper, vec!["cinderbox".into()], self.arguments].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(self.env).stdin(self.stdin).stdout(self.stdout).stderr(Stdio::piped());
        let terminal = self.on_terminal.then(|| {
            let (master, slave) = open_terminal();
            command.stderr(slave);
            master
        });
        let (on_terminal, prepare) = (self.on_terminal, self.prepare);
        // Its helpers stay in the session, by which they can be found even when it has gone.
        let enter_session = move || {
            rustix::process::setsid()?;
            prepare();
            if on_terminal {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stderr())?;
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(enter_session) };
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {}: {error}", words[0]));
        self.sessions.lock().unwrap().push(Pid::from_child(&child).as_raw_pid());
        if let Some(bytes) = self.input {
            let mut stdin = child.stdin.take().unwrap();
            // A command need not read its input.
            thread::spawn(move || drop(stdin.write_all(&bytes)));
        }
        Job {
            stdout: child.stdout.take().map(|pipe| OwnedFd::from(pipe).into()),
            stderr: terminal.or_else(|| child.stderr.take().map(OwnedFd::from)).unwrap().into(),
            child,
            line: format!("{:.300}", words.join(" ")),
            report: self.report,
            deadline: Instant::now() + self.deadline,
        }
    }

    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.spawn().finish()
    }

    /// Runs it and returns [`Outcome::ok`].
    #[track_caller]
    pub fn ok(self) -> String {
        self.finish().ok()
    }
}

fn open_terminal() -> (OwnedFd, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags).unwrap();
    rustix::pty::unlockpt(&master).unwrap();
    resize(&master, 24, 100);
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    (master, slave)
}

fn resize(terminal: impl AsFd, ws_row: u16, ws_col: u16) {
    rustix::termios::tcsetwinsize(terminal, rustix::termios::Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
}

/// A running command, which is killed when dropped. Nobody reads its output until that is asked for.
pub struct Job {
    child: Child,
    stdout: Option<File>,
    stderr: File,
    line: String,
    report: Option<Scratch>,
    deadline: Instant,
}

impl Job {
    /// Reads one line of standard output, and no more.
    #[track_caller]
    pub fn expect_line(&mut self, expected: &str) {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            let mut stdout = self.stdout.as_ref().unwrap();
            self.wait_for(stdout, "print a line");
            if stdout.read(&mut byte).unwrap() == 0 {
                panic!("the output ended before {expected:?}: {:?}", self.finish());
            }
            line.extend(byte);
        }
        assert_eq!(String::from_utf8_lossy(&line), format!("{expected}\n"));
    }

    pub fn close_stdout(&mut self) {
        self.stdout = None;
    }

    /// Types at the terminal from [`Call::on_terminal`].
    pub fn press(&mut self, keys: &[u8]) {
        self.stderr.write_all(keys).unwrap();
    }

    /// Reads the terminal up to `expected`.
    #[track_caller]
    pub fn expect_on_terminal(&mut self, expected: &str) {
        let (mut shown, mut byte) = (Vec::new(), [0]);
        while !shown.ends_with(expected.as_bytes()) {
            self.wait_for(&self.stderr, &format!("show {expected:?} after \"{}\"", shown.escape_ascii()));
            assert!(self.stderr.read_exact(&mut byte).is_ok(), "no {expected:?} in {}", shown.escape_ascii());
            shown.extend(byte);
        }
    }

    pub fn terminal_mode(&self) -> String {
        format!("{:?}", rustix::termios::tcgetattr(&self.stderr).unwrap())
    }

    pub fn resize_terminal(&self, rows: u16, columns: u16) {
        resize(&self.stderr, rows, columns);
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The command and all that it has started on the host.
    pub fn processes(&self) -> Vec<Process> {
        let session = Pid::from_child(&self.child).as_raw_pid();
        Process::all().filter(|process| process.session == session).collect()
    }

    #[track_caller]
    pub fn monitor(&self) -> Process {
        self.processes().into_iter().find(Process::is_monitor).expect("a monitor runs")
    }

    /// Waits until there is unread output and the guest has stopped working, as it does when all buffers are full.
    #[track_caller]
    pub fn wait_until_stalled(&self) {
        self.wait_for(self.stdout.as_ref().unwrap(), "print");
        let ticks = || self.processes().iter().map(|process| process.cpu_ticks).sum::<u64>();
        wait_until("the guest stalls", || {
            let before = ticks();
            thread::sleep(Duration::from_millis(500));
            ticks() <= before + 5
        });
    }

    /// Waits for its exit without reading its output.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            let exit = rustix::process::pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()).unwrap();
            self.wait_for(exit, "end");
        }
        self.child.wait().unwrap()
    }

    /// Reads the rest of both outputs, to their ends, and waits for its exit.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        let [stdout, stderr] = [self.stdout.take(), self.stderr.try_clone().ok()].map(|stream| {
            let (sender, receiver) = mpsc::channel();
            thread::spawn(move || {
                let mut bytes = Vec::new();
                // A terminal ends with an error.
                let _ = stream.map(|mut stream| stream.read_to_end(&mut bytes));
                sender.send(bytes)
            });
            receiver
        });
        let status = self.wait();
        let [stdout, stderr] = [stdout, stderr].map(|receiver| {
            receiver.recv_timeout(DEADLINE).unwrap_or_else(|_| panic!("`{}` left its output open", self.line))
        });
        let report = self.report.as_ref().and_then(|scratch| fs::read(scratch.path("report")).ok());
        Outcome {
            status,
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into(),
            stderr_bytes: stderr,
            report: report.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default(),
            line: self.line.clone(),
        }
    }

    #[track_caller]
    fn wait_for(&self, readable: impl AsFd, what: &str) {
        let ready = rustix::io::retry_on_intr(|| {
            let left = Timespec::try_from(self.deadline.saturating_duration_since(Instant::now())).unwrap();
            rustix::event::poll(&mut [PollFd::new(&readable, PollFlags::IN)], Some(&left))
        });
        assert!(ready.unwrap() > 0, "`{}` did not {what} by its deadline", self.line);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How a command ended, and what it wrote.
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
    pub stderr_bytes: Vec<u8>,
    /// Null without [`Call::reported`].
    pub report: Value,
    line: String,
}

impl Outcome {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Asserts success and an empty standard error, and returns standard output.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert!(self.status.success() && self.stderr.is_empty(), "{self:?}");
        self.text()
    }

    #[track_caller]
    pub fn exited(&self, status: i32) -> &Self {
        assert!(self.status.code() == Some(status), "expected status {status}: {self:?}");
        self
    }

    /// Asserts that standard error contains `words`.
    #[track_caller]
    pub fn said(&self, words: &str) -> &Self {
        assert!(self.stderr.contains(words), "expected {words:?}: {self:?}");
        self
    }

    /// Asserts cinderbox's own failure: status 125, no output, `cause` on the first line and `remedy` below it.
    #[track_caller]
    pub fn failed(&self, cause: &str, remedy: &str) -> &Self {
        let (first, rest) = self.exited(125).stderr.split_once('\n').unwrap_or_default();
        let explains = first.starts_with("cinderbox: ") && first.contains(cause) && rest.contains(remedy);
        assert!(explains && self.stdout.is_empty(), "expected {cause:?} and then {remedy:?}: {self:?}");
        self
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (line, status, stdout, stderr) = (&self.line, self.status, self.text(), &self.stderr);
        write!(f, "`{line}` ended with {status}\n--- stdout\n{stdout:.2000}\n--- stderr\n{stderr:.4000}")
    }
}
