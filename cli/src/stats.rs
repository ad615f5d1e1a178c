//! `cinderbox stats`.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use cinderbox_sandbox::{Result, SandboxState, Stats, Store};
use clap::Args;
use serde::Serialize;

use crate::arguments::Format;
use crate::sandboxes::state_name;
use crate::{output, terminal};

/// The present use of CPU is that between two looks.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Arguments {
    /// The sandboxes to show [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Print once, even on a terminal
    #[arg(long)]
    no_stream: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    stats: Stats,
    /// Of one CPU of the host.
    cpu_percent: f64,
}

/// Each sandbox's CPU time at the last look, and when that was.
#[derive(Default)]
struct Sampler(HashMap<String, (Duration, Instant)>);

pub fn run(Arguments { names, no_stream, format }: &Arguments) -> Result<()> {
    let (store, mut sampler) = (Store::open()?, Sampler::default());
    let mut rows = sampler.look(&store, names)?;
    if rows.iter().any(|row| row.stats.state == SandboxState::Running) {
        std::thread::sleep(FIRST_INTERVAL);
        rows = sampler.look(&store, names)?;
    }
    if format.json {
        return output::print_json(&rows);
    } else if *no_stream || !io::stdout().is_terminal() {
        return print(&rows);
    }
    loop {
        // Those that do not fit the screen are the least busy.
        let room = usize::from(terminal::size().rows).saturating_sub(3).max(1);
        if rows.len() > room {
            rows.sort_by(|a, b| {
                b.cpu_percent.total_cmp(&a.cpu_percent).then(b.stats.memory_bytes.cmp(&a.stats.memory_bytes))
            });
        }
        output::print(CLEAR_SCREEN)?;
        print(&rows[..room.min(rows.len())])?;
        if rows.len() > room {
            output::print(format_args!("and {} more", rows.len() - room))?;
        }
        std::thread::sleep(INTERVAL);
        rows = sampler.look(&store, names)?;
    }
}

impl Sampler {
    fn look(&mut self, store: &Store, names: &[String]) -> Result<Vec<Row>> {
        let sandboxes = match names {
            [] => store.sandboxes()?,
            names => names.iter().map(|name| store.sandbox(name)).collect::<Result<_>>()?,
        };
        let earlier = std::mem::take(&mut self.0);
        let row = |stats: Stats| {
            let share =
                |(cpu, time): &(Duration, Instant)| stats.cpu.saturating_sub(*cpu).div_duration_f64(time.elapsed());
            let cpu_percent = (earlier.get(&stats.name).map_or(0.0, share) * 1000.0).round() / 10.0;
            self.0.insert(stats.name.clone(), (stats.cpu, Instant::now()));
            Row { stats, cpu_percent }
        };
        Ok(sandboxes.iter().map(|sandbox| sandbox.stats()).map(row).collect())
    }
}

fn print(rows: &[Row]) -> Result<()> {
    let cells = rows.iter().map(|Row { stats, cpu_percent }| {
        let sizes =
            [stats.memory_bytes, stats.private_memory_bytes, stats.disk_bytes, stats.sent_bytes, stats.received_bytes];
        let [memory, private, disk, sent, received] = sizes.map(rounded);
        let (cpu, time) = (format!("{cpu_percent:.1}%"), format!("{:.2}s", stats.cpu.as_secs_f64()));
        [stats.name.clone(), state_name(stats.state).into(), cpu, time, memory, private, disk, sent, received]
    });
    output::print_table(["NAME", "STATE", "CPU", "TIME", "MEMORY", "PRIVATE", "DISK", "SENT", "RECEIVED"], cells)
}

fn rounded(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) {
        0 => bytes.to_string(),
        unit => format!(
            "{:.1}{}",
            bytes as f64 / f64::from(1024).powf(unit.into()),
            ["K", "M", "G", "T"][unit as usize - 1]
        ),
    }
}
