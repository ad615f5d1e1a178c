//! Creates a command's standard streams: pipes, or a terminal.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cinderbox_protocol::TerminalSize;
use cinderbox_protocol::frame::Kind;
use rustix::fs::{Mode, OFlags};
use rustix::io;
use rustix::pipe::PipeFlags;
use rustix::process::Uid;
use rustix::termios::{InputModes, OptionalActions};

use crate::error::{Context, Result, check};
use crate::events::{Poller, Source};
use crate::streams::{self, Input, Output, Outputs};

/// Both sides of a command's streams. The agent's sides never block, and are watched already.
pub struct Stdio {
    pub input: Input,
    pub outputs: Outputs,
    pub child: ChildEnds,
}

pub enum ChildEnds {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

impl Stdio {
    /// Pipes for output, and no input. A pipe grows to `bulk_size` once it carries much.
    pub fn pipes(id: u64, poller: &Poller, bulk_size: usize) -> Result<Self> {
        let output_pipe = |kind, source| {
            let (ours, theirs) = pipe()?;
            adopt(&ours, poller, source)?;
            Ok((Output::pipe(ours, kind, bulk_size), theirs))
        };
        let (from_stdout, stdout) = output_pipe(Kind::Stdout, Source::Stdout(id))?;
        let (from_stderr, stderr) = output_pipe(Kind::Stderr, Source::Stderr(id))?;
        let child = ChildEnds::Pipes { stdin: None, stdout, stderr };
        Ok(Self { input: Input::Closed, outputs: Outputs::new(from_stdout, Some(from_stderr)), child })
    }

    pub fn terminal(id: u64, poller: &Poller, size: TerminalSize) -> Result<Self> {
        let (master, slave) = open_terminal(size).or_cannot("open a terminal")?;
        adopt(&master, poller, Source::Stdout(id))?;
        let outputs = Outputs::new(Output::terminal(master), None);
        Ok(Self { input: Input::Closed, outputs, child: ChildEnds::Terminal(slave) })
    }

    pub fn open_input(&mut self, id: u64, poller: &Poller, bulk_size: usize) -> Result<()> {
        if let Some(master) = self.outputs.terminal() {
            let ours = io::fcntl_dupfd_cloexec(master, 0).or_cannot("open the terminal for input")?;
            poller.watch(&ours, Source::Stdin(id))?;
            self.input = Input::terminal(ours);
        } else if let ChildEnds::Pipes { stdin, .. } = &mut self.child {
            let (theirs, ours) = pipe()?;
            adopt(&ours, poller, Source::Stdin(id))?;
            *stdin = Some(theirs);
            self.input = Input::pipe(ours, bulk_size);
        }
        Ok(())
    }
}

impl ChildEnds {
    /// Opening `/dev/stdout` and its like checks the owner of what they lead to.
    pub fn give_to(&self, user: Uid) -> Result<()> {
        let give = |fd| rustix::fs::fchown(fd, Some(user), None);
        match self {
            Self::Pipes { stdin, stdout, stderr } => stdin.iter().chain([stdout, stderr]).try_for_each(give),
            Self::Terminal(slave) => give(slave),
        }
        .or_cannot("give the standard streams to the user")
    }

    pub fn descriptors<'a>(&'a self, null: &'a OwnedFd) -> [BorrowedFd<'a>; 3] {
        match self {
            Self::Pipes { stdin, stdout, stderr } => [stdin.as_ref().unwrap_or(null), stdout, stderr].map(AsFd::as_fd),
            Self::Terminal(slave) => [slave.as_fd(); 3],
        }
    }
}

fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    rustix::pipe::pipe_with(PipeFlags::CLOEXEC).or_cannot("create a pipe")
}

fn adopt(ours: &OwnedFd, poller: &Poller, source: Source) -> Result<()> {
    rustix::fs::fcntl_setfl(ours, OFlags::NONBLOCK).or_cannot("make a stream non-blocking")?;
    poller.watch(ours, source)
}

fn open_terminal(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open(c"/dev/ptmx", flags, Mode::empty())?;
    // SAFETY: the call takes only a descriptor.
    check(unsafe { libc::unlockpt(master.as_raw_fd()) })?;
    // SAFETY: this request takes flags by value.
    let slave = check(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags.bits()) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let slave = unsafe { OwnedFd::from_raw_fd(slave) };
    let mut modes = rustix::termios::tcgetattr(&slave)?;
    // Backspace then erases a whole character.
    modes.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    streams::resize_terminal(master.as_fd(), size)?;
    Ok((master, slave))
}
