//! The virtio devices against a fake driver. None of this needs KVM.

mod block;
mod driver;
mod queues;
mod scratch;
mod transport;
mod vsock;

use proptest::test_runner::{Config, RngSeed};

/// Bytes in which a shifted, repeated or missing part shows.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 8);
    for index in 1..=len.div_ceil(8) as u64 {
        bytes.extend_from_slice(&(index ^ seed << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// The same cases on every run, and no files left behind.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
