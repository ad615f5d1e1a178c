//! `bench` and `run --trace`. These check what is reported, and never how fast it is.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Home, Scratch, has_linux, run, wait_until};

fn read_json(path: &str) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn times(row: &Value) -> Vec<f64> {
    row["cinderbox"]["samples"].as_array().unwrap().iter().map(|sample| number(&sample["value"])).collect()
}

/// KVM gives its counters from Linux 5.14 on. Before that they are left out.
#[track_caller]
fn assert_counted(count: &Value) {
    assert!(if has_linux(5, 14) { number(count) > 0.0 } else { count.is_null() }, "{count}");
}

fn spans<'a>(trace: &'a Value, track: &str) -> Vec<&'a Value> {
    trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == track).collect()
}

#[test]
fn a_trace_has_the_phases_and_the_steps_of_the_monitor_on_one_clock() {
    let scratch = Scratch::new();
    let path = scratch.path("trace");
    assert_eq!(run(&["--trace", &path], &["sh", "-c", "echo hi; sleep 0.1"]).ok(), "hi\n");
    let trace = read_json(&path);
    let (phases, steps) = (spans(&trace, "supervisor"), spans(&trace, "monitor"));
    let names: Vec<_> = phases.iter().map(|span| span["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["prepare", "monitor", "guest", "command"]);
    assert!(steps.iter().any(|step| step["name"].as_str().unwrap().starts_with("jail")), "{trace}");
    assert_eq!(steps[0]["ts"], phases[1]["ts"]);
    assert!(number(&steps.last().unwrap()["ts"]) < number(&phases[2]["ts"]), "{trace}");
    assert_counted(&trace["otherData"]["kvm"]["exits"]);
}

#[test]
fn a_run_that_cannot_start_leaves_a_trace_with_no_spans() {
    let scratch = Scratch::new();
    let path = scratch.path("trace");
    Home::empty().run(&["--trace", &path], &["true"]).finish().exited(125).said("cinderbox setup");
    assert!(spans(&read_json(&path), "supervisor").is_empty());
}

#[test]
fn a_bad_path_for_the_trace_is_refused_before_the_command_runs() {
    run(&["--trace", "/nonexistent/trace"], &["echo", "ran"]).finish().failed("write the trace", "check the path");
}

#[test]
fn bench_reports_the_same_samples_as_tables_json_csv_and_a_plot() {
    let out = Scratch::new();
    let text = Home::shared().cinderbox(&["bench", "-n", "5", "--only", "restore", "--out", &out.path("")]).ok();
    let read = |name: &str| fs::read_to_string(out.path(name)).unwrap();
    let results = read_json(&out.path("bench.json"));
    let rows = results["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["id"]).collect::<Vec<_>>(), ["restore", "cpu", "jail", "vcpu"]);
    for row in rows {
        let (mut times, summary) = (times(row), &row["summary"]["cinderbox"]);
        times.sort_by(f64::total_cmp);
        let [low, _, median, _, high] = times[..] else { panic!("{row}") };
        let figures = [&summary["interval"]["low"], &summary["median"], &summary["interval"]["high"]];
        assert_eq!(figures.map(number), [low, median, high]);
        let line = text.lines().find(|line| line.starts_with(&format!("| {} ", row["id"].as_str().unwrap()))).unwrap();
        assert!(
            line.contains(&format!(" {median:.2} |")) && line.contains(&format!(" {low:.2}–{high:.2} |")),
            "{text}"
        );
    }

    let (restore, times) = (&rows[0]["cinderbox"], times(&rows[0]));
    let clock = results["host"]["clock"].as_str().unwrap();
    let csv = read("samples.csv");
    let cell = csv.lines().find_map(|line| line.strip_prefix(&format!("{clock},restore,cinderbox,sample-1,value,ms,")));
    assert!((cell.unwrap().parse::<f64>().unwrap() - times[1]).abs() < 1e-6, "{csv}");
    assert_counted(&restore["profiles"][0]["vm_exits"]);
    assert!(number(&restore["samples"][0]["host_page_faults"]) > 0.0);

    assert_eq!(read("bench.md"), text);
    assert_eq!(read("bench.svg").matches("<circle").count(), 4 * 5);
    for report in [&text, &read("bench.svg"), &read("host.csv")] {
        for field in ["statement", "commit", "guest_kernel", "image", "governor", "smt", "file_system"] {
            // The tables shorten the kernel's hash.
            let value = format!("{:.23}", results["host"][field].as_str().unwrap());
            assert!(!value.is_empty() && report.contains(&value), "{field}: {report}");
        }
    }
    if rustix::system::uname().nodename() == c"emulated-host" {
        assert!(clock == "emulated" && text.contains("Not hardware figures"), "{text}");
        assert_eq!(results["host"]["file_system"], "ext4");
        assert_eq!(rows[0]["targets"][0]["ratio"], 0.65);
        assert!(read("host.csv").contains("\nmitigations.spectre_v2,"));
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn bench_splits_a_boot_into_phases_and_starts_from_a_snapshot_of_its_own() {
    let out = Scratch::new();
    let arguments = ["bench", "-n", "1", "--only", "cold,saved,pytest", "--out", &out.path("")];
    let text = Home::shared().cinderbox(&arguments).ok();
    let results = read_json(&out.path("bench.json"));
    let rows = results["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["id"]).collect::<Vec<_>>(), ["cold", "saved", "saved-python", "saved-git"]);
    assert!(text.contains("pytest: not measured") && text.contains("has no interval"), "{text}");

    let phases = rows[0]["cinderbox"]["boots"][0].as_array().unwrap();
    assert!(phases.len() > 1 && phases.iter().all(|phase| number(&phase["ms"]) > 0.0), "{text}");
    assert!(phases.last().unwrap()["name"].as_str().unwrap().ends_with("a shell's start"), "{text}");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn bench_measures_a_deleted_file_and_compares_a_wake_with_a_restore() {
    let out = Scratch::new();
    Home::shared().cinderbox(&["bench", "-n", "1", "--only", "deleted,wake", "--out", &out.path("")]).ok();
    let results = read_json(&out.path("bench.json"));
    let rows = results["rows"].as_array().unwrap();
    let ids: Vec<_> = rows.iter().map(|row| &row["id"]).collect();
    assert_eq!(ids, ["deleted", "deleted-scratch", "wake-restore", "wake", "wake-stopped", "stop", "start"]);
    assert!(rows.iter().all(|row| times(row).len() == 1), "{results}");
    assert!(times(&rows[0])[0] > 0.0, "{results}");
    assert_eq!(rows[3]["baseline"]["id"], "wake-restore");
}

#[test]
fn bench_mixes_its_options_with_those_of_a_run_and_shows_why_that_failed() {
    let arguments = ["bench", "--cold", "-n", "1", "-e", "WORD=broken", "--", "sh", "-c", "echo $WORD >&2; exit 3"];
    let outcome = Home::shared().cinderbox(&arguments).finish();
    outcome.failed("ended with status 3", "broken");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn an_interrupted_bench_leaves_no_process_and_no_file() {
    let home = Home::without_templates();
    let before = home.listing();
    let mut job = home.cinderbox(&["bench", "-n", "10000", "--only", "exec"]).spawn();
    wait_until("its sandbox runs", || home.processes().iter().any(|process| process.name.contains("super")));
    job.signal(Signal::TERM);
    job.finish().exited(125).said("interrupted");
    assert!(home.processes().is_empty(), "{:?}", home.processes());
    assert_eq!(home.listing(), before);
}

#[test]
fn bench_refuses_a_program_that_is_not_firecracker_and_cleans_up() {
    let home = Home::without_templates();
    let before = home.listing();
    home.cinderbox(&["bench", "--firecracker", "/bin/true"]).finish().failed("is not Firecracker", "check the path");
    assert_eq!(home.listing(), before);
}

#[test]
fn bench_names_the_rows_that_it_has() {
    Home::shared().cinderbox(&["bench", "--only", "warp"]).finish().failed("no row \"warp\"", "restore python cold");
}

#[test]
fn bench_refuses_a_folder_without_pytest() {
    let empty = Scratch::new();
    Home::shared().cinderbox(&["bench", "--pytest", &empty.path("")]).finish().failed("no wheel", "pip download");
}

#[test]
fn bench_with_an_empty_store_points_to_setup() {
    Home::empty().cinderbox(&["bench"]).finish().exited(125).said("cinderbox setup");
}
