//! Freed memory and deleted files go back to the host, and stay out of snapshots.

use rustix::process::Signal;

use crate::harness::{Guest, Home, wait_until};

const MIB: f64 = 1024.0 * 1024.0;

#[track_caller]
fn saved_mib(guest: &Guest<'_>, name: &str, field: &str) -> f64 {
    guest.save(name);
    guest.home.json(&["snapshot", "inspect", name])[field].as_f64().unwrap() / MIB
}

#[test]
fn a_deleted_file_leaves_the_hosts_disk_and_the_next_snapshot() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.sh("yes | dd of=/file bs=1M count=24 iflag=fullblock conv=fsync status=none; echo kept >/small");
    assert!(guest.stat("disk_bytes") >= 24.0 * MIB && guest.stat("private_memory_bytes") >= 24.0 * MIB);
    guest.sh("rm /file");
    assert!(guest.stat("disk_bytes") < 5.0 * MIB);
    assert!(saved_mib(&guest, "lean", "added_bytes") < 8.0);
    assert_eq!(home.sh(&["--from", "lean"], "cat /small").ok(), "kept\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn what_is_freed_after_a_save_leaves_the_next_one_and_its_room_can_be_used_again() {
    let home = Home::with_template();
    let guest = home.create(&["--memory", "5G", "--cpus", "2"]);
    let empty = saved_mib(&guest, "empty", "total_bytes");
    guest.sh("yes | dd of=/file bs=1M count=64 iflag=fullblock conv=fsync status=none");
    assert!(saved_mib(&guest, "full", "total_bytes") > empty + 120.0);
    guest.sh("rm /file");
    assert!(saved_mib(&guest, "emptied", "total_bytes") < empty + 24.0);
    let sum = guest.sh("seq 5000000 | tee /file | md5sum; sync");
    guest.save("refilled");
    let script = "md5sum </file; echo 3 >/proc/sys/vm/drop_caches; md5sum </file";
    assert_eq!(home.sh(&["--from", "refilled"], script).ok(), sum.repeat(2));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn freed_memory_goes_back_beside_a_busy_process_and_the_page_cache_once_the_guest_is_idle() {
    let home = Home::shared();
    let guest = home.create(&[]);
    guest.sh("(while sleep 0.5; do :; done) & echo $! >/pid");
    let (before, held) = (guest.stat("private_memory_bytes"), || guest.stat("private_memory_bytes"));
    guest.start_python("import signal; data = b'x' * (200 << 20); print(); signal.pause()");
    assert!(held() > before + 200.0 * MIB);
    guest.sh("pkill python3");
    wait_until("the memory is back", || held() < before + 32.0 * MIB);

    let sum = guest.sh("kill $(cat /pid); seq 8000000 | tee /file | md5sum; sync");
    wait_until("the cache is gone", || held() < before + 8.0 * MIB);
    assert_eq!(guest.sh("md5sum </file"), sum);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn time_in_which_the_host_ran_something_else_is_not_the_commands() {
    let home = Home::shared();
    let guest = home.create(&[]);
    // With a rival on its CPU, the loop takes three times as long by the clock.
    let monitor = guest.pid("monitor").to_string();
    let pin = |arguments: &[&str]| std::process::Command::new("taskset").args(arguments).spawn().unwrap();
    pin(&["-a", "-p", "1", &monitor]).wait().unwrap();
    let rivals = [(); 2].map(|()| pin(&["1", "setsid", "sh", "-c", "while :; do :; done"]));
    let before = guest.stat("cpu_ms");
    let outcome = guest.exec(&[], &["bash", "-c", "for ((i = 0; i < 100000; i++)); do :; done"]).reported().finish();
    let by_host = guest.stat("cpu_ms") - before;
    for mut rival in rivals {
        rustix::process::kill_process(rustix::process::Pid::from_child(&rival), Signal::KILL).unwrap();
        rival.wait().unwrap();
    }
    let by_guest = outcome.report["guest"]["cpu_ms"].as_f64().unwrap();
    assert!(by_guest < 1.1 * by_host && by_guest > 0.5 * by_host, "{by_guest} against {by_host}");
}
