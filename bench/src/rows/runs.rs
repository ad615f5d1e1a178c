//! The rows that time a command, from the start of a process to its result.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Barrier;

use cinderbox_sandbox::{Command, Result};
use rustix::fs::Advice;

use super::guest::Guest;
use crate::results::{Row, Series, Target, milliseconds};
use crate::session::{Session, Side, WARM_UPS};
use crate::workload::{Input, MEMORY_MIB, PYTHON, Ready, Size, Start, Workload, now, words};
use crate::{Context, host, ours};

pub fn restore(session: &Session) -> Result<Vec<Row>> {
    let sides = session.compare(&Workload::nothing(), session.samples)?;
    let cpu = sides.each_ref().map(|series| Series::of(series.samples.iter().filter_map(|sample| sample.cpu_ms)));
    let (jail, vcpu) = (sides[0].of_steps("jail"), sides[0].of_steps("create the vCPUs"));
    Ok(vec![
        Row::new("restore", "restore to the exit of `true`", sides).target(Target::Ratio(0.5)),
        Row::new("cpu", "host CPU for its whole life", cpu).target(Target::Ratio(0.7)),
        Row::ours("jail", "the jail's part of it", jail).target(Target::Value(1.5)),
        Row::ours("vcpu", "creating the vCPU, in a restore", vcpu).target(Target::Value(1.0)),
    ])
}

pub fn python(session: &Session) -> Result<Vec<Row>> {
    let restored = session.compare(&Workload::python(), session.samples)?;
    let running = in_running_guests(session, &PYTHON)?;
    let extra = [0, 1].map(|side| restored[side].minus(&running[side]));
    Ok(vec![
        Row::new("python", "restore to the exit of `python3 -c 'print(1)'`", restored),
        Row::new("python-running", "Python in a running guest", running),
        Row::new("python-extra", "the restored Python, less that", extra).target(Target::Ratio(0.5)),
    ])
}

/// The time of `argv` in a guest that has run it before. Neither side starts a process on the host for it.
fn in_running_guests(session: &Session, argv: &[&str]) -> Result<[Series; 2]> {
    let (bench_store, ours) = (&session.bench_store, Guest::restored(session, MEMORY_MIB)?);
    let mut theirs = None;
    if let Some(firecracker) = &session.firecracker {
        firecracker.revive(bench_store, theirs.insert(firecracker.vacant(&Start::Restored)?), &Workload::nothing())?;
    }
    let (mut times, rounds) = ([Vec::new(), Vec::new()], WARM_UPS + session.samples);
    for round in 0..rounds {
        session.step("in a running guest, run", round, rounds)?;
        times[0].push(stopwatch(|| ours.run(argv))?);
        if let Some(machine) = &theirs {
            let run = || bench_store.start(machine.connect_to_agent()?, false, &Command::new(argv))?.output();
            times[1].push(stopwatch(|| match run()?.report.status {
                0 => Ok(()),
                status => Err(machine.explain(format_args!("{} ended with status {status}", argv[0]))),
            })?);
        }
    }
    Ok(times.map(|times| Series::of(times.into_iter().skip(WARM_UPS))))
}

/// Times `work`, after a rest in which the guests finish with the last command.
pub fn stopwatch(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    std::thread::sleep(crate::session::REST);
    let began = now();
    work().map(|()| milliseconds(now() - began))
}

/// A program that no template has run.
pub fn git(session: &Session) -> Result<Vec<Row>> {
    let sides = session.compare(&Workload::any_output(&["git", "--version"]), session.samples)?;
    Ok(vec![Row::new("git", "restore to the exit of `git --version`", sides).target(Target::Ratio(0.6))])
}

pub fn imports(session: &Session) -> Result<Vec<Row>> {
    let sides =
        session.compare(&Workload::new(&["python3", "-c", "import json, re, subprocess"], 0), session.samples)?;
    Ok(vec![Row::new("imports", "`python3 -c 'import json, re, subprocess'`", sides).target(Target::Ratio(0.7))])
}

pub fn large(session: &Session) -> Result<Vec<Row>> {
    if let Some(firecracker) = &session.firecracker {
        firecracker.keep(firecracker.template(&session.bench_store, Size::LARGE)?, &Start::Large)?;
    }
    let sides = session.compare(&Workload { start: Start::Large, ..Workload::nothing() }, session.samples)?;
    let row = Row::new("large", "`true` with 2 vCPUs and 2 GiB", sides);
    Ok(vec![row.target(Target::Ratio(0.6)).target(Target::Value(10.0))])
}

fn dd(operands: &[&str], output: usize) -> Workload {
    Workload::new(&[&["dd", "bs=1M", "status=none"], operands].concat(), output)
}

pub fn dd_from_stdin() -> Workload {
    Workload { input: Some(Input::filler(64)), ..dd(&["of=/dev/null"], 0) }
}

pub fn transfer(session: &Session, id: &str) -> Result<Vec<Row>> {
    let (title, workload) = match id {
        "stdout" => ("64 MiB through stdout", dd(&["if=/dev/zero", "count=64"], 64 << 20)),
        "stdin" => ("64 MiB through stdin", dd_from_stdin()),
        "image" => ("64 MiB read from the image", dd(&["if=/dev/vda", "of=/dev/null", "count=64"], 0)),
        _ => ("64 MiB written to scratch", dd(&["if=/dev/zero", "of=/written", "count=64", "conv=fsync"], 0)),
    };
    Ok(vec![Row::new(id, title, session.compare(&workload, session.few_samples())?).target(Target::Ratio(0.8))])
}

