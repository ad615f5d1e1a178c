//! What an image may cost. Totals count every layer, including what a later one removes.

use std::fmt::Display;

use crate::{Error, ErrorKind, Result};

pub const MAX_DEPTH: usize = 256;
/// Linux's own limits, in bytes.
pub const MAX_PATH: usize = 4095;
pub const MAX_NAME: usize = 255;
/// For all the PAX records, long names and sparse maps of one entry.
pub const MAX_HEADERS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The contents of files, with their holes, and extended headers.
    pub bytes: u64,
    /// Entries of any type, and the folders that they imply.
    pub files: u64,
    /// Names, link targets and extended attributes, which are held in memory.
    pub metadata_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 128 << 30, files: 4_000_000, metadata_bytes: 512 << 20 }
    }
}

#[derive(Clone)]
pub struct Budget {
    limits: Limits,
    left: Limits,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, left: limits }
    }

    pub fn spend_bytes(&mut self, count: u64) -> Result<()> {
        spend(&mut self.left.bytes, count, || format!("the image unpacks to more than {}", size(self.limits.bytes)))
    }

    pub fn spend_file(&mut self, metadata_bytes: usize) -> Result<()> {
        spend(&mut self.left.files, 1, || format!("the image has more than {} files", self.limits.files))?;
        spend(&mut self.left.metadata_bytes, metadata_bytes as u64, || {
            format!("the image has more than {} of names, links and attributes", size(self.limits.metadata_bytes))
        })
    }
}

fn spend(left: &mut u64, count: u64, message: impl FnOnce() -> String) -> Result<()> {
    *left = left.checked_sub(count).ok_or_else(|| exceeded(message()))?;
    Ok(())
}

pub fn exceeded(message: impl Display) -> Error {
    Error::new(ErrorKind::Limit, message, "build the image without what exceeds this limit")
}

fn size(bytes: u64) -> String {
    match bytes.trailing_zeros() {
        30.. => format!("{} GiB", bytes >> 30),
        20.. => format!("{} MiB", bytes >> 20),
        _ => format!("{bytes} bytes"),
    }
}
