//! `run` and `exec`: they make this process behave like the command in the guest.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;

use cinderbox_sandbox::{Command, Ending, Error, ErrorKind, Input, Process, Report, Result, Store};
use clap::CommandFactory;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::stdio;

use crate::output::{self, Spinner};
use crate::record::Record;
use crate::{arguments, habits, signals, terminal};

pub fn run(arguments: arguments::Run) -> Result<u8> {
    let arguments::Run { start, process, argv, apply, emulate, no_learning, trace, with_entrypoint, transfers, .. } =
        arguments;
    reported(process.report.clone().as_deref(), || {
        let ((mut options, timeout), mut command) = (start.options()?, process.command(argv)?);
        (command.timeout, command.with_entrypoint) = (command.timeout.or(timeout), with_entrypoint);
        transfers.apply_to(&mut options)?;
        (options.trace, options.apply, options.no_learning) = (trace.is_some(), apply, no_learning);
        let may_name_image = options.image.is_none() && options.snapshot.is_none() && !with_entrypoint;
        let explain = |mut report| {
            if may_name_image {
                habits::explain_missing_program(&mut report, &command.argv);
            }
            report
        };
        if crate::emulate::is_wanted(emulate)? {
            return crate::emulate::run(options, &command).map(explain);
        }
        let trace_file = trace.as_deref().map(|path| Record::create("trace", path)).transpose()?;
        let spinner = Spinner::follow(&mut options);
        let process = Store::open()?.run(&options, &command);
        drop(spinner);
        let report = process.and_then(|process| {
            for (_, port) in options.grants.ports.iter().zip(process.ports()).filter(|(asked, _)| asked.host == 0) {
                output::complain(format_args!("port {} is published at 127.0.0.1:{}", port.guest, port.host));
            }
            attend(process, &command)
        });
        if let Some(file) = trace_file {
            file.write(&crate::trace::chrome(report.as_ref().ok().and_then(|report| report.trace.as_deref())))?;
        }
        report.map(explain)
    })
}

pub fn exec(arguments::Exec { name, detach, argv, process }: arguments::Exec) -> Result<u8> {
    if detach {
        return crate::jobs::detach(&name, argv, process);
    }
    reported(process.report.clone().as_deref(), || {
        let command = process.command(argv)?;
        attend(Store::open()?.sandbox(&name)?.exec(&command)?, &command)
    })
}

/// Writes the report of a command line that does not parse, if it got as far as naming one. An older report would
/// otherwise pass for this run's.
pub fn report_bad_usage(error: &clap::Error) {
    let any_value = |option: clap::Arg| match option.get_action().takes_values() {
        true => option.value_parser(clap::value_parser!(OsString)),
        false => option,
    };
    let lenient = arguments::Arguments::command().mut_subcommands(|action| action.mut_args(any_value));
    let Ok(matches) = lenient.ignore_errors(true).try_get_matches() else { return };
    let path = matches.subcommand().and_then(|(_, options)| options.try_get_one::<OsString>("report").ok().flatten());
    if let Some(path) = path.filter(|_| error.use_stderr()) {
        let text = error.to_string();
        let problem = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        let report = Report::from(&Error::new(ErrorKind::Invalid, problem, ""));
        let _ = Record::create("report", Path::new(path)).and_then(|file| file.write(&report));
    }
}

/// Does `work`, says what went wrong, writes the report to `path`, and returns the exit status.
fn reported(path: Option<&Path>, work: impl FnOnce() -> Result<Report>) -> Result<u8> {
    let file = path.map(|path| Record::create("report", path)).transpose()?;
    let report = work().unwrap_or_else(|error| Report::from(&error));
    let written = file.map(|file| file.write(&report));
    let bundles = report.apply.as_ref().and_then(|applied| applied.describe_bundles());
    let outputs = report.outputs.iter().filter_map(|output| output.message.as_ref());
    let oom = (report.oom_killed && report.ending != Ending::OutOfMemory)
        .then(|| "a process was killed because the guest ran out of memory; give it more with --memory".to_owned());
    for message in bundles.iter().chain(outputs).chain(&oom).chain(&report.message) {
        let _ = Stream(stdio::stderr()).write_all(format!("cinderbox: {message}\n").as_bytes());
    }
    written.transpose()?;
    Ok(report.status)
}

/// Joins this process's streams and signals to `process`, until it ends.
fn attend(mut process: Process, command: &Command) -> Result<Report> {
    // From here on no ordinary signal ends this process, so the terminal's mode is always put back.
    signals::forward(process.control(), command.terminal.is_some())?;
    let _raw_mode = (command.stdin && command.terminal.is_some()).then(terminal::RawMode::enter);
    match process.take_input() {
        Some(input) => {
            let pump = std::thread::Builder::new().name("stdin".into()).spawn(move || forward_input(input));
            pump.map_err(|error| Error::io("forward standard input", &error))?;
        }
        None => mention_unused_input(command),
    }
    if let Some(limit) = command.timeout {
        signals::interrupt_after(limit);
    }
    // A terminal in raw mode does not return to the start of the line by itself.
    let is_raw = command.stdin && command.terminal.is_some();
    process.on_denial(move |denial| {
        let end = if is_raw && io::stderr().is_terminal() { "\r\n" } else { "\n" };
        let _ = Stream(stdio::stderr()).write_all(format!("cinderbox: {denial}{end}").as_bytes());
    });
    Ok(process.wait(&mut Stream(stdio::stdout()), &mut Stream(stdio::stderr())))
}

/// Warns a person at a terminal who has piped or redirected something into cinderbox in vain.
pub fn mention_unused_input(command: &Command) {
    let kind = || rustix::fs::fstat(stdio::stdin()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    if !command.stdin && io::stderr().is_terminal() && matches!(kind(), Ok(FileType::Fifo | FileType::RegularFile)) {
        output::complain("the command does not get your standard input; add -i to forward it");
    }
}

fn forward_input(mut input: Input) {
    let (mut buffer, is_script) = (vec![0; 256 << 10], !rustix::termios::isatty(stdio::stdin()));
    loop {
        match patiently(stdio::stdin(), PollFlags::IN, |stdin| rustix::io::read(stdin, &mut buffer)) {
            Ok(len) if len > 0 && input.write_all(&buffer[..len]).is_ok() => {}
            // A terminal that hangs up may leave a line half typed.
            Ok(0) if is_script => return input.end_script(),
            Ok(_) => return,
            Err(error) => return output::complain(Error::io("read standard input", &error)),
        }
    }
}

/// One of this process's output streams, unbuffered.
pub struct Stream(pub BorrowedFd<'static>);

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        patiently(self.0, PollFlags::OUT, |stream| rustix::io::write(stream, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits for `stream` even if the caller left it non-blocking, but not past the time limit.
fn patiently(
    stream: BorrowedFd<'_>,
    ready: PollFlags,
    mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        let result = match call(stream) {
            Err(Errno::AGAIN) => rustix::event::poll(&mut [PollFd::new(&stream, ready)], None).and(Err(Errno::AGAIN)),
            other => other,
        };
        match result {
            Err(Errno::INTR) if signals::overdue() => return Err(io::ErrorKind::TimedOut.into()),
            Err(Errno::INTR | Errno::AGAIN) => {}
            result => return Ok(result?),
        }
    }
}
