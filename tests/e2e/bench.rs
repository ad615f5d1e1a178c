//! `bench` and `run --trace`. These check what is reported, and never how fast it is.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Home, Scratch, run, wait_until};

fn read_json(path: &str) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// KVM gives its counters from Linux 5.14 on. Before that they are left out.
#[track_caller]
fn assert_counted(count: &Value) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    assert!(if version >= vec![5, 14] { number(count) > 0.0 } else { count.is_null() }, "{count} on {release}");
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
    let text = Home::shared().cinderbox(&["bench", "-n", "2", "--only", "restore,exec", "--out", &out.path("")]).ok();
    let read = |name: &str| fs::read_to_string(out.path(name)).unwrap();
    let results = read_json(&out.path("bench.json"));
    let rows = results["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["id"]).collect::<Vec<_>>(), ["restore", "cpu", "jail", "exec"]);

    let (restore, clock) = (&rows[0]["cinderbox"], results["host"]["clock"].as_str().unwrap());
    let times: Vec<f64> = restore["samples"].as_array().unwrap().iter().map(|it| number(&it["value"])).collect();
    assert_eq!(times.len(), 2);
    let line = text.lines().find(|line| line.starts_with("| restore ")).unwrap();
    assert!(times.iter().all(|time| line.contains(&format!(" {time:.2} |"))), "{times:?}: {text}");
    let csv = read("samples.csv");
    let cell = csv.lines().find_map(|line| line.strip_prefix(&format!("{clock},restore,cinderbox,sample-1,value,ms,")));
    assert!((cell.unwrap().parse::<f64>().unwrap() - times[1]).abs() < 1e-6, "{csv}");
    assert_counted(&restore["profiles"][0]["vm_exits"]);
    assert!(number(&restore["samples"][0]["host_page_faults"]) > 0.0);

    assert_eq!(read("bench.md"), text);
    assert_eq!(read("bench.svg").matches("<circle").count(), 2 + 2 + 1 + 2);
    for report in [&text, &read("bench.svg"), &read("host.csv")] {
        assert!(report.contains(results["host"]["statement"].as_str().unwrap()), "{report}");
    }
    if rustix::system::uname().nodename() == c"emulated-host" {
        assert!(clock == "emulated" && text.contains("Not hardware figures"), "{text}");
    }
}

#[test]
fn bench_fails_with_the_output_of_the_users_own_run() {
    let arguments = ["bench", "-n", "1", "--cold", "-e", "WORD=broken", "--", "sh", "-c", "echo $WORD >&2; exit 3"];
    let outcome = Home::shared().cinderbox(&arguments).finish();
    outcome.failed("ended with status 3", "broken");
}

#[test]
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
fn bench_with_an_empty_store_points_to_setup() {
    Home::empty().cinderbox(&["bench"]).finish().exited(125).said("cinderbox setup");
}
