//! The rows on stopped sandboxes: waking one, and listing hundreds.

use std::thread::sleep;
use std::time::Duration;

use cinderbox_sandbox::{Result, SandboxState};

use super::guest::{Guest, TIME_TO_LIVE};
use crate::results::{Row, Series, Target, milliseconds};
use crate::session::{REST, Session, Side, WARM_UPS};
use crate::workload::{Finished, MEMORY_MIB, Workload};
use crate::{failure, ours};

const IDLE_STOP: Duration = Duration::from_secs(1);
const FEW: usize = 30;
const MANY: usize = 300;
/// One in so many sandboxes keeps running.
const RUNNING_EVERY: usize = 10;
/// How long `stats` sleeps between its two looks. Left in, it would hide how the rest grows.
const STATS_SLEEP: Duration = Duration::from_millis(250);

pub fn wake(session: &Session) -> Result<Vec<Row>> {
    let [restores, wakes] = wakes(session)?;
    session.family.reap_except(&[])?;
    let revivals = revivals(session)?;
    session.family.reap_except(&[])?;
    let [stops, starts] = stops_and_starts(session)?;
    let restore = Row::ours("wake-restore", "`run true`, in turns with the next row", restores);
    let wake = Row::ours("wake", "`exec NAME true` after an idle stop", wakes).against(&restore);
    let revival = Row::ours("wake-stopped", "the same after `stop`, with no supervisor", revivals).against(&restore);
    let start = Row::ours("start", "`start NAME`, and then `exec NAME true`", starts).against(&restore);
    Ok(vec![
        restore,
        wake.target(Target::Ratio(1.5)),
        revival.target(Target::Ratio(1.5)),
        Row::ours("stop", "`stop NAME` after such a command", stops),
        start,
    ])
}

/// The times of a restore, and of a command for which a sandbox has to wake.
fn wakes(session: &Session) -> Result<[Series; 2]> {
    let guest = Guest::stopping_after(session, IDLE_STOP)?;
    let (mut restores, mut wakes, rounds) = (Vec::new(), Vec::new(), WARM_UPS + session.samples);
    for round in 0..rounds {
        session.step("wake", round, rounds)?;
        wait_for_idle_stop(session, &guest)?;
        restores.push(session.time(session.prepare(Side::Ours, &Workload::nothing(), false)?)?.value);
        wakes.push(session.time(ours::command(&session.bench_store, &["exec", guest.name(), "true"])?)?.value);
    }
    Ok([restores, wakes].map(without_warm_ups))
}

/// Returns when only the supervisor is left. The watchdog ends a wait that is in vain.
fn wait_for_idle_stop(session: &Session, guest: &Guest) -> Result<()> {
    loop {
        sleep(REST);
        match guest.info().state {
            SandboxState::Stopped if session.family.members().len() <= 1 => return Ok(()),
            SandboxState::Stopped | SandboxState::Running => crate::family::check_interrupt()?,
            _ => return Err(failure("a sandbox ended instead of stopping", "")),
        }
    }
}

/// The times of a command that has to start a supervisor too, as after a restart of the host.
fn revivals(session: &Session) -> Result<Series> {
    let guest = Guest::stopping_after(session, TIME_TO_LIVE)?;
    let (mut times, rounds) = (Vec::new(), WARM_UPS + session.samples);
    for round in 0..rounds {
        session.step("wake after a stop", round, rounds)?;
        guest.stop()?;
        session.family.reap_except(&[])?;
        let exec = ours::command(&session.bench_store, &["exec", guest.name(), "true"])?;
        sleep(REST);
        // The session's own timer would wait for the new supervisor to end.
        times.push(exec().map(|finished| milliseconds(finished.ended - finished.began))?);
    }
    Ok(without_warm_ups(times))
}

