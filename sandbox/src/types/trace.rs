//! Where the time of one run went, step by step, and what KVM counted meanwhile.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use cinderbox_vmm::control::Step;
use rustix::time::{ClockId, clock_gettime};

use super::Phases;
use crate::base::one_line;

/// What [`Options::trace`](field@crate::Options::trace) records. The spans of each list follow one another without gaps.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The report's phases.
    pub phases: Vec<Span>,
    /// The monitor's steps, from its launch until the guest may run.
    pub steps: Vec<Span>,
    /// KVM's counters by its own names, such as `exits`, summed over the vCPUs. Empty before Linux 5.14.
    pub counters: BTreeMap<String, u64>,
}

/// Its times are those of the host's `CLOCK_MONOTONIC`, so they line up with other tools' records.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Span {
    /// That of the phase or the step.
    pub name: String,
    /// When it began.
    pub start: Duration,
    /// When it ended.
    pub end: Duration,
}

/// What a monitor hands over: its steps, and a file of statistics for each vCPU.
#[derive(Default)]
pub struct Measurements {
    pub steps: Vec<Step>,
    pub statistics: Vec<OwnedFd>,
}

/// One moment, on the host's clock and in the monitor's ticks.
#[derive(Clone, Copy)]
pub struct Moment {
    time: Duration,
    ticks: u64,
}

impl Moment {
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default();
        Self { time, ticks: cinderbox_vmm::ticks() }
    }

    /// The time of `ticks`, between this moment and a `later` one.
    fn interpolate(self, later: Self, ticks: u64) -> Duration {
        let share = ticks.saturating_sub(self.ticks) as f64 / later.ticks.saturating_sub(self.ticks).max(1) as f64;
        self.time + (later.time - self.time).mul_f64(share.min(1.0))
    }
}

impl Trace {
    /// For `phases` that have just ended, and a monitor that was launched after `earlier`.
    pub(crate) fn new(earlier: Moment, phases: Phases, Measurements { steps, statistics }: Measurements) -> Self {
        let now = Moment::now();
        let mut counters = BTreeMap::new();
        for (name, count) in statistics.into_iter().filter_map(|file| read_counters(&file.into())).flatten() {
            let sum: &mut u64 = counters.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
        let Phases { prepare, monitor, guest, command } = phases;
        let began = now.time.saturating_sub(prepare + monitor + guest + command);
        let mut end = began;
        let phases = [("prepare", prepare), ("monitor", monitor), ("guest", guest), ("command", command)];
        let phases = phases.map(|(name, length)| {
            end += length;
            (name.into(), end)
        });
        let steps = steps.iter().map(|step| (one_line(&step.name), earlier.interpolate(now, step.ended)));
        Self { phases: chain(began, phases), steps: chain(began + prepare, steps), counters }
    }
}

/// Spans from `start` on, from their names and ends.
fn chain(mut start: Duration, ends: impl IntoIterator<Item = (String, Duration)>) -> Vec<Span> {
    let span = |(name, end): (String, Duration)| {
        let span = Span { name, start, end: end.max(start) };
        start = span.end;
        span
    };
    ends.into_iter().map(span).collect()
}

/// The cumulative counters in a file from `KVM_GET_STATS_FD`. Linux's `Documentation/virt/kvm/api.rst` has the layout.
fn read_counters(file: &File) -> Option<Vec<(String, u64)>> {
    const DESCRIPTOR_LEN: usize = 16;
    /// The bits for a statistic's type and unit, which are zero for a plain count that only grows.
    const TYPE_AND_UNIT: usize = 0xff;
    let mut bytes = vec![0; 32 << 10];
    let len = file.read_at(&mut bytes, 0).ok()?;
    let from = |offset: usize| bytes[..len].get(offset..);
    let word = |offset: usize| Some(u32::from_le_bytes(*from(offset)?.first_chunk()?) as usize);
    let (name_len, count, descriptors, data) = (word(4)?, word(8)?, word(16)?, word(20)?);
    let mut counters = Vec::new();
    for descriptor in (descriptors..).step_by(DESCRIPTOR_LEN + name_len).take(count) {
        if word(descriptor)? & TYPE_AND_UNIT == 0 {
            let name = std::ffi::CStr::from_bytes_until_nul(from(descriptor + DESCRIPTOR_LEN)?).ok()?;
            let value = u64::from_le_bytes(*from(data + word(descriptor + 8)?)?.first_chunk()?);
            counters.push((one_line(name.to_str().ok()?), value));
        }
    }
    Some(counters)
}
