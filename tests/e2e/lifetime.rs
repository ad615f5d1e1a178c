//! What a run holds on the host, and that none of it remains.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::{Home, Scratch, python, sh};
use crate::repeated;

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn fifty_runs_with_some_killed_leave_nothing_behind() {
    repeated::runs_leave_nothing_behind(50);
}

#[test]
fn a_busy_monitor_does_not_outlive_a_killed_caller() {
    let home = Home::shared();
    let mut job = home.sh(&[], "echo ready; while :; do :; done").spawn();
    job.expect_line("ready");
    let monitor = job.monitor();
    assert!(home.processes().iter().any(|process| process.pid == monitor.pid));
    job.signal(Signal::KILL);
    home.wait_until_no_process_remains();
}

#[test]
fn the_monitor_does_not_outlive_ctrl_c() {
    let home = Home::shared();
    let mut job = home.sh(&[], "echo ready; exec sleep 3000").on_terminal().spawn();
    job.expect_line("ready");
    job.press(b"\x03");
    job.finish().exited(130);
    home.wait_until_no_process_remains();
}

#[test]
fn the_monitor_holds_none_of_its_callers_descriptors() {
    let scratch = Scratch::new();
    let leaked = scratch.file("leaked", "");
    let call = sh(&["-i"], "echo ready; sleep 300").input("").env("LEAKED", &leaked).after(r#"exec 9<"$LEAKED""#);
    let mut job = call.spawn();
    job.expect_line("ready");
    let caller = job.processes().into_iter().find(|process| !process.is_monitor()).unwrap();
    let inherited = [0, 1, 2, 9].map(|fd| fs::read_link(format!("/proc/{}/fd/{fd}", caller.pid)).unwrap());
    assert_eq!(inherited[3], PathBuf::from(leaked));
    let held = job.monitor().open_files();
    assert!(!held.is_empty() && !held.iter().any(|file| inherited.contains(file)), "{held:?}");
}

#[test]
fn two_hundred_orphans_leave_no_zombie() {
    let script = r#"
import os, time
if os.fork() == 0:
    for _ in range(200):
        if os.fork() == 0:
            os._exit(1)
    os._exit(0)
assert os.wait()[1] == 0
def children(pid):
    def parent(other):
        try:
            return open(f"/proc/{other}/stat").read().rsplit(") ", 1)[1].split()[1]
        except OSError:
            return None
    return [int(other) for other in os.listdir("/proc") if other.isdigit() and parent(other) == pid]
while children("1") != [os.getpid()]:
    time.sleep(0.05)
print("all reaped")
"#;
    assert_eq!(python(&[], script).ok(), "all reaped\n");
}
