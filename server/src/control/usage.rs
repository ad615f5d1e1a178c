//! A sandbox's metrics, within the time range that the query names.

use hyper::Uri;
use serde_json::{Value, json};

use crate::fleet::{Sample, Slot};
use crate::http::{self, Failure, Result};
use crate::log;

pub fn samples(slot: &Slot, uri: &Uri) -> Result<Vec<Value>> {
    let (start, end) = (seconds(uri, "start")?.unwrap_or(0), seconds(uri, "end")?.unwrap_or(i64::MAX));
    if start > end {
        return Err(Failure::invalid("the start of the time range is after its end"));
    }
    let is_wanted = |time: i64| (start..=end).contains(&(time / 1000));
    if is_wanted(log::now()) {
        slot.sample_now()?;
    }
    let cpus = slot.record().machine.cpus;
    Ok(slot.samples().iter().filter(|sample| is_wanted(sample.time)).map(|sample| describe(sample, cpus)).collect())
}

fn seconds(uri: &Uri, name: &str) -> Result<Option<i64>> {
    let bad = || Failure::invalid(format!("{name} must be a whole number of seconds since 1970"));
    http::query(uri, name).map(|text| text.parse().ok().filter(|time| *time >= 0).ok_or_else(bad)).transpose()
}

fn describe(Sample { time, cpu_percent, usage }: &Sample, cpus: u8) -> Value {
    json!({
        "timestamp": log::timestamp(*time),
        "timestampUnix": time / 1000,
        "cpuCount": cpus,
        "cpuUsedPct": cpu_percent,
        "memTotal": usage.memory_total,
        "memUsed": usage.memory_total.saturating_sub(usage.memory_available),
        "memCache": usage.memory_cached,
        "diskTotal": usage.disk_total,
        "diskUsed": usage.disk_total.saturating_sub(usage.disk_free),
    })
}
