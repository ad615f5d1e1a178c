//! Time in a restored guest.

use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::harness::{python, run};
use crate::repeated;

#[test]
fn sleep_returns_on_each_vcpu_after_a_restore() {
    repeated::sleep_returns_on_each_vcpu(5);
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
