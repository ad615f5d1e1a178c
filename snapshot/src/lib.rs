//! The snapshot format, as plain versioned data. Nothing here needs KVM.
//!
//! A snapshot is a folder: a `state` file that holds the [`Manifest`], the read-only `image` and mounts, and immutable
//! layer files. Memory and the scratch disk are each a [`Table`] of extents over those layers.
//! `docs/snapshots.md` gives the bytes.

#![forbid(unsafe_code)]

mod baseline;
pub mod changes;
mod compact;
mod contents;
mod folder;
mod layer;
pub mod machine;
mod manifest;
mod mount;
pub mod scratch;
mod table;
mod working_set;

use std::io;
use std::ops::Range;

pub use baseline::CpuBaseline;
pub use compact::Caps;
pub use contents::{Contents, Space};
pub use folder::{IMAGE_FILE, STATE_FILE, Snapshot, checksum, read_manifest, remove_layers};
pub use layer::{Layer, LayerId, LayerWriter, Reserve};
pub use manifest::{Guest, Image, Manifest, Shape};
pub use mount::Mount;
pub use table::{Extent, Piece, Table};
pub use working_set::{Runs, WorkingSet};

/// The format that this release writes.
pub const FORMAT_VERSION: u32 = 2;

/// That of the guests that this build runs, as `uname -m` spells it.
pub const ARCHITECTURE: &str = "x86_64";

/// The unit of every table, in bytes: a page of memory and a block of disk alike.
pub const PAGE: u64 = 4096;

static ZERO_PAGE: [u8; 4096] = [0; _];

/// The pages in a huge page of 2 MiB.
pub const HUGE_PAGES: u64 = 512;

/// Why a snapshot cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a cinderbox snapshot")]
    Foreign,
    #[error("it is too new: its format is version {0}, and this cinderbox reads up to version {FORMAT_VERSION}")]
    TooNew(u32),
    #[error("it is for another architecture: its guest is {0:?}, and this cinderbox runs {ARCHITECTURE}")]
    Architecture(String),
    #[error("it is truncated: {0}")]
    Truncated(String),
    #[error("it was altered: {0} does not match its checksum")]
    Altered(String),
    #[error("it is malformed: {0}")]
    Malformed(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// The bytes in `pages` pages. Every caller has bounded `pages` by a checked [`Shape`].
pub fn byte_len(pages: u64) -> usize {
    usize::try_from(pages * PAGE).expect("usize has 64 bits")
}

/// `pages`, cut where one huge page's span ends and the next begins.
pub fn split_at_huge_pages(pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let spans = pages.start / HUGE_PAGES..pages.end.div_ceil(HUGE_PAGES);
    spans.map(move |index| pages.start.max(index * HUGE_PAGES)..pages.end.min((index + 1) * HUGE_PAGES))
}

fn malformed<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::Malformed(reason.into()))
}
