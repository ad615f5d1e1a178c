//! `run --emulate`: this same program runs the sandbox inside QEMU's emulator, which offers KVM on any machine.
//!
//! The emulated host can write to no file here, and is trusted no more than a guest. It hands a new template back
//! before the command starts, so that no command has a say in what later runs restore.

mod channel;
mod files;
pub(crate) mod inside;
mod machine;

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use self::channel::{News, Order, Task};
use self::files::Shown;
use self::machine::Machine;
pub use self::machine::prepare;
use crate::agent::TimedSocket;
use crate::base::{Context, Error, ErrorKind, Result, printable};
use crate::store::{Store, staging};
use crate::types::{Check, Command, Ending, Options, Report, Verdict};

/// A guest there answers 10 to 40 times more slowly.
const START_TIMEOUT: Duration = Duration::from_secs(150);
/// How long after a command's time limit its report may take.
const GRACE: Duration = Duration::from_secs(30);

/// Passes signals on to the command.
#[derive(Debug)]
pub struct Signals(UnixStream);

impl Signals {
    pub fn send(&self, number: u8, to_group: bool) {
        // If the emulated host has gone, `run` says so.
        let _ = channel::send(&mut &self.0, &Order::Signal(number, to_group));
    }
}

impl Store {
    /// Like [`doctor`](Self::doctor), for emulated runs.
    #[doc(hidden)]
    pub fn doctor_emulated(&self) -> Vec<Check> {
        let emulator = prepare(self).map(|()| "QEMU and the emulated host's kernel are there".into());
        [Check::new("emulator", Verdict::Failure, emulator)].into_iter().chain(self.check_store()).collect()
    }
}

/// Refuses what an emulated run cannot honour.
pub fn check(options: &Options, command: &Command) -> Result<()> {
    let grants = &options.grants;
    let refused = [
        (!grants.secrets.is_empty(), "--secret"),
        (!grants.allow.is_empty(), "--allow"),
        (!grants.ports.is_empty(), "--publish"),
        (grants.workspace.is_some(), "--workspace"),
        (options.apply, "--apply"),
        (!options.inputs.is_empty(), "--in"),
        (!options.outputs.is_empty(), "--out"),
        (options.audit.is_some(), "--audit"),
        (options.trace, "--trace"),
        (command.terminal.is_some(), "--tty"),
    ];
    match refused.iter().find(|(given, _)| *given) {
        Some((_, option)) => Err(Error::invalid(
            format!("{option} does not work with --emulate"),
            "leave it out, in policy files too, or use a host with KVM",
        )),
        None => command.check(),
    }
}

/// Runs `command` on this process's own streams. `starting` is called just before the command starts.
pub fn run(
    store: &Store,
    options: &Options,
    command: &Command,
    starting: impl FnOnce(Signals) -> Result<()>,
) -> Result<Report> {
    check(options, command)?;
    let began = Instant::now();
    staging::sweep(store);
    let shown = Shown::gather(store, options)?;
    let (mut machine, socket) = Machine::start(store, &shown, command.stdin)?;
    let signals = Signals(socket.try_clone().to("copy a socket")?);
    let timeout = options.start_timeout.unwrap_or(START_TIMEOUT);
    // A boot, and each step of a template's making.
    let mut link = TimedSocket { socket: socket.into(), deadline: from_now(timeout.saturating_mul(10)) };

    options.progress("starting the emulated host");
    let mut starting = Some(|| starting(signals));
    let (mut running, mut report) = (false, None);
    let mut talk = || -> io::Result<Result<()>> {
        channel::send(&mut link, &Task::new(options, command, timeout))?;
        loop {
            match channel::receive(&mut link)? {
                News::Prepared(template) if let Some(starting) = starting.take() => {
                    let kept = template.map_or(Ok(()), |name| shown.keep_template(store, &name, &mut link));
                    if let Err(error) = kept.and_then(|()| starting()) {
                        return Ok(Err(error));
                    }
                    channel::send(&mut link, &Order::Proceed)?;
                }
                News::Started if !running => {
                    running = true;
                    link.deadline = command.timeout.and_then(|limit| from_now(limit.saturating_add(GRACE)));
                }
                News::Ended(ended) => {
                    report = Some(*ended);
                    channel::send(&mut link, &Order::Proceed)?;
                    // The channel closes when all of the output has been delivered, which is up to its reader.
                    link.deadline = None;
                    return link.read(&mut [0]).map(|_| Ok(()));
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    };
    let cut_short = match talk() {
        Ok(result) => result.map(|()| None)?,
        Err(error) => Some(error.kind()),
    };
    let failed = |problem| Error::new(ErrorKind::Host, format!("the emulated host {problem}"), "");
    match cut_short {
        Some(io::ErrorKind::TimedOut) if running => {
            let error = Error::new(ErrorKind::Limit, "the command ran past its time limit", "");
            return Ok(Report::failed(Ending::TimeLimit, 124, error));
        }
        Some(io::ErrorKind::TimedOut) => {
            return Err(failed("does not answer").with_remedy("on a busy machine, raise CINDERBOX_START_TIMEOUT"));
        }
        Some(io::ErrorKind::InvalidData) => return Err(failed("broke the rules")),
        _ => {}
    }
    match (machine.wait_a_moment(), report) {
        (Some(0), Some(report)) => Ok(vetted(report, began)),
        (Some(141), _) => Ok(Report::killed_by(13)),
        _ => Err(failed("failed").with_remedy("mend what the lines above name, and try again")),
    }
}

fn from_now(time: Duration) -> Option<Instant> {
    Instant::now().checked_add(time)
}

/// Makes the message safe to print, and counts the emulated host's own time as preparation.
fn vetted(mut report: Report, began: Instant) -> Report {
    let lines = |message: String| message.lines().map(|line| printable(line.as_bytes())).collect::<Vec<_>>().join("\n");
    report.message = report.message.map(lines);
    let phases = &mut report.phases;
    phases.prepare =
        [phases.monitor, phases.guest, phases.command].into_iter().fold(began.elapsed(), Duration::saturating_sub);
    report
}
