//! The rows on many sandboxes that are alive at once: their memory, their wake-ups, and the cost of one more.

use std::thread::sleep;
use std::time::Duration;

use cinderbox_sandbox::Result;
use rustix::process::Pid;

use super::guest::{Guest, TIME_TO_LIVE};
use crate::firecracker::Firecracker;
use crate::results::{Row, Series, Target, Unit, milliseconds};
use crate::session::{REST, Session};
use crate::workload::{MEMORY_MIB, Start, Workload, now};
use crate::{failure, family, host, ours};

const FEW: usize = 5;
const MANY: usize = 50;
/// So many clones make one sample of `MemAvailable`.
const BATCH: usize = 10;
const MIB: f64 = 1024.0 * 1024.0;
/// For guests to finish what they deferred, and for the host to fold its counts of free pages.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const IDLE_SECONDS: usize = 10;

/// Each sample is a figure for one clone.
#[derive(Default)]
struct Census {
    pss_mib: Series,
    unavailable_mib: Series,
    wake_ups: Series,
    later_wake_ups: Series,
}

/// The sides do not take turns here, since each needs the host's memory to itself.
pub fn measure(session: &Session) -> Result<Vec<Row>> {
    session.sample(&session.entrants(&Workload::nothing()), 0, || Ok(()))?;
    let (ours, [with_few, with_many]) = our_clones(session)?;
    session.family.reap_except(&[])?;
    let theirs = session.firecracker.as_ref().map(|it| their_clones(session, it)).transpose()?.unwrap_or_default();
    let pss = Row::new("pss", "each of 50 idle clones, by PSS", [ours.pss_mib, theirs.pss_mib]);
    let available = Row::new("available", "the same, by MemAvailable", [ours.unavailable_mib, theirs.unavailable_mib]);
    let idle = Row::new("idle", "wake-ups of a new idle clone", [ours.wake_ups, theirs.wake_ups]);
    let later = Row::new("idle-later", "the same, in the next 30 s", [ours.later_wake_ups, theirs.later_wake_ups]);
    let few = Row::ours("alive-5", "`create` with 5 alive", with_few);
    let many = Row::ours("alive-50", "`create` with 50 alive", with_many).against(&few);
    Ok(vec![
        pss.unit(Unit::Mebibytes).target(Target::Ratio(0.7)),
        available.unit(Unit::Mebibytes).target(Target::Ratio(0.7)),
        idle.unit(Unit::PerSecond).target(Target::Value(1.0)),
        later.unit(Unit::PerSecond).target(Target::Value(1.0)),
        few,
        many.target(Target::Ratio(1.3)),
    ])
}

fn our_clones(session: &Session) -> Result<(Census, [Series; 2])> {
    let (memory, ttl) = (format!("{MEMORY_MIB}M"), TIME_TO_LIVE.as_secs().to_string());
    let create = |name: &str| -> Result<(Guest, f64)> {
        let ready =
            ours::command(&session.bench_store, &["create", "--memory", &memory, "--ttl", &ttl, "--name", name])?;
        sleep(REST);
        let finished = ready()?;
        Ok((Guest(session.bench_store.store.sandbox(name)?), milliseconds(finished.ended - finished.began)))
    };
    let one_more = || -> Result<Series> {
        let alive = session.family.children();
        let sample = |round| {
            session.step("one more, run", round, session.samples)?;
            let (guest, time) = create("one-more")?;
            drop(guest);
            session.family.reap_except(&alive).map(|()| time)
        };
        (0..session.samples).map(sample).collect::<Result<Vec<_>>>().map(Series::of)
    };
    let (mut guests, mut with_few) = (Vec::new(), Series::default());
    let census = census(session, |index| {
        let (guest, _) = create(&format!("clone-{index}"))?;
        guest.run(&["true"])?;
        guests.push(guest);
        if guests.len() == FEW {
            with_few = one_more()?;
        }
        Ok(())
    })?;
    Ok((census, [with_few, one_more()?]))
}

fn their_clones(session: &Session, firecracker: &Firecracker) -> Result<Census> {
    // The copies of its scratch disk are made first, so that they do not count.
    let mut machines = (0..MANY).map(|_| firecracker.vacant(&Start::Restored)).collect::<Result<Vec<_>>>()?;
    census(session, |index| firecracker.revive(&session.bench_store, &mut machines[index]))
}

/// Has `start` bring each clone to life, and measures them.
fn census(session: &Session, mut start: impl FnMut(usize) -> Result<()>) -> Result<Census> {
    let (mut clones, mut unavailable_mib) = (Vec::<Vec<Pid>>::new(), Vec::new());
    let mut available = settled_memory();
    for index in 0..MANY {
        session.step("clone", index, MANY)?;
        let earlier = session.family.members();
        start(index)?;
        clones.push(session.family.members().into_iter().filter(|process| !earlier.contains(process)).collect());
        if clones.len().is_multiple_of(BATCH) {
            let before = std::mem::replace(&mut available, settled_memory());
            unavailable_mib.push((before as f64 - available as f64) / MIB / BATCH as f64);
        }
    }
    let pss_mib = |processes: &Vec<Pid>| {
        processes.iter().copied().map(family::proportional_set_size).sum::<Result<u64>>().map(|sum| sum as f64 / MIB)
    };
    let pss_mib = Series::of(clones.iter().map(pss_mib).collect::<Result<Vec<_>>>()?);
    let youngest = &clones[MANY - BATCH..];
    let (wake_ups, later_wake_ups) =
        (wake_ups(session, youngest, IDLE_SECONDS)?, wake_ups(session, youngest, 3 * IDLE_SECONDS)?);
    // A dead clone would take no memory, and never wake.
    if clones.iter().any(|processes| !processes.iter().copied().any(family::runs_a_guest)) {
        return Err(failure("a clone ended while it was measured", ""));
    }
    Ok(Census { pss_mib, unavailable_mib: Series::of(unavailable_mib), wake_ups, later_wake_ups })
}

fn settled_memory() -> u64 {
    sleep(SETTLING_TIME);
    host::available_memory()
}

/// How often in a second the processes of each clone leave a CPU.
fn wake_ups(session: &Session, clones: &[Vec<Pid>], seconds: usize) -> Result<Series> {
    let switches = |processes: &Vec<Pid>| processes.iter().copied().map(family::context_switches).sum::<u64>();
    let (began, before) = (now(), clones.iter().map(switches).collect::<Vec<_>>());
    for second in 0..seconds {
        session.step("idle, second", second, seconds)?;
        sleep(Duration::from_secs(1));
    }
    let elapsed = (now() - began).as_secs_f64();
    let rate = |(processes, before)| switches(processes).saturating_sub(before) as f64 / elapsed;
    Ok(Series::of(clones.iter().zip(before).map(rate)))
}
