//! What `doctor` says of a host. `hosts.rs` has those on which nothing runs.

use serde_json::Value;

use crate::harness::{Call, Home, Scratch};

/// Each check as its name, verdict and detail.
fn checks(call: Call) -> Vec<String> {
    let checks: Vec<Value> = serde_json::from_str(&call.ok()).unwrap();
    let line = |check: &Value| ["name", "verdict", "detail"].map(|key| check[key].as_str().unwrap()).join(" ");
    checks.iter().map(line).collect()
}

#[track_caller]
fn assert_has(checks: &[String], start: &str) {
    assert!(checks.iter().any(|check| check.starts_with(start)), "no {start:?} in {checks:#?}");
}

#[test]
fn smt_and_open_flaws_are_warnings_and_an_emulator_is_named() {
    let reports = Scratch::new();
    reports.file("active", "1\n");
    reports.file("mds", "Mitigation: Clear CPU buffers; SMT vulnerable\n");
    reports.file("meltdown", "Not affected\n");
    reports.file("mmio", "Unknown: No mitigations\n");
    reports.file("retbleed", "Vulnerable\n");
    let script = "for name in smt vulnerabilities; do mount --bind \"$REPORTS\" /sys/devices/system/cpu/$name; done";
    let call = Home::shared().cinderbox(&["doctor", "--json"]).env("REPORTS", reports.root());
    let checks = checks(call.after_mounting(script));
    assert_has(&checks, "smt warning");
    assert_has(&checks, "flaws warning not mitigated, or only in part: mds, mmio, retbleed\n");
    assert!(checks.iter().any(|check| check.starts_with("vcpu") && check.contains("creating a vCPU takes")));
    let is_emulated = rustix::system::uname().nodename() == c"emulated-host";
    assert_has(
        &checks,
        if is_emulated { "virtualization warning this host's CPU is emulated" } else { "virtualization ok" },
    );
}

#[test]
fn the_full_check_runs_guests_and_leaves_nothing() {
    let home = Home::without_templates();
    let checks = checks(home.cinderbox(&["doctor", "--full", "--json"]));
    ["host", "boot", "restore", "timers", "save", "fork"]
        .iter()
        .for_each(|name| assert_has(&checks, &format!("{name} ok")));
    assert!(home.names(&["ls"]).is_empty() && home.names(&["snapshot", "ls"]).is_empty());
}
