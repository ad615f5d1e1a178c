//! Background commands: `exec -d`, `jobs`, `wait`, `logs` and `kill`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::ControlFlow;

use cinderbox_sandbox::{
    Detached, Ending, Error, ErrorKind, JobOutput, Logs, Report, Result, Sandbox, Store, printable,
};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::stdio;

use crate::arguments::{Format, Process};
use crate::output;
use crate::record::Record;
use crate::run::Stream;

/// Linux's signals on x86-64, from number 1 on.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM",
    "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO",
    "PWR", "SYS",
];
/// As glibc and Docker number them.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;
/// The status of a program that a closed pipe has ended.
const BROKEN_PIPE: u8 = 128 + 13;

#[derive(Args)]
pub struct ListArguments {
    name: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Target {
    name: String,
    /// The id that `exec -d` printed
    #[arg(value_parser = job_id)]
    job: u64,
}

#[derive(Args)]
pub struct KillArguments {
    #[command(flatten)]
    target: Target,
    /// The signal, by name or number
    #[arg(short, long, default_value = "KILL", value_parser = signal_number)]
    signal: i32,
}

#[derive(Args)]
pub struct LogsArguments {
    name: String,
    /// Print this job's output instead
    #[arg(value_parser = job_id, conflicts_with = "json")]
    job: Option<u64>,
    /// Go on until the job ends, or the sandbox ends or stops
    #[arg(short, long, conflicts_with = "json")]
    follow: bool,
    #[command(flatten)]
    format: Format,
}

pub fn detach(name: &str, argv: Vec<OsString>, process: Process) -> Result<u8> {
    if let Some(path) = &process.report {
        let remedy = "leave it out; `cinderbox wait` and `cinderbox jobs --json` tell how a job ended";
        let error = Error::new(ErrorKind::Invalid, "--report cannot go with -d, which does not see the end", remedy);
        // An older report would otherwise pass for this command's.
        Record::create("report", path)?.write(&Report::from(&error))?;
        return Err(error);
    }
    let command = process.command(argv)?;
    if command.stdin {
        let remedy = "leave it out, or copy the input in with `cinderbox cp`";
        return Err(Error::new(
            ErrorKind::Invalid,
            "-i cannot go with -d, which does not stay to forward input",
            remedy,
        ));
    }
    match open(name)?.exec_detached(&command)? {
        Detached::Started(id) => output::print(id).map(|()| 0),
        Detached::Failed(report) => Ok(conclude(&report)),
    }
}

pub fn list(ListArguments { name, format }: &ListArguments) -> Result<()> {
    let jobs = open(name)?.job_records()?;
    if format.json {
        return output::print_json(&jobs);
    }
    let rows = jobs.into_iter().map(|job| {
        let state = match job.ending {
            None => "running",
            Some(Ending::Signal) => "killed",
            Some(Ending::TimeLimit) => "timed out",
            Some(Ending::OutOfMemory) => "out of memory",
            Some(_) => "exited",
        };
        let status = job.status.map_or("-".into(), |status| status.to_string());
        [job.id.to_string(), state.into(), status, output::age(job.started_at), summary(&job.command)]
    });
    output::print_table(["JOB", "STATE", "STATUS", "AGE", "COMMAND"], rows)
}

pub fn wait(Target { name, job }: &Target) -> Result<u8> {
    Ok(conclude(&open(name)?.wait_for_job(*job)?))
}

pub fn kill(KillArguments { target, signal }: &KillArguments) -> Result<()> {
    open(&target.name)?.signal_job(target.job, *signal)
}

pub fn logs(LogsArguments { name, job, follow, format }: &LogsArguments) -> Result<u8> {
    let written = match job {
        Some(job) => print_output(&open(name)?, *job, *follow)?,
        None if *follow => open(name)?.follow_logs(print_new_lines).break_value().map_or(Ok(()), Err),
        None => return crate::sandboxes::logs(name, *format).map(|()| 0),
    };
    match written {
        Ok(()) => Ok(0),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(if *follow { BROKEN_PIPE } else { 0 }),
        Err(error) => Err(Error::io("write the log", &error)),
    }
}

/// The inner error is that of this process's own streams.
fn print_output(sandbox: &Sandbox, job: u64, follow: bool) -> Result<io::Result<()>> {
    for piece in sandbox.job_log(job, follow)? {
        let written = match piece? {
            JobOutput::Stdout(bytes) => Stream(stdio::stdout()).write_all(&bytes),
            JobOutput::Stderr(bytes) => Stream(stdio::stderr()).write_all(&bytes),
            JobOutput::Dropped(len) => {
                output::complain(format_args!("{len} bytes of output were dropped here: only a job's latest are kept"));
                Ok(())
            }
            _ => Ok(()),
        };
        if written.is_err() {
            return Ok(written);
        }
    }
    Ok(Ok(()))
}

fn print_new_lines(logs: &Logs) -> ControlFlow<io::Error> {
    // A log may be silent for good, so no write would find that `grep -m 1` has left.
    let stdout = stdio::stdout();
    if rustix::event::poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&Timespec::default())) == Ok(1) {
        return ControlFlow::Break(io::ErrorKind::BrokenPipe.into());
    }
    // Every line is labelled, so that the guest cannot speak as the monitor.
    let sources = [("console", &logs.console), ("network", &logs.network), ("monitor", &logs.monitor)];
    let lines = sources.iter().flat_map(|(source, log)| log.lines().map(move |line| format!("{source}: {line}\n")));
    Stream(stdout)
        .write_all(lines.collect::<String>().as_bytes())
        .map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn open(name: &str) -> Result<Sandbox> {
    Store::open()?.sandbox(name)
}

