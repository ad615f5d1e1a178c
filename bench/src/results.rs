//! What was measured, and how it compares with the targets. As JSON, this is the file of raw samples.

use std::time::Duration;

use serde::Serialize;

use crate::host::{Clock, Host};
use crate::statistics::{Interval, Verdict, median};

/// What is added on ext4 to each target for a ratio to Firecracker. It caches no snapshot in huge pages.
const EXT4_ALLOWANCE: f64 = 0.15;

#[derive(Serialize)]
pub struct Results {
    pub host: Host,
    pub rows: Vec<Row>,
    /// What a reader of these rows has to know.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Row {
    pub id: String,
    pub title: String,
    pub unit: Unit,
    pub cinderbox: Series,
    /// Empty if it did not take part.
    pub firecracker: Series,
    /// The row of ours with which this one is compared, in place of Firecracker.
    pub baseline: Option<Baseline>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Unit {
    Milliseconds,
    Mebibytes,
    PerSecond,
    Count,
}

#[derive(Serialize)]
pub struct Baseline {
    pub id: String,
    pub median: f64,
    pub interval: Option<Interval>,
}

/// Each is an upper bound on the median.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Ratio(f64),
    Value(f64),
}

#[derive(Clone, Default, Serialize)]
pub struct Series {
    pub samples: Vec<Sample>,
    /// From runs of their own, since looking inside a run slows it.
    pub profiles: Vec<Profile>,
    /// The phases inside the guest, for each of some further boots.
    pub boots: Vec<Vec<Part>>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    pub value: f64,
    /// Of all its processes, teardown included.
    pub cpu_ms: Option<f64>,
    pub host_page_faults: Option<u64>,
}

#[derive(Clone, Serialize)]
pub struct Profile {
    pub phases: Vec<Part>,
    /// The parts of our monitor's phase.
    pub steps: Vec<Part>,
    pub vm_exits: Option<u64>,
    /// The exits in which KVM had to map a page for the guest, or found a device there.
    pub guest_page_faults: Option<u64>,
}

#[derive(Clone, Serialize)]
pub struct Part {
    pub name: String,
    pub ms: f64,
}

/// The rows whose targets get the allowance for ext4.
const SLOWER_ON_EXT4: [&str; 8] =
    ["restore", "saved", "saved-python", "saved-git", "git", "imports", "large", "snapshot-diff"];

pub const PHASES: [&str; 6] = ["start", "prepare", "monitor", "guest", "command", "exit"];

impl Results {
    /// The `rows` come with their targets for tmpfs.
    pub fn new(host: Host, mut rows: Vec<Row>, mut notes: Vec<String>) -> Self {
        if host.file_system == "ext4" {
            let compared = rows.iter_mut().filter(|row| SLOWER_ON_EXT4.contains(&row.id.as_str()));
            for target in compared.flat_map(|row| &mut row.targets) {
                if let Target::Ratio(limit) = target {
                    *limit = ((*limit + EXT4_ALLOWANCE) * 100.0).round() / 100.0;
                }
            }
            notes.push(format!("On ext4, the ratio for a start or a diff snapshot may be {EXT4_ALLOWANCE} higher."));
        }
        Self { host, rows, notes }
    }

    /// Nothing on a clock for which the targets are not set, or if the row has no interval to judge.
    pub fn verdict(&self, row: &Row, target: Target) -> Option<Verdict> {
        match target {
            _ if self.host.clock != Clock::Counted => None,
            Target::Ratio(limit) => Some(row.ratio_interval()?.judge(limit)),
            Target::Value(limit) => Some(row.cinderbox.interval()?.judge(limit)),
        }
    }
}

impl Row {
    /// A row of times.
    pub fn new(id: &str, title: &str, [cinderbox, firecracker]: [Series; 2]) -> Self {
        let (id, title, unit) = (id.into(), title.into(), Unit::Milliseconds);
        Self { id, title, unit, cinderbox, firecracker, baseline: None, targets: Vec::new() }
    }

    pub fn ours(id: &str, title: &str, series: Series) -> Self {
        Self::new(id, title, [series, Series::default()])
    }

    pub fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    pub fn against(self, other: &Self) -> Self {
        let (id, interval) = (other.id.clone(), other.cinderbox.interval());
        let baseline = other.cinderbox.median().map(|median| Baseline { id, median, interval });
        Self { baseline, ..self }
    }

