//! The history of what each guest says that it uses. The guest may lie, and a restart of the server forgets it all.
//!
//! A sample wakes the guest. So they come ever more rarely while no client calls and the guest is idle.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cinderbox_sandbox::{Command, GuestUsage};

use super::error::{FleetError, Result};
use super::{Fleet, Slot};
use crate::running::RunningSandbox;
use crate::{lock, log};

/// In milliseconds, as all times here. The shortest is E2B's.
const SHORTEST_INTERVAL: i64 = 5000;
const LONGEST_INTERVAL: i64 = 60_000;
/// The kernel counts in hundredths of a second, so a share of less time than this would say little.
const SHORTEST_SPAN: i64 = 100;
/// For another sample to be done.
const LONGEST_WAIT: i64 = 4000;
const BUSY_PERCENT: f64 = 2.0;
const MAX_SAMPLES: usize = 1000;
const SCRIPT: &str = "head -n 1 /proc/stat; head -n 8 /proc/meminfo; stat -fc 'disk %S %b %f' /";

#[derive(Clone, Copy)]
pub struct Sample {
    pub time: i64,
    /// Since the sample before.
    pub cpu_percent: f64,
    pub usage: GuestUsage,
}

#[derive(Default)]
pub struct History {
    /// Locked only for a moment.
    state: Mutex<State>,
    /// Held while a sample is taken, which keeps them in order.
    turn: Mutex<()>,
    has_thread: AtomicBool,
}

#[derive(Default)]
struct State {
    samples: VecDeque<Sample>,
    tried_at: i64,
    busy_at: i64,
}

impl Slot {
    /// Oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        lock(&self.history.state).samples.iter().copied().collect()
    }

    /// Adds a sample of this moment, if it runs. A guest that does not answer is an error only if it has no history.
    pub fn sample_now(&self) -> Result<()> {
        let give_up_at = log::now() + LONGEST_WAIT;
        while self.history.turn.try_lock().is_err() {
            // Clients would otherwise queue up behind a hung guest.
            if log::now() >= give_up_at {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(SHORTEST_SPAN.unsigned_abs()));
        }
        let sampled =
            self.sample(|running| running.sandbox.guest_usage()?.map_or_else(|| measure_by_command(running), Ok));
        if lock(&self.history.state).samples.is_empty() { sampled } else { Ok(()) }
    }

    fn sample(&self, measure: impl Fn(&RunningSandbox) -> Result<GuestUsage>) -> Result<()> {
        let (_turn, History { state, .. }) = (lock(&self.history.turn), &self.history);
        let Some(running) = self.running() else { return Ok(()) };
        // Before a resume, the guest may have had another boot.
        let last = lock(state).samples.back().copied().filter(|last| last.time >= self.record().started_at);
        let (before, since) = match last {
            Some(last) => (last.usage, last.time),
            None => (measure(&running)?, log::now()),
        };
        let rest = (since + SHORTEST_SPAN - log::now()).clamp(0, SHORTEST_SPAN);
        std::thread::sleep(Duration::from_millis(rest.unsigned_abs()));
        let usage = measure(&running)?;
        lock(state).add(Sample { time: log::now(), cpu_percent: cpu_percent(&before, &usage), usage });
        Ok(())
    }
}

impl Fleet {
    /// It has a thread of its own, since a guest may not answer.
    pub(super) fn sample_if_due(self: &Arc<Self>, slot: &Arc<Slot>) {
        let (Some(running), History { state, has_thread, .. }) = (slot.running(), &slot.history) else { return };
        let is_due = lock(state).is_due(log::now(), slot.record().started_at, running.envd.last_call());
        if !is_due || has_thread.swap(true, Ordering::SeqCst) {
            return;
        }
        lock(state).tried_at = log::now();
        let slot = Arc::clone(slot);
        let spawned = self.spawn("sample", move |_| {
            // No command runs in a guest unless a client has asked.
            let too_old = || FleetError::Unsupported("sampling".into());
            let _ = slot.sample(|running| running.sandbox.guest_usage()?.ok_or_else(too_old));
            slot.history.has_thread.store(false, Ordering::SeqCst);
        });
        if spawned.is_err() {
            has_thread.store(false, Ordering::SeqCst);
        }
    }
}

impl State {
    /// An idle guest is left alone for as long as it had been idle at the last try.
    fn is_due(&self, now: i64, started_at: i64, last_call: i64) -> bool {
        let (last, active) = (self.tried_at.max(started_at), self.busy_at.max(started_at).max(last_call));
        now - last >= (last - active).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    /// It keeps one for each second, however often a client asks.
    fn add(&mut self, sample: Sample) {
        if self.samples.back().is_some_and(|last| last.time / 1000 == sample.time / 1000) {
            self.samples.pop_back();
        } else if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(sample);
        if sample.cpu_percent >= BUSY_PERCENT {
            self.busy_at = sample.time;
        }
    }
}

fn cpu_percent(before: &GuestUsage, after: &GuestUsage) -> f64 {
    let busy = after.busy_ticks.saturating_sub(before.busy_ticks) as f64;
    let idle = after.idle_ticks.saturating_sub(before.idle_ticks) as f64;
    100.0 * (busy / (busy + idle).max(1.0))
}

/// For an agent that is too old to measure.
fn measure_by_command(running: &RunningSandbox) -> Result<GuestUsage> {
    let mut command = Command::new(["sh", "-c", SCRIPT]);
    command.timeout = running.command_timeout.into_iter().chain([Duration::from_secs(20)]).min();
    // More than this fails the write, which ends the command.
    let mut output = [0; 4096];
    running.sandbox.exec(&command)?.wait(&mut &mut output[..], &mut std::io::sink());
    let lacking = || FleetError::Unsupported("measuring an old snapshot that lacks sh, head or stat".into());
    GuestUsage::parse(&String::from_utf8_lossy(&output)).ok_or_else(lacking)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(time: i64, cpu_percent: f64) -> Sample {
        Sample { time, cpu_percent, usage: GuestUsage::default() }
    }

    #[test]
    fn samples_thin_out_while_nothing_happens() {
        let (mut state, mut seconds) = (State::default(), Vec::new());
        for now in (0..=290).map(|second| second * 1000) {
            if state.is_due(now, 0, if now >= 210_000 { 210_000 } else { 0 }) {
                state.tried_at = now;
                state.add(sample(now, if now == 250_000 { 50.0 } else { 0.0 }));
                seconds.push(now / 1000);
            }
        }
        assert_eq!(seconds, [5, 10, 20, 40, 80, 140, 200, 210, 215, 220, 230, 250, 255, 260, 270, 290]);
    }

    #[test]
    fn a_history_has_the_newest_sample_of_each_of_its_last_seconds() {
        let mut state = State::default();
        (0..3000).for_each(|half| state.add(sample(half * 500, 0.0)));
        assert!(state.samples.iter().map(|it| it.time).eq((500..1500).map(|second| second * 1000 + 500)));
    }
}
