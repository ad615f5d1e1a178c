//! Markdown tables, padded so that they also read well in a terminal.

use crate::host::Clock;
use crate::results::{PHASES, Profile, Results, Row, Series, Target, median, percentile};

pub fn markdown(results: &Results) -> String {
    let host = &results.host;
    let mut blocks = vec![format!("{}\n{}\n", host.statement, host.summary())];
    blocks.extend(figures(results));
    blocks.extend(phases(&results.rows).map(|table| format!("Medians of whole runs, with times in ms:\n\n{table}")));
    blocks.extend(steps(&results.rows).map(|table| format!("Median steps of our monitor, in ms:\n\n{table}")));
    let mut notes = results.notes.clone();
    if host.clock != Clock::Counted && results.rows.iter().any(|row| !row.targets.is_empty()) {
        notes.push("The targets are set for the counted clock, so they are not judged here.".into());
    }
    blocks.extend((!notes.is_empty()).then(|| notes.iter().map(|note| format!("- {note}\n")).collect()));
    blocks.join("\n")
}

fn figures(results: &Results) -> Option<String> {
    let line = |row: &Row| {
        let mut cells = vec![row.id.clone(), format!("{} ({})", row.title, <&str>::from(row.unit))];
        cells.push(row.cinderbox.samples.len().to_string());
        for series in [&row.cinderbox, &row.firecracker] {
            cells.extend([50, 90, 99].map(|rank| decimal(percentile(series.values(), rank))));
        }
        let baseline = row.baseline.as_ref().map(|baseline| format!(" of {}", baseline.id));
        cells.push(decimal(row.ratio()) + &baseline.unwrap_or_default());
        let target = |&target: &Target| describe(row, target, results.host.clock == Clock::Counted);
        cells.push(row.targets.iter().map(target).collect::<Vec<_>>().join("; "));
        cells
    };
    let header = "Row,What,n,p50,p90,p99,Firecracker p50,p90,p99,Ratio,Target";
    table(header.split(','), 2, results.rows.iter().map(line).collect())
}

fn describe(row: &Row, target: Target, judged: bool) -> String {
    let limit = match target {
        Target::Ratio(limit) => format!("ratio ≤ {limit}"),
        Target::Value(limit) => format!("≤ {limit} {}", <&str>::from(row.unit)),
    };
    match row.meets(target).filter(|_| judged) {
        Some(true) => limit + ": met",
        Some(false) => limit + ": **missed**",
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

fn whole(counts: impl Iterator<Item = u64>) -> String {
    median(counts.map(|count| count as f64)).map(|count| count.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Host;

    fn report(clock: Clock) -> String {
        let mut results = Results::new(Host { clock, ..Host::describe("/".as_ref(), None) });
        let row = Row::new("pipe", "a | b", [Series::of([6.0]), Series::of([10.0])]);
        results.rows.push(row.target(Target::Ratio(0.5)).target(Target::Value(7.0)));
        markdown(&results)
    }

    #[test]
    fn targets_are_judged_on_the_counted_clock_alone() {
        assert!(report(Clock::Counted).contains("|  0.60 | ratio ≤ 0.5: **missed**; ≤ 7 ms: met |"));
        assert!(report(Clock::Emulated).contains("|  0.60 | ratio ≤ 0.5; ≤ 7 ms |"));
    }

    #[test]
    fn a_bar_in_a_command_does_not_end_its_cell() {
        assert!(report(Clock::Hardware).contains("| a \\| b (ms) |"));
    }
}
