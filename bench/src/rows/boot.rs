//! The row on a cold boot, and the phases of the guest's part in it.

use cinderbox_sandbox::Result;

use crate::results::{Part, Row, Target};
use crate::session::{PROFILES, Session};
use crate::workload::{Start, Workload};

/// Leaves a line in the kernel's log, and prints that log.
const SCRIPT: &str = "echo the command runs >/dev/kmsg; exec dmesg";

/// Each phase of a boot, with the words in the kernel's log that end it.
const LANDMARKS: [(&str, &str); 7] = [
    ("architecture set-up", "Kernel command line:"),
    ("memory, interrupts and timers", "Calibrating delay loop"),
    ("CPUs and core caches", "smp: Brought up"),
    ("early initcalls", "clocksource: Switched to clocksource"),
    ("late initcalls and drivers", "Run /init"),
    ("agent: disks", "EXT4-fs (vdb): mounted"),
    ("agent: the rest, and a shell's start", "the command runs"),
];

pub fn cold(session: &Session, notes: &mut Vec<String>) -> Result<Vec<Row>> {
    let mut sides = session.compare(&Workload { start: Start::Cold, ..Workload::nothing() }, session.samples)?;

    // These boots are not timed. The kernel writes its log in every boot, so they differ only in their command.
    let reader = Workload { start: Start::Cold, keeps_output: true, ..Workload::any_output(&["sh", "-ec", SCRIPT]) };
    let boots = session.samples.min(PROFILES);
    for round in 0..boots {
        session.step("reading the kernel's log, boot", round, boots)?;
        for ((side, reader), series) in session.entrants(&reader).into_iter().zip(&mut sides) {
            let log = session.prepare(side, reader, false)?()?.output;
            session.family.reap_except(&[])?;
            series.boots.push(phases(&String::from_utf8_lossy(&log)));
        }
    }

    notes.extend(session.firecracker.as_ref().map(|firecracker| match firecracker.huge_pages {
        true => "cold: Firecracker booted on the host's pool of huge pages.".into(),
        false => "cold: the host had no pool of huge pages for Firecracker (vm.nr_hugepages=128 gives it one).".into(),
    }));
    let row = Row::new("cold", "cold boot to the exit of `true`", sides);
    Ok(vec![row.target(Target::Ratio(0.9)).target(Target::Value(35.0))])
}

/// A phase whose end is not in the `log` is joined with the next, under both names.
fn phases(log: &str) -> Vec<Part> {
    let (mut ends, mut names) = (Vec::new(), Vec::new());
    for (name, words) in LANDMARKS {
        names.push(name);
        if let Some(end) = log.lines().find(|line| line.contains(words)).and_then(timestamp) {
            ends.push((std::mem::take(&mut names).join(" + "), end));
        }
    }
    Part::between(0.0, ends.iter().map(|(name, end)| (name.as_str(), *end)))
}

/// In ms, from a line such as `[    0.012345] words`.
fn timestamp(line: &str) -> Option<f64> {
    let (seconds, _) = line.strip_prefix('[')?.split_once(']')?;
    Some(seconds.trim().parse::<f64>().ok()? * 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phase_whose_end_is_not_logged_joins_the_next() {
        let log =
            "[    0.000000] Linux\n[    0.002000] Kernel command line: quiet\n[    0.005500] smp: Brought up 1 node";
        let phases: Vec<_> = phases(log).iter().map(|part| format!("{}: {:.1}", part.name, part.ms)).collect();
        assert_eq!(phases, ["architecture set-up: 2.0", "memory, interrupts and timers + CPUs and core caches: 3.5"]);
    }
}