fn conclude(report: &Report) -> u8 {
    report.message.iter().for_each(output::complain);
    report.status
}

/// A command as one short line that is safe to print.
fn summary(command: &[String]) -> String {
    let line = printable(command.join(" ").as_bytes()).replace('\n', "\\n").replace('\t', "\\t");
    match line.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}

fn job_id(text: &str) -> std::result::Result<u64, &'static str> {
    text.parse().map_err(|_| "give the number that `exec -d` printed; `cinderbox jobs` lists them")
}

fn signal_number(text: &str) -> std::result::Result<i32, &'static str> {
    let text = text.to_ascii_uppercase();
    let number = |text: &str| text.parse::<u8>().ok().map(i32::from);
    let real_time = |signal: &i32| (RTMIN..=RTMAX).contains(signal);
    let signal = match text.strip_prefix("SIG").unwrap_or(&text) {
        "IOT" => Some(libc::SIGABRT),
        "CLD" => Some(libc::SIGCHLD),
        "POLL" => Some(libc::SIGIO),
        "RTMIN" => Some(RTMIN),
        "RTMAX" => Some(RTMAX),
        name if let Some(step) = name.strip_prefix("RTMIN+") => number(step).map(|step| RTMIN + step).filter(real_time),
        name if let Some(step) = name.strip_prefix("RTMAX-") => number(step).map(|step| RTMAX - step).filter(real_time),
        name => (1..).zip(SIGNALS).find(|(_, known)| *known == name).map(|(signal, _)| signal).or(number(&text)),
    };
    signal.filter(|signal| (1..=RTMAX).contains(signal)).ok_or("give a name such as TERM, or a number from 1 to 64")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_a_name_in_any_case_or_a_number() {
        let good =
            ["term", "SIGKILL", "SigUsr1", "winch", "sys", "2", "64", "rtmin+1", "SIGRTMAX-2"].map(signal_number);
        let numbers = [libc::SIGTERM, libc::SIGKILL, libc::SIGUSR1, libc::SIGWINCH, libc::SIGSYS, 2, 64, 35, 62];
        assert_eq!(good, numbers.map(Ok));
        for bad in ["", "SIG", "0", "65", "-9", "SIG9", "TERMINATE", "RTMIN+31", "RTMAX-31", "4294967305"] {
            assert!(signal_number(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_command_is_listed_on_one_short_line() {
        assert_eq!(summary(&["sh".into(), "a\n\tb\x1b[2J".into()]), "sh a\\n\\tb\\u{1b}[2J");
        assert_eq!(summary(&["\u{e9}".repeat(81)]), "\u{e9}".repeat(80) + "...");
    }
}
