//! The pages that a start is expected to touch.

use std::ops::Range;

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::{HUGE_PAGES, Result, malformed};

/// The most runs of each kind in a set that a guest has chosen.
const MAX_RUNS: usize = 4096;
/// The most spans of a huge page that the runs of each kind may reach into. A restore may have to fill each of them.
const MAX_BLOCKS: u64 = 48;

/// The pages of memory that a restored guest touches to run a program. It is only a hint.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode, Default)]
pub struct WorkingSet {
    /// The program's file name. The first set also serves every program that has none.
    #[n(0)]
    pub program: String,
    #[n(1)]
    pub read: Runs,
    #[n(2)]
    pub written: Runs,
}

/// Runs of pages, each its first page and its length as little-endian 32-bit numbers. Every start reads
/// thousands of them, and as CBOR arrays they would take half a millisecond to decode.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Runs(#[n(0)] ByteVec);

impl Runs {
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> + Clone + '_ {
        self.0.as_chunks().0.iter().map(|&run| {
            let run = u64::from_le_bytes(run);
            let (start, len) = (run & 0xffff_ffff, run >> 32);
            start..start + len
        })
    }

    /// The first runs, as far as the limits allow.
    fn bounded(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        // How many spans are left, and where the last one that was counted ends.
        let (mut left, mut counted) = (MAX_BLOCKS, 0);
        self.iter().take(MAX_RUNS).map_while(move |run| {
            let first = (run.start / HUGE_PAGES).max(counted);
            counted = run.end.div_ceil(HUGE_PAGES).clamp(first, first + left);
            left -= counted - first;
            Some(run.start..run.end.min(counted * HUGE_PAGES)).filter(|part| !part.is_empty())
        })
    }

    /// The pages that are in `other` too.
    fn common(&self, other: &Self) -> Self {
        let (mut theirs, mut both) = (other.iter().peekable(), Vec::new());
        for run in self.iter() {
            while let Some(their) = theirs.peek().filter(|their| their.start < run.end) {
                both.push(run.start.max(their.start)..run.end.min(their.end));
                if theirs.next_if(|their| their.end <= run.end).is_none() {
                    break;
                }
            }
        }
        both.into_iter().filter(|run| !run.is_empty()).collect()
    }

    fn ascend_within(&self, pages: u64) -> bool {
        let end = self.iter().try_fold(0, |at, run| (at <= run.start && !run.is_empty()).then_some(run.end));
        self.0.len().is_multiple_of(8) && end.is_some_and(|end| end <= pages)
    }
}

impl Default for Runs {
    fn default() -> Self {
        Self(Vec::new().into())
    }
}

/// No machine has 2^32 pages of memory.
impl FromIterator<Range<u64>> for Runs {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(runs: I) -> Self {
        let bytes = runs.into_iter().flat_map(|run| (run.start | (run.end - run.start) << 32).to_le_bytes());
        Self(bytes.collect::<Vec<u8>>().into())
    }
}

impl WorkingSet {
    /// As much of a [checked](Self::check) set as a restore can map in a few tens of milliseconds. It has no name.
    pub fn bounded(&self) -> Self {
        Self { program: String::new(), read: self.read.bounded().collect(), written: self.written.bounded().collect() }
    }

    pub fn is_bounded(&self) -> bool {
        [&self.read, &self.written].into_iter().all(|runs| runs.bounded().eq(runs.iter()))
    }

    /// The pages that both sets read, and those that both write.
    pub fn common(&self, other: &Self) -> Self {
        Self {
            program: String::new(),
            read: self.read.common(&other.read),
            written: self.written.common(&other.written),
        }
    }

    /// Refuses runs that are out of order, or reach past `pages`.
    pub fn check(&self, pages: u64) -> Result<()> {
        match self.read.ascend_within(pages) && self.written.ascend_within(pages) {
            true => Ok(()),
            false => malformed("a working set is out of order or out of bounds"),
        }
    }
}
