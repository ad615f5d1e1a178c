//! What cinderbox itself prints.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cinderbox_sandbox::{Error, Options, Result, printable, printable_json};
use indicatif::ProgressBar;
use rustix::fs::{Mode, OFlags};
use rustix::stdio;
use serde::Serialize;

use crate::FAILURE;

/// Points each standard stream that the caller closed at /dev/null. The next file opened would otherwise take its
/// place, and get the guest's output.
pub fn open_closed_streams() {
    for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
        if rustix::io::fcntl_getfd(stream).is_err() {
            std::mem::forget(rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty()));
        }
    }
}

/// Prints a line. A reader that has seen enough is no error.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("write to standard output", &error)),
        _ => Ok(()),
    }
}

pub fn json(value: &impl Serialize) -> String {
    printable_json(&serde_json::to_string_pretty(value).expect("reports and listings are plain data"))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(json(value))
}

/// Prints `rows` under `header`, in columns.
pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<[String; N]> = [header.map(Into::into)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0) + 2;
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        print(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect::<String>().trim_end())
    })
}

/// How long ago `time`, in seconds since 1970, was.
pub fn age(time: u64) -> String {
    match std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(time) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Prints an error or a warning, in one write.
pub fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("cinderbox: {message}\n").as_bytes());
}

/// Prints help, the version or what is wrong with the command line, and returns the exit status.
pub fn usage(error: &clap::Error) -> u8 {
    let text = printable(error.to_string().trim_end().as_bytes());
    match text.strip_prefix("error: ") {
        _ if !error.use_stderr() => return print(text).map_or(FAILURE, |()| 0),
        Some(problem) => complain(problem),
        None => drop(writeln!(io::stderr(), "{text}")),
    }
    FAILURE
}

/// Shows the slow steps of a start on a terminal, and clears them when dropped. A start with none costs nothing.
pub struct Spinner(Arc<OnceLock<StatusLine>>);

impl Spinner {
    pub fn follow(options: &mut Options) -> Self {
        let line = Arc::new(OnceLock::new());
        let spinner = Self(Arc::clone(&line));
        options.on_progress(move |step| line.get_or_init(StatusLine::new).show(step));
        spinner
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        if let Some(line) = self.0.get() {
            line.clear();
        }
    }
}

/// One line that changes, if standard error is a terminal. It is cleared when dropped.
pub struct StatusLine(Option<ProgressBar>);

impl StatusLine {
    pub fn new() -> Self {
        Self(io::stderr().is_terminal().then(ProgressBar::new_spinner))
    }

    pub fn show(&self, step: &str) {
        if let Some(bar) = &self.0 {
            bar.set_message(step.to_owned());
            bar.enable_steady_tick(Duration::from_millis(100));
        }
    }

    fn clear(&self) {
        self.0.iter().for_each(ProgressBar::finish_and_clear);
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.clear();
    }
}