pub fn sweep(session: &Session) -> Result<Vec<Row>> {
    let shapes = [("256M", "1"), ("1G", "1"), ("4G", "1"), ("256M", "2"), ("256M", "4")];
    let workloads = shapes.map(|(memory, cpus)| Workload {
        start: Start::With(words(&["--memory", memory, "--cpus", cpus])),
        ..Workload::nothing()
    });
    let all =
        session.sample(&workloads.each_ref().map(|workload| (Side::Ours, workload)), session.samples, || Ok(()))?;
    let mut rows = Vec::new();
    for ((memory, cpus), series) in shapes.into_iter().zip(all) {
        let title = format!("restore with `--memory {memory} --cpus {cpus}`");
        let row = Row::ours(&format!("sweep-{memory}-{cpus}"), &title, series);
        rows.push(match rows.first() {
            Some(first) if memory == "4G" => row.against(first).target(Target::Ratio(1.3)),
            Some(first) => row.against(first),
            None => row,
        });
    }
    Ok(rows)
}

pub fn burst(session: &Session) -> Result<Vec<Row>> {
    let (workload, count) = (Workload::nothing(), session.few_samples());
    let entrants = session.entrants(&workload);
    session.sample(&entrants, 0, || Ok(()))?;
    let (mut whole, mut each) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    for round in 0..count {
        for (index, &(side, workload)) in entrants.iter().enumerate() {
            session.step("burst", round, count)?;
            let runs = (0..session.burst).map(|_| session.prepare(side, workload, false)).collect::<Result<_>>()?;
            let times = all_at_once(runs)?;
            session.family.reap_except(&[])?;
            whole[index].push(times.iter().copied().fold(0.0, f64::max));
            each[index].extend(times);
        }
    }
    let title = format!("{} restores at once, to the last exit", session.burst);
    Ok(vec![
        Row::new("burst", &title, whole.map(Series::of)),
        Row::new("burst-each", "the same, to each exit", each.map(Series::of)),
    ])
}

/// For each run, the time from the first start to its own end.
fn all_at_once(runs: Vec<Ready<'_>>) -> Result<Vec<f64>> {
    let gate = &Barrier::new(runs.len());
    let finished = std::thread::scope(|scope| {
        let start = |run| {
            scope.spawn(move || {
                let run: Ready<'_> = run;
                gate.wait();
                run()
            })
        };
        let threads: Vec<_> = runs.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect::<Result<Vec<_>>>()
    })?;
    let began = finished.iter().map(|run| run.began).min().unwrap_or_default();
    Ok(finished.iter().map(|run| milliseconds(run.ended - began)).collect())
}

pub fn evicted(session: &Session, notes: &mut Vec<String>) -> Result<Vec<Row>> {
    if host::is_in_memory(session.bench_store.store.root()) {
        notes.push("evicted: not measured, since a store in memory has nothing to evict.".into());
        return Ok(Vec::new());
    }
    let theirs = session.firecracker.as_ref().map(|it| it.snapshot(&Start::Restored));
    let folders = || [&session.bench_store.templates].into_iter().chain(&theirs);
    let evict_all = || folders().try_for_each(|folder| evict(folder)).to("evict a snapshot from the page cache");
    let workload = Workload::nothing();
    let mut all = session.sample(&session.entrants(&workload), session.samples, evict_all)?.into_iter();
    let sides = std::array::from_fn(|_| all.next().unwrap_or_default());
    Ok(vec![Row::new("evicted", "restore of a snapshot that is not in the page cache", sides)])
}

/// Drops the files under `path` from the page cache. The image stays, as do the kernel and the binaries.
fn evict(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    if path.is_file() && !path.ends_with("image") {
        let file = File::open(path)?;
        file.sync_all()?;
        rustix::fs::fadvise(&file, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

pub fn exec(session: &Session) -> Result<Vec<Row>> {
    let guest = Guest::restored(session, MEMORY_MIB)?;
    guest.run(&["true"])?;
    let sample = |round| {
        session.step("run", round, session.samples)?;
        Ok(session.time(ours::command(&session.bench_store, &["exec", guest.name(), "true"])?)?.value)
    };
    let times = (0..session.samples).map(sample).collect::<Result<Vec<_>>>()?;
    Ok(vec![Row::ours("exec", "`exec NAME true`", Series::of(times)).target(Target::Value(3.0))])
}

pub fn own(session: &Session) -> Result<Vec<Row>> {
    let (options, nothing) = (&session.run_options[..], words(&["true"]));
    let argv = if session.argv.is_empty() { &nothing[..] } else { &session.argv[..] };
    // Firecracker can join in only on the standard machine.
    let start = if options.is_empty() { Start::Restored } else { Start::Own(options.into()) };
    let sides = session.compare(&Workload { argv: argv.into(), start, ..Workload::default() }, session.samples)?;
    let line = [options, &words(&["--"]), argv].concat().join(" ".as_ref());
    let title = cinderbox_sandbox::printable(line.as_encoded_bytes()).replace(['\n', '\t'], " ");
    Ok(vec![Row::new("own", &format!("`run {title}`"), sides)])
}
