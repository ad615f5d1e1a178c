//! The rows on saving and forking.

use std::fs::File;

use cinderbox_sandbox::Result;
use cinderbox_sandbox::testing::bench;

use super::guest::Guest;
use super::runs::stopwatch;
use crate::firecracker::{self, Snapshot};
use crate::results::{Row, Series, Target, milliseconds};
use crate::session::{Session, Side};
use crate::workload::{MEMORY_MIB, Size, Start, Workload, words};
use crate::{Context, failure, ours};

const SAVED: &str = "saved";

/// Holds 32 MiB, and changes 64 pages of it each time that someone opens the first FIFO.
const SCATTER: &str = "
import random
random.seed(1)
memory = bytearray(b'x') * (32 << 20)
while True:
    open('/dev/shm/go').close()
    for _ in range(64):
        memory[random.randrange(len(memory))] ^= 1
    open('/dev/shm/done', 'w').close()
";

/// Each sample boots and warms a guest, and times its first durable snapshot until it runs again.
pub fn first(session: &Session) -> Result<Vec<Row>> {
    let (mut own, mut full, mut diff) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..session.few_samples() {
        session.step("guest", round, session.few_samples())?;
        let guest = Guest::create(session, MEMORY_MIB, true)?;
        bench::warm_up().try_for_each(|command| guest.exec(&command)?.output().map(drop))?;
        std::thread::sleep(bench::SETTLING_TIME);
        own.push(time_save(session, &guest)?);
        drop(guest);
        session.family.reap_except(&[])?;
        let Some(theirs) = &session.firecracker else { continue };
        for (kind, times) in [(Snapshot::Full, &mut full), (Snapshot::Diff, &mut diff)] {
            let machine = &mut theirs.warmed(&session.bench_store, Size::STANDARD)?;
            sync_store(session)?;
            times.push(stopwatch(|| firecracker::save(machine, kind).and_then(|()| firecracker::resume(machine)))?);
        }
    }
    let row = Row::new("snapshot", "first snapshot of a booted guest", [own.clone(), full].map(Series::of));
    let mut rows = vec![row.target(Target::Ratio(0.25))];
    if !diff.is_empty() {
        let row = Row::new("snapshot-diff", "the same, against its diff snapshot", [own, diff].map(Series::of));
        rows.push(row.target(Target::Ratio(0.8)));
    }
    Ok(rows)
}

pub fn small(session: &Session) -> Result<Vec<Row>> {
    let guests = [Guest::restored(session, MEMORY_MIB)?, Guest::restored(session, 2048)?];
    let mut times = [Vec::new(), Vec::new()];
    // The first round also saves what the restore changed, so it does not count.
    for round in 0..=session.samples {
        session.step("save", round, session.samples + 1)?;
        for (guest, times) in guests.iter().zip(&mut times) {
            change(guest, 1)?;
            times.push(time_save(session, guest)?);
        }
    }
    let [small, large] = times.map(|times| Series::of(times.into_iter().skip(1)));
    let small = Row::ours("save-256M", "save after 1 MiB of changes", small);
    let large = Row::ours("save-2G", "the same with 2 GiB of memory", large).against(&small);
    Ok(vec![small, large.target(Target::Ratio(1.3))])
}

pub fn fork(session: &Session) -> Result<Vec<Row>> {
    let guest = Guest::restored(session, MEMORY_MIB)?;
    time_save(session, &guest)?;
    // The parent's longest pause, and the time of the whole fork.
    let forks = |mib: usize, count: usize| -> Result<[Series; 2]> {
        let (mut pauses, mut times) = (Vec::new(), Vec::new());
        for round in 0..count {
            session.step("fork", round, count)?;
            change(&guest, mib)?;
            let (earlier, mut copies) = (session.family.children(), Vec::new());
            times.push(stopwatch(|| guest.fork(1).map(|forks| copies.extend(forks.into_iter().map(Guest))))?);
            drop(copies);
            session.family.reap_except(&earlier)?;
            let pause = guest.info().last_pause.ok_or_else(|| failure("a fork left no pause on record", ""))?;
            pauses.push(milliseconds(pause));
        }
        Ok([pauses, times].map(Series::of))
    };
    let ([small, _], [large, whole]) = (forks(1, session.samples)?, forks(64, session.few_samples())?);
    Ok(vec![
        Row::ours("fork-1M", "a fork's longest pause with 1 MiB changed", small).target(Target::Value(20.0)),
        Row::ours("fork-64M", "a fork's longest pause with 64 MiB changed", large).target(Target::Value(40.0)),
        Row::ours("fork-64M-whole", "all of that fork, until the copy runs", whole),
    ])
}

pub fn chain(session: &Session) -> Result<Vec<Row>> {
    const SAVES: usize = 100;
    let guest = Guest::restored(session, MEMORY_MIB)?;
    guest.run(&["sh", "-ec", "mkfifo /dev/shm/go /dev/shm/done; python3 -c \"$0\" >/dev/null 2>&1 &", SCATTER])?;
    for round in 0..SAVES {
        session.step("save", round, SAVES)?;
        guest.run(&["sh", "-ec", ": >/dev/shm/go; : </dev/shm/done"])?;
        match round + 1 {
            1 => guest.save("first")?,
            SAVES => guest.save("last")?,
            _ => guest.save(SAVED).and_then(|()| session.bench_store.store.remove_snapshot(SAVED))?,
        }
    }
    drop(guest);
    session.family.reap_except(&[])?;
    let workloads =
        ["first", "last"].map(|name| Workload { start: Start::With(words(&["--from", name])), ..Workload::nothing() });
    let mut all =
        session.sample(&workloads.each_ref().map(|workload| (Side::Ours, workload)), session.samples, || Ok(()))?;
    let first = Row::ours("chain-1", "restore after 1 save of scattered changes", all.remove(0));
    let last = Row::ours("chain-100", "restore after 100 such saves", all.remove(0)).against(&first);
    Ok(vec![first, last.target(Target::Ratio(1.3))])
}

fn time_save(session: &Session, guest: &Guest) -> Result<f64> {
    sync_store(session)?;
    let sample = session.time(ours::command(&session.bench_store, &["snapshot", "save", guest.name(), SAVED])?)?;
    session.bench_store.store.remove_snapshot(SAVED)?;
    Ok(sample.value)
}

/// Otherwise a save's `fsync` would also pay for what the samples before it wrote and removed.
fn sync_store(session: &Session) -> Result<()> {
    let folder = File::open(session.bench_store.folder());
    folder.and_then(|folder| Ok(rustix::fs::syncfs(folder)?)).to("sync the store")
}

/// Overwrites `mib` MiB of the guest's memory with bytes that it has not held before.
fn change(guest: &Guest, mib: usize) -> Result<()> {
    guest.run(&["dd", "if=/dev/urandom", "of=/dev/shm/one", "bs=1M", "count=1", "conv=notrunc", "status=none"])?;
    match mib - 1 {
        0 => Ok(()),
        more => guest.run(&["sh", "-ec", &format!("cat{} 1<>/dev/shm/more", " /dev/shm/one".repeat(more))]),
    }
}
