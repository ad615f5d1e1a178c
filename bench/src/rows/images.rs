//! The rows on making images, and on mounting one.

use std::fs::{self, File};
use std::io::{self, Read};

use cinderbox_sandbox::{ImageOptions, Result};

use super::guest::Guest;
use crate::results::{Row, Series, Target, Unit};
use crate::session::{Session, Side};
use crate::workload::{MEMORY_MIB, Size, Start, Workload, words};
use crate::{Context, ours};

const DOCKERFILE: &str = "FROM default\nRUN echo 1 >/first\nCOPY Dockerfile.copied /\nRUN echo 2 >/second\n";
const WRITE_FILES: &str = "
import os, sys
for index in range(int(sys.argv[1])):
    os.makedirs(f'/files/{index // 50}', exist_ok=True)
    open(f'/files/{index // 50}/{index}', 'w').write(f'{index:2048}')
";

pub fn build(session: &Session) -> Result<Vec<Row>> {
    let context = session.bench_store.folder().join("context");
    let log = session.bench_store.folder().join("build.jsonl");
    fs::create_dir_all(&context)
        .and_then(|()| fs::write(context.join("Dockerfile.copied"), ""))
        .to("write a context")?;
    let (context_word, log_word) = (context.to_string_lossy(), log.to_string_lossy());
    // Its time, and how many guests the audit log has seen start.
    let build = |last_line: usize| -> Result<(f64, f64)> {
        let text = format!("{DOCKERFILE}RUN echo {last_line} >/last\n");
        fs::write(context.join("Dockerfile"), text).and_then(|()| fs::write(&log, "")).to("write a Dockerfile")?;
        let arguments = ["build", "-t", "built", "--audit", &log_word, &context_word];
        let sample = session.time(ours::command(&session.bench_store, &arguments)?)?;
        let events = fs::read_to_string(&log).to("read an audit log")?;
        let is_start =
            |line: &&str| serde_json::from_str::<serde_json::Value>(line).is_ok_and(|it| it["event"] == "start");
        Ok((sample.value, events.lines().filter(is_start).count() as f64))
    };
    build(0)?;
    let (mut changed, mut unchanged) = (Vec::new(), Vec::new());
    for round in 0..session.few_samples() {
        session.step("build", round, session.few_samples())?;
        changed.push(build(round + 1)?);
        unchanged.push(build(round + 1)?);
    }
    session.bench_store.store.remove_image("built")?;
    let rows = |id: &str, title: &str, samples: Vec<(f64, f64)>, most_guests| {
        let (times, guests): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
        let guests = Row::ours(&format!("{id}-guests"), "the guests that it starts", Series::of(guests));
        [Row::ours(id, title, Series::of(times)), guests.unit(Unit::Count).target(Target::Value(most_guests))]
    };
    let unchanged = rows("rebuild", "an unchanged build of four steps", unchanged, 0.0);
    Ok(unchanged.into_iter().chain(rows("rebuild-last", "the same with a new last line", changed, 1.0)).collect())
}

pub fn commit(session: &Session) -> Result<Vec<Row>> {
    let measure = |files: usize| -> Result<Series> {
        let mut series = Series::default();
        for round in 0..session.few_samples() {
            session.step("commit", round, session.few_samples())?;
            // A second commit of one sandbox would have less to save.
            let guest = Guest::restored(session, MEMORY_MIB)?;
            guest.run(&["python3", "-c", WRITE_FILES, &files.to_string()])?;
            series.samples.push(session.time(ours::command(&session.bench_store, &["commit", guest.name(), "kept"])?)?);
            drop(guest);
            session.bench_store.store.remove_image("kept")?;
            session.family.reap_except(&[])?;
        }
        Ok(series)
    };
    let small = Row::ours("commit-1k", "commit of 1,000 new files", measure(1000)?);
    let large = Row::ours("commit-10k", "commit of 10,000", measure(10_000)?).against(&small);
    Ok(vec![small, large.target(Target::Ratio(10.0))])
}

pub fn mount(session: &Session) -> Result<Vec<Row>> {
    let (store, folder) = (&session.bench_store.store, session.bench_store.folder().join("data"));
    // Most of it is a hole, which spares the host's memory. The guest's disk is as large all the same.
    let write = || {
        fs::create_dir_all(&folder)?;
        io::copy(&mut io::repeat(1).take(1 << 20), &mut File::create(folder.join("set"))?)?;
        File::options().write(true).open(folder.join("set"))?.set_len(1 << 30)
    };
    write().to("write a data set")?;
    store.import_image(&folder, "data", &ImageOptions::default())?;
    let options = [Size::STANDARD.options(), words(&["--mount", "data:/data"])].concat();
    let (plain, mounted) = (Workload::nothing(), Workload { start: Start::With(options), ..Workload::nothing() });
    let all = session.sample(&[(Side::Ours, &plain), (Side::Ours, &mounted)], session.samples, || Ok(()))?;
    store.remove_image("data")?;
    let added = Row::ours("mount", "what a 1 GiB mount adds to a restore", all[1].minus(&all[0]));
    Ok(vec![added.target(Target::Value(1.5))])
}
