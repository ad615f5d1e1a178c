//! `cinderbox bench`: what sandboxes cost, alone or against Firecracker. `docs/performance.md` explains the method.
//!
//! It measures the program that it is part of, and takes over that process's signals and orphans.

mod family;
mod firecracker;
mod host;
mod ours;
mod preparation;
mod report;
mod results;
mod rows;
mod server;
mod session;
mod statistics;
mod watchdog;
mod workload;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use cinderbox_sandbox::{Error, ErrorKind, Result, Store};

use crate::host::Host;
use crate::results::Results;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Arguments {
    /// Samples for each row; the slow rows take a fifth as many, but at least five
    #[arg(short = 'n', long, default_value = "20", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// Measure these rows: restore, python, cold, saved, git, imports, large, pytest, snapshot, stdout, stdin, image,
    /// scratch, clones, clones-python, freed, deleted, exec, wake, save, fork, policy, download, pool (the default
    /// ones), chain, sweep, burst, evicted, workspace, build, commit, mount, fleet, or all
    #[arg(long, value_name = "ROW,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Compare with this Firecracker binary
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// Take pytest from the wheels in this folder, for the pytest row
    #[arg(long, value_name = "DIR")]
    pytest: Option<PathBuf>,
    /// Start this many at once, for the burst row [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=100))]
    burst: Option<u16>,
    /// Write the tables, the raw samples as JSON and CSV, and a plot into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The options of the user's own run.
    #[arg(skip)]
    pub run_options: Vec<OsString>,
    /// Its command.
    #[arg(skip)]
    pub argv: Vec<OsString>,
    /// What this program was built from.
    #[arg(skip)]
    pub commit: Option<&'static str>,
}

/// Measures, and hands the tables to `print`. After a failure, the rows that were finished are still reported.
pub fn run(arguments: &Arguments, print: impl Fn(&str) -> Result<()>) -> Result<()> {
    let groups = rows::select(arguments)?;
    if let Some(folder) = &arguments.out {
        std::fs::create_dir_all(folder).to(&format!("create {}", folder.display()))?;
    }
    let mut session = Session::open(&Store::open()?, arguments, groups.len())?;
    let (mut rows, mut notes) = (Vec::new(), Vec::new());
    let outcome = groups.iter().try_for_each(|group| {
        session.next_group(group);
        let measured = rows::measure(group, &session, &mut notes);
        session.watchdog.check(group)?;
        rows.extend(measured?);
        session.family.reap_except(&[])
    });
    if outcome.is_ok() || !rows.is_empty() {
        let firecracker = session.firecracker.as_ref().map(|it| it.version.clone());
        let host = Host::describe(&session.bench_store, arguments.commit, firecracker)?;
        drop(session);
        let results = Results::new(host, rows, notes);
        print(report::markdown(&results).trim_end())?;
        arguments.out.iter().try_for_each(|folder| report::write_files(&results, folder))?;
    }
    family::check_interrupt().and(outcome)
}

fn failure(message: impl std::fmt::Display, remedy: &str) -> Error {
    Error::new(ErrorKind::Host, message, remedy)
}

trait Context<T> {
    /// Says that the benchmark could not do `action`.
    fn to(self, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn to(self, action: &str) -> Result<T> {
        self.map_err(|error| Error::io(action, &error.into()))
    }
}
