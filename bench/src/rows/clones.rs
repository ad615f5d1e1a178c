//! The rows on many sandboxes that are alive at once: their memory, their wake-ups, and the cost of one more.

use std::thread::sleep;
use std::time::Duration;

use cinderbox_sandbox::Result;
use rustix::process::Pid;

use super::guest::{Guest, TIME_TO_LIVE};
use crate::results::{Row, Series, Target, Unit, mebibytes, milliseconds};
use crate::session::{REST, Session};
use crate::workload::{MEMORY_MIB, Start, Workload, now};
use crate::{failure, family, host, ours};

const FEW: usize = 5;
const MANY: usize = 50;
/// So many clones make one sample of `MemAvailable`.
const BATCH: usize = 10;
/// For guests to finish what they deferred, and for the host to fold its counts of free pages.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const IDLE_SECONDS: usize = 10;
const IMPORTS: [&str; 3] = ["python3", "-c", "import argparse, asyncio, decimal, http.client, json, unittest"];

/// Each sample is a figure for one clone. Those that are not `fresh` are taken after the wake-ups have been counted.
#[derive(Default)]
struct Census {
    /// The processes of each clone, oldest first.
    clones: Vec<Vec<Pid>>,
    fresh_pss_mib: Series,
    fresh_unavailable_mib: Series,
    wake_ups: Series,
    later_wake_ups: Series,
    pss_mib: Series,
    unavailable_mib: Series,
}

/// The sides do not take turns here, since each needs the host's memory to itself.
pub fn after_true(session: &Session) -> Result<Vec<Row>> {
    session.sample(&session.entrants(&Workload::nothing()), 0, || Ok(()))?;
    let (mut guests, mut with_few) = (Vec::new(), Series::default());
    let mut ours = Census::take(session, |index| {
        guests.push(our_clone(session, index, &["true"])?);
        if guests.len() == FEW {
            with_few = one_more(session)?;
        }
        Ok(())
    })?;
    let with_many = one_more(session)?;
    ours.end(session, || drop(guests.pop()))?;

    let mut rows = memory_rows("", "idle clones", 0.7, ours, their_clones(session, &["true"])?);
    let few = Row::ours("alive-5", "`create` with 5 alive", with_few);
    let many = Row::ours("alive-50", "`create` with 50 alive", with_many).against(&few);
    rows.extend([few, many.target(Target::Ratio(1.3))]);
    Ok(rows)
}

pub fn after_imports(session: &Session) -> Result<Vec<Row>> {
    session.sample(&session.entrants(&Workload::nothing()), 0, || Ok(()))?;
    let mut guests = Vec::new();
    let mut ours = Census::take(session, |index| our_clone(session, index, &IMPORTS).map(|guest| guests.push(guest)))?;
    ours.end(session, || drop(guests.pop()))?;
    Ok(memory_rows("python-", "idle clones that have run Python", 0.5, ours, their_clones(session, &IMPORTS)?))
}

fn memory_rows(prefix: &str, clones: &str, ratio: f64, ours: Census, theirs: Census) -> Vec<Row> {
    let row = |id: &str, title: &str, unit, sides| Row::new(&format!("{prefix}{id}"), title, sides).unit(unit);
    let memory = |id, title, sides| row(id, title, Unit::Mebibytes, sides);
    let rate = |id, title, sides| row(id, title, Unit::PerSecond, sides).target(Target::Value(1.0));
    let title = format!("each of 50 {clones}, by PSS");
    vec![
        memory("pss", &title, [ours.pss_mib, theirs.pss_mib]).target(Target::Ratio(ratio)),
        memory("available", "the same, by MemAvailable", [ours.unavailable_mib, theirs.unavailable_mib])
            .target(Target::Ratio(ratio)),
        memory("pss-fresh", "each while they are new, by PSS", [ours.fresh_pss_mib, theirs.fresh_pss_mib]),
        memory(
            "available-fresh",
            "the same, by MemAvailable",
            [ours.fresh_unavailable_mib, theirs.fresh_unavailable_mib],
        ),
        rate("idle", "wake-ups of a new idle clone", [ours.wake_ups, theirs.wake_ups]),
        rate("idle-later", "the same, in the next 30 s", [ours.later_wake_ups, theirs.later_wake_ups]),
    ]
}

/// Returns the time that it took too.
fn create(session: &Session, name: &str) -> Result<(Guest, f64)> {
    let (memory, ttl) = (format!("{MEMORY_MIB}M"), TIME_TO_LIVE.as_secs().to_string());
    let ready = ours::command(&session.bench_store, &["create", "--memory", &memory, "--ttl", &ttl, "--name", name])?;
    sleep(REST);
    let finished = ready()?;
    Ok((Guest(session.bench_store.store.sandbox(name)?), milliseconds(finished.ended - finished.began)))
}

