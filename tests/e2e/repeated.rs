//! Checks for failures that strike only now and then. The soak tests repeat them more often.

use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::harness::{Home, Job, sh, wait_until};

pub fn sleep_returns_on_each_vcpu(restores: usize) {
    for restore in 0..restores {
        let script = "taskset -c 0 sleep 0.1 & taskset -c 1 sleep 0.1; wait $!; echo woke";
        let outcome = sh(&["--cpus", "2"], script).reported().finish();
        assert_eq!(outcome.ok(), "woke\n", "restore {restore}");
        assert_eq!(outcome.report["start"], "restored");
    }
}

/// Each command ends among orphans that exit with another code.
pub fn parallel_exit_codes_are_exact(runs: i32) {
    let codes: Vec<i32> = (1..=runs).collect();
    for batch in codes.chunks(10) {
        let start = |code| sh(&[], &format!("for i in 1 2 3; do (exit 255 &); done; exit {code}")).spawn();
        let jobs: Vec<Job> = batch.iter().map(start).collect();
        for (mut job, code) in jobs.into_iter().zip(batch) {
            job.finish().exited(*code);
        }
    }
}

/// Of every ten runs, five are cut short, each in its own way.
pub fn runs_leave_nothing_behind(runs: usize) {
    let home = Home::with_template();
    let before = home.listing();
    let writing = || {
        let mut job = home.sh(&[], "echo data > /file; sync; echo ready; exec sleep 300").spawn();
        job.expect_line("ready");
        job
    };
    for round in 0..runs {
        match round % 10 {
            0 => {
                let mut job = home.run(&[], &["sleep", "300"]).spawn();
                wait_until("the monitor starts", || job.processes().len() > 1);
                job.signal(Signal::KILL);
                assert_eq!(job.wait().signal(), Some(libc::SIGKILL));
            }
            2 => {
                let mut job = writing();
                job.signal(Signal::KILL);
                assert_eq!(job.wait().signal(), Some(libc::SIGKILL));
            }
            4 => {
                let mut job = writing();
                job.signal(Signal::INT);
                job.finish().exited(130);
            }
            6 => {
                let mut job = writing();
                job.monitor().signal(Signal::KILL);
                job.finish().exited(125);
            }
            8 => _ = home.run(&["--timeout", "50ms"], &["sleep", "300"]).finish().exited(124),
            _ => assert_eq!(home.sh(&[], "test ! -e /file; echo data > /file").ok(), ""),
        }
    }
    home.wait_until_no_process_remains();
    assert_eq!(home.listing(), before);
}