    /// The sides that took part, by name.
    pub fn sides(&self) -> impl Iterator<Item = (&'static str, &Series)> {
        let sides = [("cinderbox", &self.cinderbox), ("Firecracker", &self.firecracker)];
        sides.into_iter().filter(|(_, series)| !series.samples.is_empty())
    }

    /// Of the medians.
    pub fn ratio(&self) -> Option<f64> {
        let other = self.baseline.as_ref().map(|baseline| baseline.median).or(self.firecracker.median());
        Some(self.cinderbox.median()? / other.filter(|&other| other > 0.0)?)
    }

    pub fn ratio_interval(&self) -> Option<Interval> {
        let other = self.baseline.as_ref().map_or(self.firecracker.interval(), |baseline| baseline.interval);
        self.cinderbox.interval()?.divided_by(other?)
    }
}

impl From<Unit> for &'static str {
    fn from(unit: Unit) -> Self {
        match unit {
            Unit::Milliseconds => "ms",
            Unit::Mebibytes => "MiB",
            Unit::PerSecond => "per second",
            Unit::Count => "in all",
        }
    }
}

impl Series {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        Self { samples: values.into_iter().map(Sample::from).collect(), ..Self::default() }
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().map(|sample| sample.value)
    }

    pub fn median(&self) -> Option<f64> {
        median(self.values())
    }

    pub fn interval(&self) -> Option<Interval> {
        Interval::of_median(self.values())
    }

    /// Sample by sample, so that the differences have the noise of both.
    pub fn minus(&self, other: &Self) -> Self {
        Self::of(self.values().zip(other.values()).map(|(value, other)| value - other))
    }

    /// For each profile that has such steps, their sum.
    pub fn of_steps(&self, prefix: &str) -> Self {
        Self::of(self.profiles.iter().filter_map(|profile| {
            let steps = profile.steps.iter().filter(|step| step.name.starts_with(prefix));
            steps.map(|step| step.ms).reduce(|sum, ms| sum + ms)
        }))
    }

    /// The median time of the phase or step `name`.
    pub fn part(&self, name: &str) -> Option<f64> {
        let parts = self.profiles.iter().flat_map(|profile| profile.phases.iter().chain(&profile.steps));
        median(parts.filter(|part| part.name == name).map(|part| part.ms))
    }
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, cpu_ms: None, host_page_faults: None }
    }
}

impl Part {
    /// Parts that follow one another from `start` on, from their names and ends.
    pub fn between<'a>(mut start: f64, ends: impl IntoIterator<Item = (&'a str, f64)>) -> Vec<Self> {
        let part = |(name, end): (&str, f64)| Self { name: name.into(), ms: end - std::mem::replace(&mut start, end) };
        ends.into_iter().map(part).collect()
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(file_system: &str, rows: Vec<Row>) -> Vec<Option<Verdict>> {
        let host = Host { clock: Clock::Counted, file_system: file_system.into(), ..Host::default() };
        let results = Results::new(host, rows, Vec::new());
        results.rows.iter().map(|row| results.verdict(row, row.targets[0])).collect()
    }

    fn rows() -> Vec<Row> {
        let alone = || Row::ours("alone", "", Series::of([4.2; 5]));
        let paired = Row::new("restore", "", [Series::of([3.0; 5]), Series::of([5.0; 5])]).target(Target::Ratio(0.5));
        let against = alone().against(&paired).target(Target::Ratio(1.3));
        let few = Row::ours("few", "", Series::of([1.0; 4])).target(Target::Value(2.0));
        vec![paired, against, alone().target(Target::Ratio(0.5)), few]
    }

    #[test]
    fn a_target_is_judged_only_with_enough_samples_and_something_to_compare_with() {
        assert_eq!(verdicts("tmpfs", rows()), [Some(Verdict::Missed), Some(Verdict::Missed), None, None]);
    }

    #[test]
    fn ext4_raises_only_the_targets_against_firecracker() {
        assert_eq!(verdicts("ext4", rows()), [Some(Verdict::Met), Some(Verdict::Missed), None, None]);
    }

    #[test]
    fn ext4_excuses_no_other_row() {
        let slower = Row::new("stdout", "", [Series::of([4.5; 5]), Series::of([5.0; 5])]).target(Target::Ratio(0.8));
        assert_eq!(verdicts("ext4", vec![slower]), [Some(Verdict::Missed)]);
    }
}