fn our_clone(session: &Session, index: usize, argv: &[&str]) -> Result<Guest> {
    let (guest, _) = create(session, &format!("clone-{index}"))?;
    guest.run(argv).map(|()| guest)
}

fn one_more(session: &Session) -> Result<Series> {
    let alive = session.family.children();
    let sample = |round| {
        session.step("one more, run", round, session.samples)?;
        let (guest, time) = create(session, "one-more")?;
        drop(guest);
        session.family.reap_except(&alive).map(|()| time)
    };
    (0..session.samples).map(sample).collect::<Result<Vec<_>>>().map(Series::of)
}

fn their_clones(session: &Session, argv: &[&str]) -> Result<Census> {
    let Some(firecracker) = &session.firecracker else { return Ok(Census::default()) };
    // The copies of its scratch disk are made first and removed last, so that they do not count.
    let mut machines = (0..MANY).map(|_| firecracker.vacant(&Start::Restored)).collect::<Result<Vec<_>>>()?;
    let workload = Workload::new(argv, 0);
    let mut census =
        Census::take(session, |index| firecracker.revive(&session.bench_store, &mut machines[index], &workload))?;
    let mut youngest_first = machines.iter_mut().rev();
    census.end(session, || {
        if let Some(machine) = youngest_first.next() {
            machine.kill_and_wait();
        }
    })?;
    Ok(census)
}

impl Census {
    /// Has `start` bring each clone to life, and measures them.
    fn take(session: &Session, mut start: impl FnMut(usize) -> Result<()>) -> Result<Self> {
        let (mut clones, mut unavailable_mib) = (Vec::<Vec<Pid>>::new(), Vec::new());
        let mut available = settled_memory();
        for index in 0..MANY {
            session.step("clone", index, MANY)?;
            let earlier = session.family.members();
            start(index)?;
            clones.push(session.family.members().into_iter().filter(|process| !earlier.contains(process)).collect());
            if clones.len().is_multiple_of(BATCH) {
                let before = std::mem::replace(&mut available, settled_memory());
                unavailable_mib.push((before - available) / BATCH as f64);
            }
        }
        let (fresh_pss_mib, youngest) = (pss_mib(&clones)?, &clones[MANY - BATCH..]);
        let (wake_ups, later_wake_ups) =
            (wake_ups(session, youngest, IDLE_SECONDS)?, wake_ups(session, youngest, 3 * IDLE_SECONDS)?);
        let pss_mib = pss_mib(&clones)?;
        // A dead clone would take no memory, and never wake.
        if clones.iter().any(|processes| !processes.iter().copied().any(family::runs_a_guest)) {
            return Err(failure("a clone ended while it was measured", ""));
        }
        Ok(Self {
            clones,
            fresh_pss_mib,
            fresh_unavailable_mib: Series::of(unavailable_mib),
            wake_ups,
            later_wake_ups,
            pss_mib,
            unavailable_mib: Series::default(),
        })
    }

    /// Has `end_youngest` end each clone. What the host gets back is what they took after their idleness.
    fn end(&mut self, session: &Session, mut end_youngest: impl FnMut()) -> Result<()> {
        let mut available = settled_memory();
        while self.clones.pop().is_some() {
            session.step("ending clone", MANY - self.clones.len() - 1, MANY)?;
            end_youngest();
            if self.clones.len().is_multiple_of(BATCH) {
                session.family.reap_except(&self.clones.concat())?;
                let before = std::mem::replace(&mut available, settled_memory());
                self.unavailable_mib.samples.push(((available - before) / BATCH as f64).into());
            }
        }
        Ok(())
    }
}

fn pss_mib(clones: &[Vec<Pid>]) -> Result<Series> {
    let of_clone = |processes: &Vec<Pid>| {
        processes.iter().copied().map(family::proportional_set_size).sum::<Result<u64>>().map(mebibytes)
    };
    clones.iter().map(of_clone).collect::<Result<Vec<_>>>().map(Series::of)
}

/// What the host has available, in MiB.
fn settled_memory() -> f64 {
    sleep(SETTLING_TIME);
    mebibytes(host::available_memory())
}

/// How often in a second the processes of each clone leave a CPU.
fn wake_ups(session: &Session, clones: &[Vec<Pid>], seconds: usize) -> Result<Series> {
    let switches = |processes: &Vec<Pid>| processes.iter().copied().map(family::context_switches).sum::<u64>();
    let (began, before) = (now(), clones.iter().map(switches).collect::<Vec<_>>());
    session.idle(seconds)?;
    let elapsed = (now() - began).as_secs_f64();
    let rate = |(processes, before)| switches(processes).saturating_sub(before) as f64 / elapsed;
    Ok(Series::of(clones.iter().zip(before).map(rate)))
}
