//! A sandbox's metrics: one sample, taken when it is asked for. The guest reports it, and so may lie.

use std::time::Duration;

use cinderbox_sandbox::Command;
use hyper::StatusCode;
use serde_json::{Value, json};

use crate::fleet::{FleetError, Slot};
use crate::http::{Failure, Result};
use crate::log;

const SCRIPT: &str =
    "head -n 1 /proc/stat; sleep 0.1; head -n 1 /proc/stat; head -n 8 /proc/meminfo; stat -fc 'disk %S %b %f' /";

pub fn samples(slot: &Slot) -> Result<Vec<Value>> {
    let Some(running) = slot.running() else { return Ok(Vec::new()) };
    let mut command = Command::new(["sh", "-c", SCRIPT]);
    command.timeout = running.command_timeout.into_iter().chain([Duration::from_secs(20)]).min();
    // More than this fails the write, which ends the command.
    let mut output = [0; 4096];
    running.sandbox.exec(&command).map_err(FleetError::from)?.wait(&mut &mut output[..], &mut std::io::sink());
    let sample = sample(&String::from_utf8_lossy(&output), slot.record().machine.cpus);
    let message = "metrics are not supported in this image, which needs sh, head, sleep and stat for them";
    sample.map(|sample| vec![sample]).ok_or_else(|| Failure::new(StatusCode::NOT_IMPLEMENTED, message))
}

fn sample(text: &str, cpus: u8) -> Option<Value> {
    let rows = |label: &'static str| {
        let numbers = |rest: &str| rest.split_whitespace().map_while(|word| word.parse().ok()).collect::<Vec<u64>>();
        text.lines().filter_map(move |line| line.strip_prefix(label).map(numbers))
    };
    let memory = |label| rows(label).next()?.first()?.checked_mul(1024);
    // The first eight columns are all the time there is, and the fourth and fifth of them are idle.
    let sum = |ticks: &[u64]| ticks.iter().map(|&ticks| ticks as f64).sum::<f64>();
    let mut ticks = rows("cpu ").filter_map(|row| Some((sum(row.get(..8)?), sum(row.get(3..5)?))));
    let (before, after) = (ticks.next()?, ticks.next()?);
    let (all, idle) = (after.0 - before.0, after.1 - before.1);
    let [block, blocks, free] = rows("disk ").next()?[..] else { return None };
    let now = log::now();
    Some(json!({
        "timestamp": log::timestamp(now),
        "timestampUnix": now / 1000,
        "cpuCount": cpus,
        "cpuUsedPct": (100.0 * (all - idle) / all.max(1.0)).clamp(0.0, 100.0),
        "memTotal": memory("MemTotal:")?,
        "memUsed": memory("MemTotal:")?.saturating_sub(memory("MemAvailable:")?),
        "memCache": memory("Cached:")?,
        "diskTotal": blocks.checked_mul(block)?,
        "diskUsed": blocks.saturating_sub(free).checked_mul(block)?,
    }))
}
