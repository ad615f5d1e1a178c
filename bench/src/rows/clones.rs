//! The rows on many sandboxes that are alive at once: their memory, their wake-ups, and the cost of one more.

use std::thread::sleep;
use std::time::Duration;

use cinderbox_sandbox::Result;

use super::guest::{Guest, TIME_TO_LIVE};
use crate::firecracker::Firecracker;
use crate::results::{Row, Series, Target, Unit, milliseconds};
use crate::session::{REST, Session};
use crate::workload::{MEMORY_MIB, Workload, now};
use crate::{family, host, ours};

const FEW: usize = 5;
const MANY: usize = 50;
/// For guests to finish what they deferred, and for the host to fold its counts of free pages.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const IDLE_SECONDS: usize = 10;

/// Each figure is for one sandbox.
#[derive(Clone, Copy)]
struct Census {
    pss_mib: f64,
    unavailable_mib: f64,
    wake_ups: f64,
    later_wake_ups: f64,
}

/// The sides do not take turns here, since each needs the host's memory to itself.
pub fn measure(session: &Session) -> Result<Vec<Row>> {
    session.sample(&session.entrants(&Workload::nothing()), 0, || Ok(()))?;
    let (ours, [with_few, with_many]) = our_clones(session)?;
    session.family.reap_except(&[])?;
    let theirs = session.firecracker.as_ref().map(|it| their_clones(session, it)).transpose()?;
    let row = |id, title, figure: fn(Census) -> f64| {
        Row::new(id, title, [Some(ours), theirs].map(|census| Series::of(census.map(figure)))).unit(Unit::Mebibytes)
    };
    let few = Row::ours("alive-5", "`create` with 5 alive", with_few);
    let many = Row::ours("alive-50", "`create` with 50 alive", with_many).against(&few);
    Ok(vec![
        row("pss", "each of 50 idle clones, by PSS", |it| it.pss_mib).target(Target::Ratio(0.7)),
        row("available", "the same, by MemAvailable", |it| it.unavailable_mib).target(Target::Ratio(0.7)),
        row("idle", "wake-ups of a new idle clone", |it| it.wake_ups).unit(Unit::PerSecond).target(Target::Value(1.0)),
        row("idle-later", "the same, in the next 30 s", |it| it.later_wake_ups)
            .unit(Unit::PerSecond)
            .target(Target::Value(1.0)),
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
    let available = settled_memory();
    for index in 0..MANY {
        session.step("clone", index, MANY)?;
        let (guest, _) = create(&format!("clone-{index}"))?;
        guest.run(&["true"])?;
        guests.push(guest);
        if guests.len() == FEW {
            with_few = one_more()?;
        }
    }
    Ok((census(session, available)?, [with_few, one_more()?]))
}

fn their_clones(session: &Session, firecracker: &Firecracker) -> Result<Census> {
    // The copies of its scratch disk are made first, so that they do not count.
    let mut machines = (0..MANY).map(|_| firecracker.vacant()).collect::<Result<Vec<_>>>()?;
    let available = settled_memory();
    for (index, machine) in machines.iter_mut().enumerate() {
        session.step("Firecracker's clone", index, MANY)?;
        firecracker.revive(&session.bench_store, machine)?;
    }
    census(session, available)
}

fn settled_memory() -> u64 {
    sleep(SETTLING_TIME);
    host::available_memory()
}

/// Of all processes that the benchmark has running. The host had `available` bytes before they started.
fn census(session: &Session, available: u64) -> Result<Census> {
    let each_mib = |bytes: f64| bytes / f64::from(1 << 20) / MANY as f64;
    let unavailable_mib = each_mib(available as f64 - settled_memory() as f64);
    let processes = session.family.members();
    let pss = processes.iter().copied().map(family::proportional_set_size).sum::<Result<u64>>()?;
    let switches = || processes.iter().copied().map(family::context_switches).sum::<u64>();
    let rate = |seconds: usize| -> Result<f64> {
        let (began, before) = (now(), switches());
        for second in 0..seconds {
            session.step("idle, second", second, seconds)?;
            sleep(Duration::from_secs(1));
        }
        Ok(switches().saturating_sub(before) as f64 / (now() - began).as_secs_f64() / MANY as f64)
    };
    // A young kernel reseeds its generator every second, and then ever more rarely.
    let (wake_ups, later_wake_ups) = (rate(IDLE_SECONDS)?, rate(3 * IDLE_SECONDS)?);
    Ok(Census { pss_mib: each_mib(pss as f64), unavailable_mib, wake_ups, later_wake_ups })
}
