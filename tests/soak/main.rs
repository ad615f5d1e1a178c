//! The tests that take too long for `scripts/test`. `scripts/soak` runs them.

mod causes;
mod fleet;
mod flips;
#[path = "../e2e/harness.rs"]
#[allow(dead_code, unused_imports, reason = "only the end-to-end tests use all of it")]
mod harness;
mod kills;
#[allow(dead_code, reason = "the native tests use the rest")]
#[path = "../fixtures/oci.rs"]
mod oci;
#[path = "../e2e/repeated.rs"]
mod repeated;
mod serve;
mod stops;
mod workloads;

use std::io::{self, Read, Write};
use std::thread;
use std::time::Duration;

/// Numbers that are the same on every run.
struct Seeded(u64);

impl Seeded {
    fn below(&mut self, end: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 24) % end
    }
}

/// A number that the environment may change.
fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is no number")))
}

#[test]
fn sleep_returns_on_each_vcpu_after_200_restores() {
    repeated::sleep_returns_on_each_vcpu(200);
}

#[test]
fn two_hundred_exit_codes_are_exact() {
    repeated::parallel_exit_codes_are_exact(200);
}

#[test]
fn five_hundred_runs_leave_nothing_behind() {
    repeated::runs_leave_nothing_behind(500);
}

/// vsock counts the bytes of each direction in 32 bits.
#[test]
fn streams_longer_than_4_gib_arrive_whole() {
    const BLOCKS: usize = 4200;
    let block = harness::noise((1 << 20) + 1);
    let ((stdin, mut feed), (mut echo, stdout)) = (io::pipe().unwrap(), io::pipe().unwrap());
    // The time limit ends the reading below if the stream stalls.
    let cat = harness::run(&["-i", "--timeout", "2h"], &["cat"]).deadline(Duration::from_secs(3 * 3600));
    let mut job = cat.stdin(stdin).stdout(stdout).spawn();
    let sent = block.clone();
    thread::spawn(move || (0..BLOCKS).try_for_each(|_| feed.write_all(&sent)));
    let mut received = vec![0; block.len()];
    for index in 0..BLOCKS {
        echo.read_exact(&mut received).unwrap_or_else(|_| panic!("block {index} is missing: {:?}", job.finish()));
        harness::assert_same_bytes(&received, &block);
    }
    assert_eq!(echo.read(&mut received).unwrap(), 0);
    job.finish().ok();
}