fn stops_and_starts(session: &Session) -> Result<[Series; 2]> {
    let guest = Guest::restored(session, MEMORY_MIB)?;
    let command = |arguments: &[&str]| ours::command(&session.bench_store, arguments);
    let (mut stops, mut starts, rounds) = (Vec::new(), Vec::new(), WARM_UPS + session.samples);
    for round in 0..rounds {
        session.step("stop and start", round, rounds)?;
        stops.push(session.time(command(&["stop", guest.name()])?)?.value);
        session.family.reap_except(&[])?;
        let (start, exec) = (command(&["start", guest.name()])?, command(&["exec", guest.name(), "true"])?);
        sleep(REST);
        let (started, executed) = (start()?, exec()?);
        starts.push(milliseconds(executed.ended - started.began));
    }
    Ok([stops, starts].map(without_warm_ups))
}

fn without_warm_ups(times: Vec<f64>) -> Series {
    Series::of(times.into_iter().skip(WARM_UPS))
}

pub fn fleet(session: &Session) -> Result<Vec<Row>> {
    let mut guests = Vec::new();
    grow(session, &mut guests, FEW)?;
    let (ls_few, stats_few) = (list(session, &guests, &["ls"])?, list(session, &guests, &["stats", "--json"])?);
    grow(session, &mut guests, MANY)?;
    let (ls_many, stats_many) = (list(session, &guests, &["ls"])?, list(session, &guests, &["stats", "--json"])?);
    for (index, guest) in guests.into_iter().enumerate() {
        session.step("removing sandbox", index, MANY)?;
        let expected = if keeps_running(index) { SandboxState::Running } else { SandboxState::Stopped };
        if guest.info().state != expected {
            return Err(failure("a sandbox ended while it was measured", ""));
        }
    }

    let awake = |series: &Series| Series::of(series.values().map(|time| time - milliseconds(STATS_SLEEP)));
    let (work_few, work_many) = (awake(&stats_few), awake(&stats_many));
    if work_few.values().any(|time| time <= 0.0) {
        return Err(failure("`stats` no longer sleeps as long as the benchmark assumes", "please report this"));
    }
    let ls_few = Row::ours("ls-30", "`ls` with 30 sandboxes, of which 3 run", ls_few);
    let ls_many = Row::ours("ls-300", "`ls` with 300, of which 30 run", ls_many).against(&ls_few);
    let work_few = Row::ours("stats-30", "`stats --json` with 30, less its sleep of 250 ms", work_few);
    let work_many = Row::ours("stats-300", "the same with 300", work_many).against(&work_few);
    Ok(vec![
        ls_few,
        ls_many.target(Target::Ratio(10.0)),
        work_few,
        work_many.target(Target::Ratio(10.0)),
        Row::ours("stats-300-whole", "the same, with the sleep", stats_many),
    ])
}

fn keeps_running(index: usize) -> bool {
    index.is_multiple_of(RUNNING_EVERY)
}

fn grow(session: &Session, guests: &mut Vec<Guest>, count: usize) -> Result<()> {
    for index in guests.len()..count {
        session.step("sandbox", index, count)?;
        let earlier = session.family.children();
        let guest = Guest::restored(session, MEMORY_MIB)?;
        if !keeps_running(index) {
            guest.stop()?;
            session.family.reap_except(&earlier)?;
        }
        guests.push(guest);
    }
    // A new guest still has memory to give back, which would take the CPU from some samples.
    session.idle(30)
}

/// The times of a command that has to name all `guests`.
fn list(session: &Session, guests: &[Guest], arguments: &[&str]) -> Result<Series> {
    let (mut times, rounds) = (Vec::new(), WARM_UPS + session.samples);
    for round in 0..rounds {
        session.step(arguments[0], round, rounds)?;
        let ready = ours::listing(&session.bench_store, arguments)?;
        sleep(REST);
        let Finished { began, ended, output, .. } = ready()?;
        let output = String::from_utf8_lossy(&output);
        if let Some(missing) = guests.iter().find(|guest| !output.contains(guest.name())) {
            return Err(failure(format!("`{}` left out the sandbox {}", arguments[0], missing.name()), ""));
        }
        times.push(milliseconds(ended - began));
    }
    Ok(without_warm_ups(times))
}
