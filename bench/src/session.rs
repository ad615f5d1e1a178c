//! What all rows share: the store, the two sides, and taking samples in turns.

use std::ffi::OsString;
use std::time::Duration;

use cinderbox_sandbox::testing::bench::BenchStore;
use cinderbox_sandbox::{Result, Store};
use indicatif::{ProgressBar, ProgressStyle};

use crate::family::{self, Family};
use crate::firecracker::Firecracker;
use crate::host::Clock;
use crate::results::{Profile, Sample, Series, milliseconds};
use crate::rows::{Wheel, read_wheels};
use crate::statistics::MIN_SAMPLES;
use crate::watchdog::Watchdog;
use crate::workload::{Ready, Start, Workload};
use crate::{Arguments, ours};

/// The most runs of a row that are looked into.
pub const PROFILES: usize = MIN_SAMPLES;
/// Untimed runs on each side. They build the template and fill the host's caches, and cinderbox learns the command's
/// working set from them.
pub const WARM_UPS: usize = 2;
/// For what the kernel's own threads still have to do when a guest's process has been reaped.
pub const REST: Duration = Duration::from_millis(50);

/// The fields are dropped in order: the processes go before their files.
pub struct Session {
    pub family: Family,
    pub watchdog: Watchdog,
    pub firecracker: Option<Firecracker>,
    pub bench_store: BenchStore,
    pub samples: usize,
    pub burst: usize,
    /// Of the user's own run.
    pub run_options: Vec<OsString>,
    pub argv: Vec<OsString>,
    /// pytest and what it needs, if the user has given them.
    pub wheels: Vec<Wheel>,
    /// How long the present group may take from one step to the next.
    timeout: Duration,
    /// Drawn between samples only, and only on a terminal.
    progress: ProgressBar,
}

#[derive(Clone, Copy)]
pub enum Side<'a> {
    Ours,
    Theirs(&'a Firecracker),
}

impl Session {
    pub fn open(store: &Store, arguments: &Arguments, groups: usize) -> Result<Self> {
        let wheels = arguments.pytest.as_deref().map(read_wheels).transpose()?.unwrap_or_default();
        let family = Family::adopt()?;
        let style = ProgressStyle::with_template("[{pos}/{len}] {prefix} {msg}").expect("the template is valid");
        let mut session = Self {
            watchdog: Watchdog::start(&family)?,
            family,
            timeout: Duration::MAX,
            firecracker: None,
            bench_store: BenchStore::within(store)?,
            samples: arguments.samples.into(),
            burst: arguments.burst.unwrap_or(10).into(),
            run_options: arguments.run_options.clone(),
            argv: arguments.argv.clone(),
            wheels,
            progress: ProgressBar::new(groups as u64).with_style(style),
        };
        if let Some(binary) = &arguments.firecracker {
            session.progress.set_message("building Firecracker's snapshot");
            session.watchdog.allow(timeout());
            session.firecracker = Some(Firecracker::install(&session.bench_store, binary)?);
        }
        Ok(session)
    }

    pub fn next_group(&mut self, name: &str) {
        self.timeout = if name == "own" { Duration::MAX } else { timeout() };
        self.watchdog.allow(self.timeout);
        self.progress.set_prefix(name.to_owned());
        self.progress.inc(1);
    }

    /// Shows how far a loop has come. It fails if the user has asked to stop.
    pub fn step(&self, what: &str, index: usize, count: usize) -> Result<()> {
        self.progress.set_message(format!("{what} {} of {count}", index + 1));
        self.watchdog.allow(self.timeout);
        family::check_interrupt()
    }

    /// Leaves all guests alone.
    pub fn idle(&self, seconds: usize) -> Result<()> {
        for second in 0..seconds {
            self.step("idle, second", second, seconds)?;
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }

    /// How many samples the rows get that take hundreds of milliseconds each.
    pub fn few_samples(&self) -> usize {
        self.samples.div_ceil(5).max(MIN_SAMPLES).min(self.samples)
    }

    /// Takes `count` samples of `workload` from each side that can do it, in turns.
    pub fn compare(&self, workload: &Workload, count: usize) -> Result<[Series; 2]> {
        let mut series = self.sample(&self.entrants(workload), count, || Ok(()))?.into_iter();
        Ok(std::array::from_fn(|_| series.next().unwrap_or_default()))
    }

    pub fn entrants<'a>(&'a self, workload: &'a Workload) -> Vec<(Side<'a>, &'a Workload)> {
        let theirs = self.firecracker.as_ref().filter(|_| !matches!(workload.start, Start::With(_) | Start::Own(_)));
        [Side::Ours].into_iter().chain(theirs.map(Side::Theirs)).map(|side| (side, workload)).collect()
    }

    /// Takes `count` samples of each entrant in turns, each after a call of `before`. The warm-ups come first, and
    /// the runs that are looked into last, so that those teach the samples nothing.
    pub fn sample(
        &self,
        entrants: &[(Side<'_>, &Workload)],
        count: usize,
        before: impl Fn() -> Result<()>,
    ) -> Result<Vec<Series>> {
        for round in 0..WARM_UPS {
            for &(side, workload) in entrants {
                self.step("warm-up", round, WARM_UPS)?;
                self.time(self.prepare(side, workload, false)?)?;
            }
        }
        let mut all = vec![Series::default(); entrants.len()];
        let profiles = count.min(PROFILES);
        for round in 0..profiles + count {
            self.step("run", round, profiles + count)?;
            for (&(side, workload), series) in entrants.iter().zip(&mut all) {
                let ready = self.prepare(side, workload, round >= count)?;
                before()?;
                match self.meter(ready)? {
                    (_, Some(profile)) => series.profiles.push(profile),
                    (sample, None) => series.samples.push(sample),
                }
            }
        }
        Ok(all)
    }

    pub fn prepare<'a>(&'a self, side: Side<'a>, workload: &Workload, profiled: bool) -> Result<Ready<'a>> {
        match side {
            Side::Ours => ours::run(&self.bench_store, workload, profiled),
            Side::Theirs(firecracker) => firecracker.run(&self.bench_store, workload, profiled),
        }
    }

    /// Takes a sample, and returns when all that it started is gone.
    pub fn time(&self, ready: Ready<'_>) -> Result<Sample> {
        self.meter(ready).map(|(sample, _)| sample)
    }

    fn meter(&self, ready: Ready<'_>) -> Result<(Sample, Option<Profile>)> {
        let (earlier, before) = (self.family.children(), family::reaped_usage());
        std::thread::sleep(REST);
        let mut finished = ready()?;
        drop(finished.remains.take());
        self.family.reap_except(&earlier)?;
        let after = family::reaped_usage();
        let sample = Sample {
            value: milliseconds(finished.ended - finished.began),
            cpu_ms: Some(milliseconds(after.cpu - before.cpu + finished.own_cpu)),
            host_page_faults: Some(after.page_faults - before.page_faults),
        };
        Ok((sample, finished.profile))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}

/// How long a step may take before its guest counts as hung.
fn timeout() -> Duration {
    // Ten counted seconds are minutes of real time.
    Duration::from_secs(if matches!(Clock::detect(), Clock::Counted) { 10 } else { 600 })
}
