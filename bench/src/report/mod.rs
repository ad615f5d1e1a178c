//! The results in the forms that people and programs read.

mod plot;
mod tables;

use std::path::Path;

use cinderbox_sandbox::Result;
use serde_json::{Value, json};

pub use self::tables::markdown;
use crate::Context;
use crate::results::{Results, Row};

pub fn write_files(results: &Results, folder: &Path) -> Result<()> {
    let mut json = serde_json::to_value(results).expect("results are plain data");
    for (index, row) in results.rows.iter().enumerate() {
        json["rows"][index]["summary"] = summary(results, row);
    }
    let files = [
        ("bench.md", markdown(results)),
        ("bench.json", format!("{json:#}\n")),
        ("samples.csv", samples(results, &json["host"]["clock"])),
        ("host.csv", host(&json["host"])),
        ("bench.svg", plot::svg(results)),
    ];
    files.into_iter().try_for_each(|(name, text)| {
        let path = folder.join(name);
        std::fs::write(&path, text).to(&format!("write {}", path.display()))
    })
}

/// What the table says of `row`, so that a program need not work it out from the samples.
fn summary(results: &Results, row: &Row) -> Value {
    json!({
        "cinderbox": {"median": row.cinderbox.median(), "interval": row.cinderbox.interval()},
        "firecracker": {"median": row.firecracker.median(), "interval": row.firecracker.interval()},
        "ratio": {"median": row.ratio(), "interval": row.ratio_interval()},
        "verdicts": row.targets.iter().map(|&target| results.verdict(row, target)).collect::<Vec<_>>(),
    })
}

/// One measurement to a line. Each names the clock, so that no extract can pass for a hardware figure.
fn samples(results: &Results, clock: &Value) -> String {
    let (mut text, clock) = (String::from("clock,row,monitor,run,measure,unit,value\n"), clock.as_str().unwrap_or(""));
    for row in &results.rows {
        for (side, series) in row.sides() {
            let mut line = |run: &str, measure: &str, unit: &str, value: Option<f64>| {
                let cells = [clock, &row.id, side, run, measure, unit].map(cell).join(",");
                text.extend(value.map(|value| format!("{cells},{value}\n")));
            };
            let count = |count: Option<u64>| count.map(|count| count as f64);
            for (index, sample) in series.samples.iter().enumerate() {
                let run = format!("sample-{index}");
                line(&run, "value", row.unit.into(), Some(sample.value));
                line(&run, "cpu", "ms", sample.cpu_ms);
                line(&run, "host_page_faults", "count", count(sample.host_page_faults));
            }
            for (index, profile) in series.profiles.iter().enumerate() {
                let run = format!("profile-{index}");
                line(&run, "vm_exits", "count", count(profile.vm_exits));
                line(&run, "guest_page_faults", "count", count(profile.guest_page_faults));
                for (kind, parts) in [("phase", &profile.phases), ("step", &profile.steps)] {
                    parts.iter().for_each(|part| line(&run, &format!("{kind} {}", part.name), "ms", Some(part.ms)));
                }
            }
            for (index, phases) in series.boots.iter().enumerate() {
                let run = format!("boot-{index}");
                phases.iter().for_each(|part| line(&run, &format!("boot {}", part.name), "ms", Some(part.ms)));
            }
        }
    }
    text
}

fn host(host: &Value) -> String {
    let mut text = String::from("property,value\n");
    let mut line = |name: &str, value: &Value| {
        text += &format!("{name},{}\n", value.as_str().map_or_else(|| value.to_string(), cell));
    };
    for (name, value) in host.as_object().into_iter().flatten() {
        match value {
            Value::Null => {}
            Value::Object(parts) => parts.iter().for_each(|(part, value)| line(&format!("{name}.{part}"), value)),
            _ => line(name, value),
        }
    }
    text
}

fn cell(text: &str) -> String {
    if text.contains([',', '"', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.into() }
}
