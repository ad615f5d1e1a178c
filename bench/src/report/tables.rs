//! Markdown tables, padded so that they also read well in a terminal.

use crate::host::Clock;
use crate::results::{PHASES, Profile, Results, Row, Series, Target};
use crate::statistics::{Interval, MIN_SAMPLES, Verdict, median, percentile};

pub fn markdown(results: &Results) -> String {
    let host = &results.host;
    let mut blocks = vec![format!("{}\n{}\n", host.statement, host.summary())];
    blocks.extend(figures(results));
    blocks.extend(phases(&results.rows).map(|table| format!("Medians of whole runs, with times in ms:\n\n{table}")));
    blocks.extend(steps(&results.rows).map(|table| format!("Median steps of our monitor, in ms:\n\n{table}")));
    blocks.extend(boots(&results.rows).map(|table| format!("Median phases inside a booting guest, in ms:\n\n{table}")));
    let mut notes = results.notes.clone();
    if host.clock != Clock::Counted && results.rows.iter().any(|row| !row.targets.is_empty()) {
        notes.push("The targets are set for the counted clock, so they are not judged here.".into());
    }
    if results.rows.iter().any(|row| row.cinderbox.interval().is_none()) {
        notes.push(format!("A row with fewer than {MIN_SAMPLES} samples has no interval, and is not judged."));
    }
    blocks.extend((!notes.is_empty()).then(|| notes.iter().map(|note| format!("- {note}\n")).collect()));
    blocks.join("\n")
}

fn figures(results: &Results) -> Option<String> {
    let line = |row: &Row| {
        let mut cells = vec![row.id.clone(), format!("{} ({})", row.title, <&str>::from(row.unit))];
        cells.push(row.cinderbox.samples.len().to_string());
        for series in [&row.cinderbox, &row.firecracker] {
            cells.extend([decimal(series.median()), range(series.interval())]);
            cells.extend([90, 99].map(|rank| decimal(percentile(series.values(), rank))));
        }
        let baseline = row.baseline.as_ref().map(|baseline| format!(" of {}", baseline.id));
        cells.push(decimal(row.ratio()) + &baseline.unwrap_or_default());
        cells.push(range(row.ratio_interval()));
        let target = |&target: &Target| describe(row, target, results.verdict(row, target));
        cells.push(row.targets.iter().map(target).collect::<Vec<_>>().join("; "));
        cells
    };
    let header = "Row,What,n,p50,Interval,p90,p99,Firecracker p50,Interval,p90,p99,Ratio,Interval,Target";
    table(header.split(','), 2, results.rows.iter().map(line).collect())
}

fn describe(row: &Row, target: Target, verdict: Option<Verdict>) -> String {
    let limit = match target {
        Target::Ratio(limit) => format!("ratio ≤ {limit}"),
        Target::Value(limit) => format!("≤ {limit} {}", <&str>::from(row.unit)),
    };
    match verdict {
        Some(Verdict::Met) => limit + ": met",
        Some(Verdict::WithinNoise) => limit + ": within noise",
        Some(Verdict::Missed) => limit + ": **missed**",
        None => limit,
    }
}

fn phases(rows: &[Row]) -> Option<String> {
    let line = |row: &Row, side: &str, series: &Series| {
        let counter = |count: fn(&Profile) -> Option<u64>| whole(series.profiles.iter().filter_map(count));
        let mut cells = vec![row.id.clone(), side.into()];
        cells.extend(PHASES.map(|name| decimal(series.part(name))));
        cells.push(decimal(median(series.samples.iter().filter_map(|sample| sample.cpu_ms))));
        cells.extend([counter(|profile| profile.vm_exits), counter(|profile| profile.guest_page_faults)]);
        cells.push(whole(series.samples.iter().filter_map(|sample| sample.host_page_faults)));
        cells
    };
    let lines = rows.iter().flat_map(|row| {
        row.sides().filter(|(_, series)| !series.profiles.is_empty()).map(|(side, series)| line(row, side, series))
    });
    let counters = "Host CPU,VM exits,Guest faults,Host faults".split(',');
    table("Row,Monitor".split(',').chain(PHASES).chain(counters), 2, lines.collect())
}

