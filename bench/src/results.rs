//! What was measured, and how it compares with the targets. As JSON, this is the file of raw samples.

use std::time::Duration;

use serde::Serialize;

use crate::host::Host;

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
}

#[derive(Serialize)]
pub struct Baseline {
    pub id: String,
    pub median: f64,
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

pub const PHASES: [&str; 6] = ["start", "prepare", "monitor", "guest", "command", "exit"];

impl Results {
    pub fn new(host: Host) -> Self {
        Self { host, rows: Vec::new(), notes: Vec::new() }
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
        let baseline = other.cinderbox.median().map(|median| Baseline { id: other.id.clone(), median });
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

    /// Nothing, if there is no figure to judge.
    pub fn meets(&self, target: Target) -> Option<bool> {
        match target {
            Target::Ratio(limit) => Some(self.ratio()? <= limit),
            Target::Value(limit) => Some(self.cinderbox.median()? <= limit),
        }
    }
}

impl From<Unit> for &'static str {
    fn from(unit: Unit) -> Self {
        match unit {
            Unit::Milliseconds => "ms",
            Unit::Mebibytes => "MiB",
            Unit::PerSecond => "per second",
        }
    }
}

impl Series {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        Self { samples: values.into_iter().map(Sample::from).collect(), profiles: Vec::new() }
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().map(|sample| sample.value)
    }

    pub fn median(&self) -> Option<f64> {
        median(self.values())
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

/// By nearest rank, so it is always one of the `values`.
pub fn percentile(values: impl Iterator<Item = f64>, rank: usize) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values.get((values.len() * rank).div_ceil(100).checked_sub(1)?).copied()
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    percentile(values, 50)
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_by_nearest_rank() {
        let of_twenty = |rank| percentile((1..=20).rev().map(f64::from), rank);
        assert_eq!([50, 90, 99].map(of_twenty), [Some(10.0), Some(18.0), Some(20.0)]);
        assert_eq!(median(std::iter::empty()), None);
    }

    #[test]
    fn a_ratio_is_judged_only_if_there_is_something_to_compare_with() {
        let alone = || Row::ours("a", "", Series::of([3.0]));
        let paired = Row::new("b", "", [Series::of([2.0]), Series::of([5.0])]);
        assert_eq!(alone().meets(Target::Ratio(0.5)), None);
        assert_eq!(paired.meets(Target::Ratio(0.5)), Some(true));
        assert_eq!(alone().against(&paired).meets(Target::Ratio(1.3)), Some(false));
    }
}
