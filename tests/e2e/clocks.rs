//! Time in a restored guest.

use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::harness::{Home, Scratch, python, run};
use crate::repeated;

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn sleep_returns_on_each_vcpu_after_a_restore() {
    repeated::sleep_returns_on_each_vcpu(20);
}

#[test]
fn the_first_date_is_the_hosts() {
    run(&[], &["true"]).ok();
    // A clock that resumed from the template is now too far behind to pass.
    std::thread::sleep(Duration::from_secs(2));
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    for options in [&[][..], &["--cold"]] {
        let before = now();
        let guest: f64 = run(options, &["date", "+%s.%N"]).ok().trim().parse().unwrap();
        let host = before - 1.0..now() + 1.0;
        assert!(host.contains(&guest), "{options:?}: {guest} is not in {host:?}");
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn the_monotonic_clock_never_goes_back() {
    let program = r#"
import glob, os, time
# The kernel's threads started before the snapshot, and their start times are on this clock.
starts = [int(open(path).read().rsplit(") ", 1)[1].split()[19]) for path in glob.glob("/proc/[0-9]*/stat")]
readings = [max(starts) / os.sysconf("SC_CLK_TCK")]
for turn in range(200):
    os.sched_setaffinity(0, {turn % 2})
    readings.append(time.monotonic())
print([pair for pair in zip(readings, readings[1:]) if pair[0] > pair[1]])
"#;
    assert_eq!(python(&["--cpus", "2"], program).ok(), "[]\n");
}

#[test]
fn the_guests_clock_does_not_run_ahead() {
    run(&[], &["true"]).ok();
    let began = Instant::now();
    run(&[], &["sleep", "2"]).ok();
    assert!(began.elapsed() >= Duration::from_secs(2), "{:?}", began.elapsed());
}

#[test]
fn the_monotonic_clock_never_goes_back_between_vcpus_in_a_save_or_a_fork() {
    let program = r#"
import os, socket, time
server = socket.create_server(("127.0.0.1", 7000))
print("ready")
readings = [time.monotonic_ns()]
while True:
    client, _ = server.accept()
    for turn in range(20):
        os.sched_setaffinity(0, {turn % 2})
        readings.append(time.monotonic_ns())
    client.send(f"{len(readings)} {readings == sorted(readings)}".encode()); client.close()
"#;
    const ASK: &str = "cat </dev/tcp/127.0.0.1/7000";
    let home = Home::shared();
    let parent = home.create(&["--cpus", "2"]);
    parent.start_python(program);
    assert_eq!(parent.sh(ASK), "21 True");
    let child = parent.fork(1).remove(0);
    assert_eq!([parent.sh(ASK), child.sh(ASK)], ["41 True"; 2]);
    assert_eq!(child.fork(1)[0].sh(ASK), "61 True");
}

#[test]
fn a_host_that_has_come_to_distrust_its_tsc_gives_guests_kvm_clock() {
    let (home, sources) = (Home::with_template(), Scratch::new());
    sources.file("available_clocksource", "hpet acpi_pm\n");
    let script = "grep -c nonstop_tsc /proc/cpuinfo || cat /sys/devices/system/clocksource/*/current_clocksource";
    let call = home.sh(&[], script).env("SOURCES", sources.root());
    let call = call.after_mounting(r#"mount --bind "$SOURCES" /sys/devices/system/clocksource/clocksource0"#);
    assert_eq!((&*call.ok(), home.templates().len()), ("0\nkvm-clock\n", 2));
}