fn steps(rows: &[Row]) -> Option<String> {
    let rows: Vec<&Row> = rows.iter().filter(|row| !row.cinderbox.profiles.is_empty()).collect();
    // A boot and a restore have different steps, so each new one goes after the one that it followed.
    let mut names: Vec<&str> = Vec::new();
    for row in &rows {
        let mut next = 0;
        for step in &row.cinderbox.profiles[0].steps {
            next = 1 + names.iter().position(|&name| name == step.name).unwrap_or_else(|| {
                names.insert(next, &step.name);
                next
            });
        }
    }
    let line = |&name: &&str| {
        [name.into()].into_iter().chain(rows.iter().map(|row| decimal(row.cinderbox.part(name)))).collect()
    };
    table(["Step"].into_iter().chain(rows.iter().map(|row| row.id.as_str())), 1, names.iter().map(line).collect())
}

fn boots(rows: &[Row]) -> Option<String> {
    let row = rows.iter().find(|row| !row.cinderbox.boots.is_empty())?;
    let line = |name: &String| {
        let time = |series: &Series| {
            decimal(median(series.boots.iter().flatten().filter(|part| part.name == *name).map(|part| part.ms)))
        };
        vec![name.clone(), time(&row.cinderbox), time(&row.firecracker)]
    };
    let lines = row.cinderbox.boots[0].iter().map(|part| line(&part.name)).collect();
    table("Phase,cinderbox,Firecracker".split(','), 1, lines)
}

/// The first `labels` columns are aligned left. Empty columns are left out, and so is a table with no lines.
fn table<'a>(header: impl Iterator<Item = &'a str>, labels: usize, lines: Vec<Vec<String>>) -> Option<String> {
    let mut text = vec![String::from("|"); lines.len() + 2];
    for (column, title) in header.enumerate().filter(|&(column, _)| lines.iter().any(|line| !line[column].is_empty())) {
        let mut cells = vec![title.to_owned()];
        cells.extend(lines.iter().map(|line| line[column].replace('|', "\\|")));
        let width = cells.iter().map(|cell| cell.chars().count()).fold(3, usize::max);
        cells.insert(1, "-".repeat(width - 1) + if column < labels { "-" } else { ":" });
        for (line, cell) in text.iter_mut().zip(cells) {
            *line += &if column < labels { format!(" {cell:<width$} |") } else { format!(" {cell:>width$} |") };
        }
    }
    (!lines.is_empty()).then(|| text.join("\n") + "\n")
}

fn decimal(value: Option<f64>) -> String {
    value.map(|value| format!("{value:.2}")).unwrap_or_default()
}

fn range(interval: Option<Interval>) -> String {
    interval.map(|Interval { low, high }| format!("{low:.2}–{high:.2}")).unwrap_or_default()
}

fn whole(counts: impl Iterator<Item = u64>) -> String {
    median(counts.map(|count| count as f64)).map(|count| count.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Host;

    fn report(clock: Clock) -> String {
        let row = Row::new("pipe", "a | b", [Series::of([5.5, 6.0, 6.0, 6.0, 6.5]), Series::of([10.0; 5])]);
        let row = row.target(Target::Ratio(0.5)).target(Target::Ratio(0.62)).target(Target::Value(7.0));
        markdown(&Results::new(Host { clock, ..Host::default() }, vec![row], Vec::new()))
    }

    #[test]
    fn targets_are_judged_on_the_counted_clock_alone() {
        let judged = "|  0.60 | 0.55–0.65 | ratio ≤ 0.5: **missed**; ratio ≤ 0.62: within noise; ≤ 7 ms: met |";
        assert!(report(Clock::Counted).contains(judged));
        assert!(report(Clock::Emulated).contains("|  0.60 | 0.55–0.65 | ratio ≤ 0.5; ratio ≤ 0.62; ≤ 7 ms |"));
    }

    #[test]
    fn a_bar_in_a_command_does_not_end_its_cell() {
        assert!(report(Clock::Hardware).contains("| a \\| b (ms) |"));
    }
}
