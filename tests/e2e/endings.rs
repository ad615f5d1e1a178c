//! Each way in which a command can end: its exit status and its report.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Outcome, python, run, sh};
use crate::repeated;

/// Asserts that the exit status and the report agree with `status`, and what the report gives as the reason.
#[track_caller]
fn assert_ending(outcome: &Outcome, status: i32, ending: &str, exit_code: Option<i32>, signal: Option<i32>) {
    let report = &outcome.exited(status).report;
    let found = json!([report["status"], report["ending"], report["exit_code"], report["signal"]]);
    assert_eq!(found, json!([status, ending, exit_code, signal]), "{outcome:?}");
    if let Some(message) = report["message"].as_str() {
        outcome.said(message);
    }
}

#[test]
fn a_commands_own_code_is_never_taken_for_another_ending() {
    for code in [0, 1, 124, 125, 127, 137, 255] {
        let outcome = sh(&[], &format!("exit {code}")).reported().finish();
        assert_ending(&outcome, code, "exit", Some(code), None);
        assert_eq!(outcome.stderr, "");
    }
}

#[test]
fn exit_codes_are_exact_in_parallel_and_among_orphans() {
    repeated::parallel_exit_codes_are_exact(10);
}

#[test]
fn a_signal_gives_128_plus_its_number() {
    for signal in [libc::SIGKILL, libc::SIGSEGV, libc::SIGTERM] {
        let outcome = sh(&[], &format!("kill -{signal} $$")).reported().finish();
        assert_ending(&outcome, 128 + signal, "signal", None, Some(signal));
    }
}

#[test]
fn a_missing_program_gives_127() {
    for program in ["no-such-program", "/no/such/program"] {
        assert_ending(run(&[], &[program]).reported().finish().said(program), 127, "not_found", None, None);
    }
}

#[test]
fn an_image_in_the_programs_place_gives_127_and_our_way() {
    let outcome = run(&["--rm", "-m", "512m", "--network", "none"], &["ubuntu", "bash"]).reported().finish();
    assert_ending(outcome.said("`cinderbox run --image ubuntu bash`"), 127, "not_found", None, None);
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:?}");
}

#[test]
fn a_file_that_cannot_be_executed_gives_126() {
    for program in ["/etc/passwd", "/etc"] {
        assert_ending(run(&[], &[program]).reported().finish().said(program), 126, "not_executable", None, None);
    }
}

#[test]
fn the_time_limit_gives_124_and_spares_no_descendant() {
    let home = Home::shared();
    let script = "trap '' TERM INT HUP; setsid sleep 3000 & sleep 3000";
    let outcome = home.sh(&["--timeout", "1s"], script).reported().finish();
    assert_ending(outcome.said("time limit"), 124, "time_limit", None, None);
    assert!(outcome.report["phases_ms"]["command"].as_f64().unwrap() >= 1000.0, "{}", outcome.report);
    home.wait_until_no_process_remains();
}

#[test]
fn the_time_limit_holds_while_nobody_reads_the_output() {
    let mut job = run(&["--timeout", "2s"], &["yes"]).reported().spawn();
    job.wait();
    assert_ending(&job.finish(), 124, "time_limit", None, None);
}

#[test]
fn the_time_limit_holds_while_nobody_reads_the_errors() {
    assert_eq!(sh(&["--timeout", "2s"], "yes >&2").spawn().wait().code(), Some(124));
}

#[test]
fn a_command_within_its_time_limit_ends_as_usual() {
    assert_ending(&sh(&["--timeout", "1h"], "exit 3").reported().finish(), 3, "exit", Some(3), None);
}

#[test]
fn running_out_of_memory_gives_137() {
    let outcome = run(&["--cold", "--memory", "64M"], &["tail", "/dev/zero"]).reported().finish();
    assert_ending(outcome.said("--memory"), 137, "out_of_memory", None, Some(libc::SIGKILL));
    assert_eq!(outcome.stderr.matches("out of memory").count(), 1, "{outcome:?}");
}

#[test]
fn the_next_command_works_after_memory_ran_out() {
    let outcome = sh(&["--cold", "--memory", "64M"], "tail /dev/zero || /bin/echo $?").reported().finish();
    assert_ending(&outcome, 0, "exit", Some(0), None);
    assert_eq!(outcome.text(), "137\n");
    assert_eq!(
        outcome.said("cinderbox: a process was killed because the guest ran out of memory").report["oom_killed"],
        true
    );
}

#[test]
fn a_panic_gives_125_and_the_end_of_the_console() {
    let outcome = sh(&[], "echo c > /proc/sysrq-trigger").reported().finish();
    outcome.failed("panicked: sysrq triggered crash", "--console").said("Kernel panic - not syncing");
    assert_ending(&outcome, 125, "guest_crash", None, None);
}

#[test]
fn a_guest_that_reboots_or_powers_off_gives_125() {
    for (command, words) in [("0x01234567", "rebooted"), ("0x4321fedc", "powered off")] {
        let outcome = python(&[], &format!("import ctypes; ctypes.CDLL(None).reboot({command})")).reported().finish();
        assert_ending(outcome.said(words), 125, "guest_shutdown", None, None);
    }
}

#[test]
fn a_killed_monitor_gives_125() {
    let mut job = sh(&[], "echo ready; sleep 300").reported().spawn();
    job.expect_line("ready");
    job.monitor().signal(Signal::KILL);
    assert_ending(job.finish().failed("killed by signal 9", "kernel log"), 125, "failure", None, None);
}

#[test]
fn a_start_that_fails_is_reported_too() {
    let outcome = run(&["--memory", "1M"], &["true"]).reported().finish();
    assert_ending(&outcome, 125, "failure", None, None);
    assert_eq!(outcome.report["start"], Value::Null);
    assert!(outcome.report["message"].as_str().unwrap().contains("too little memory"));
}

#[test]
fn the_phases_fit_into_the_run() {
    let began = Instant::now();
    let outcome = run(&[], &["sleep", "1"]).reported().finish();
    let whole = began.elapsed().as_secs_f64() * 1e3;
    let phases = &outcome.exited(0).report["phases_ms"];
    let times = ["prepare", "monitor", "guest", "command"].map(|phase| phases[phase].as_f64().unwrap());
    assert!(times.iter().all(|time| *time > 0.0), "{phases}");
    assert!((1000.0..=whole).contains(&times.iter().sum()), "{phases} in {whole} ms");
}

#[test]
fn the_report_counts_cpu_time_and_peak_memory() {
    let program = "import time\ndata = b'x' * (64 << 20)\ndel data\nwhile time.process_time() < 0.5: pass";
    let outcome = python(&[], program).reported().finish();
    for side in ["host", "guest"] {
        let usage = &outcome.exited(0).report[side];
        // The guest may count time in which the host ran something else.
        let least = if side == "guest" { 490.0 } else { 50.0 };
        assert!(usage["cpu_ms"].as_f64().unwrap() >= least, "{side}: {usage}");
        assert!((64 << 20..256 << 20).contains(&usage["peak_memory_bytes"].as_u64().unwrap()), "{side}: {usage}");
    }
}

#[test]
fn bad_usage_replaces_an_older_report() {
    let outcome = run(&["--cpus", "99"], &["true"]).reported().finish();
    assert_ending(&outcome, 125, "failure", None, None);
}
