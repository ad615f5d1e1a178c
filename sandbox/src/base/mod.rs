//! What every layer uses: errors, text, units, time and randomness.

mod error;
mod text;
pub mod text_file;
pub mod units;

use std::time::{Duration, UNIX_EPOCH};

pub(crate) use cinderbox_relay::{describe, lock};

pub(crate) use self::error::Context;
pub use self::error::{Error, ErrorKind, Result};
pub(crate) use self::text::{Tail, one_line, path_from_bytes, to_bytes};
pub use self::text::{format_size, printable, printable_json};

/// The time since 1970.
pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    // Linux fills up to 256 bytes in one call.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags)).expect("Linux has getrandom");
    bytes
}

pub fn random_name() -> String {
    format!("{:016x}", u64::from_le_bytes(random()))
}
