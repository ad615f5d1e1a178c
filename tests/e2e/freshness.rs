//! No run sees anything of another, or of the host.

use std::collections::BTreeSet;

use crate::harness::{Scratch, run, sh};

#[test]
fn twenty_clones_read_different_random_values() {
    let script = "od -An -N16 -tx8 /dev/urandom; cd /proc/sys/kernel/random; cat uuid boot_id; echo $SRANDOM$SRANDOM";
    let output: String = (0..20).map(|_| sh(&[], script).ok()).collect();
    assert_eq!(output.lines().collect::<BTreeSet<_>>().len(), 20 * 4, "{output}");
}

#[test]
fn a_run_sees_no_file_or_process_of_an_earlier_or_a_running_one() {
    let look = || {
        let files = "ls -A / /root /tmp /dev/shm; cat /etc/passwd /etc/hosts";
        // Kernel threads come and go.
        sh(&[], &format!("{files}; exec ps -N --pid 2 --ppid 2 -o comm")).ok()
    };
    let fresh = look();
    let litter = "touch /a /root/a /tmp/a /dev/shm/a; echo a | tee -a /etc/passwd >> /etc/hosts; sync; sleep 300 &";
    let mut other = sh(&[], &format!("{litter} echo ready; wait")).spawn();
    other.expect_line("ready");
    assert_eq!(look(), fresh);
    sh(&[], litter).ok();
    assert_eq!(look(), fresh);
}

#[test]
fn the_callers_variables_stay_outside() {
    let output = run(&[], &["env"]).env("PRIVATE", "1").ok();
    let names: BTreeSet<_> = output.lines().map(|line| line.split_once('=').unwrap().0).collect();
    assert_eq!(names, ["HOME", "LANG", "PATH", "SHELL", "USER"].into());
}

#[test]
fn the_hosts_files_stay_outside() {
    let scratch = Scratch::new();
    run(&[], &["cat", &scratch.file("private", "1")]).finish().exited(1).said("No such file");
}

#[test]
fn loopback_is_the_only_network_interface() {
    assert_eq!(run(&[], &["ls", "/sys/class/net"]).ok(), "lo\n");
}
