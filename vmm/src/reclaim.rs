//! Takes back the memory that a guest has no use for. The other side is `kernel-config/page_reporting.c`.
//!
//! The guest asks which pages cost the host something, and then names those of them that are free. Its vCPU waits
//! meanwhile, so nothing is ever in flight. A released page reads as zeros or as its layer does, and both are the
//! guest's own: one that lies loses only its data.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use cinderbox_snapshot::{HUGE_PAGES, PAGE, Table, byte_len, split_at_huge_pages};
use rustix::mm::Advice;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};
use zerocopy::IntoBytes;

use crate::pagemap::{Backing, Pagemap};

/// The guest writes the address of a message here.
pub const PORT: u16 = 0x520;
const LIST_BLOCKS: u32 = 1;
const LIST_PAGES: u32 = 2;
const RELEASE: u32 = 3;
const SLEEP: u32 = 4;
const MAX_RUNS: usize = 254;
/// The most pages that one message lists or releases, so that it holds no pause up.
const WINDOW: u64 = 128 * HUGE_PAGES;
/// Each may add two mappings to the monitor.
const MAX_SPLIT: usize = 4096;

/// The action and the count of runs; the frame at which a list goes on, in two halves; and each run's frame and length.
type Message = [[u32; 2]; 2 + MAX_RUNS];

/// A block is the span of one huge page.
pub struct Reclaimer {
    /// Its regions follow one another in the monitor's addresses.
    guest: GuestMemoryMmap,
    pagemap: Arc<Pagemap>,
    stored: Table,
    /// The blocks that were free at some time since `stored` was saved. Only what has been written since matters.
    released: BTreeSet<u64>,
    /// The blocks that were released in part, and that the host must not fill up to a huge page again.
    split: BTreeSet<u64>,
}

impl Reclaimer {
    /// `stored` is the table from which the guest's memory is mapped.
    pub fn new(guest: GuestMemoryMmap, pagemap: Arc<Pagemap>, stored: Table) -> Self {
        Self { guest, pagemap, stored, released: BTreeSet::new(), split: BTreeSet::new() }
    }

    /// Acts on the message at `address`, unless it makes no sense. Says whether the guest is about to sleep.
    pub fn serve(&mut self, address: u32) -> bool {
        let (address, mut message): (_, Message) = (GuestAddress(address.into()), [[0; 2]; _]);
        if self.guest.read_slice(message.as_mut_bytes(), address).is_err() {
            return false;
        }
        let ([action, count], [from, _]) = (message[0], message[1]);
        if action == RELEASE {
            let mut left = WINDOW;
            for &[frame, len] in message[2..].iter().take(count as usize) {
                let len = u64::from(len).min(left);
                left -= len;
                self.release(frame.into(), len);
            }
        } else if matches!(action, LIST_BLOCKS | LIST_PAGES) {
            let (runs, next) = self.list(from.into(), action == LIST_BLOCKS);
            let low = |number: u64| u32::try_from(number).expect("no machine has 2^32 pages");
            (message[0], message[1]) = ([action, low(runs.len() as u64)], [low(next), 0]);
            message[2..].iter_mut().zip(&runs).for_each(|(to, run)| *to = [run.start, run.end - run.start].map(low));
            let _ = self.guest.write_slice(message[..2 + runs.len()].as_bytes(), address);
        }
        action == SLEEP
    }

    /// The pages that a save can leave out, given the `changed` ones. Both are in order.
    pub fn unused(&self, changed: &[Range<u64>]) -> Vec<Range<u64>> {
        let mut unused = Vec::new();
        for block in &self.released {
            let (mut at, end) = (block * HUGE_PAGES, (block + 1) * HUGE_PAGES);
            let within = &changed[changed.partition_point(|run| run.end <= at)..];
            for run in within.iter().take_while(|run| run.start < end) {
                unused.push(at..run.start);
                at = run.end;
            }
            unused.push(at..end);
        }
        unused.retain(|pages| !pages.is_empty());
        unused
    }

    /// Call it before `pages` are mapped from a layer, which hides that they were written.
    pub fn keep(&mut self, pages: Range<u64>) {
        split_at_huge_pages(pages).for_each(|part| _ = self.released.remove(&(part.start / HUGE_PAGES)));
    }

    pub fn rebase(&mut self, stored: Table) {
        (self.stored, self.released) = (stored, BTreeSet::new());
    }

    /// Runs of frames from `from` on, and where the list goes on, which is 0 at its end.
    fn list(&self, from: u64, in_blocks: bool) -> (Vec<Range<u64>>, u64) {
        let Some(region) = self.guest.iter().find(|region| frames(region).end > from) else { return (Vec::new(), 0) };
        let start = frames(region).start.max(if in_blocks { from / HUGE_PAGES * HUGE_PAGES } else { from });
        let len = WINDOW.min(frames(region).end - start);
        let first = self.page(region, start);
        let address = self.address(first).addr() as u64;
        let mut runs = self.pagemap.find(address..address + len * PAGE, Backing::Private).unwrap_or_default();
        if in_blocks {
            let stored = self.stored.pieces(first..first + len).filter(|piece| piece.source.is_some());
            let stored = stored.flat_map(|piece| split_at_huge_pages(piece.pages));
            let stored = stored.filter(|part| !self.released.contains(&(part.start / HUGE_PAGES)));
            let held = runs.into_iter().flat_map(split_at_huge_pages).map(|part| part.start);
            let blocks: BTreeSet<_> =
                held.chain(stored.map(|part| part.start - first)).map(|at| at / HUGE_PAGES).collect();
            runs = blocks.iter().map(|block| block * HUGE_PAGES..len.min((block + 1) * HUGE_PAGES)).collect();
        }
        let next = start + runs.get(MAX_RUNS).map_or(len, |run| run.start);
        let is_last = self.guest.iter().all(|region| frames(region).end <= next);
        let runs = runs.iter().take(MAX_RUNS).map(|run| start + run.start..start + run.end);
        (runs.collect(), if is_last { 0 } else { next })
    }

    fn release(&mut self, frame: u64, len: u64) {
        let holds_all =
            |region: &&GuestRegionMmap| frames(region).contains(&frame) && frame + len <= frames(region).end;
        let Some(region) = self.guest.iter().find(holds_all).filter(|_| len > 0) else { return };
        let (first, end) = (self.page(region, frame), self.page(region, frames(region).end));
        for part in split_at_huge_pages(first..first + len) {
            let block = part.start / HUGE_PAGES;
            let span = block * HUGE_PAGES..end.min((block + 1) * HUGE_PAGES);
            if part.end - part.start == HUGE_PAGES {
                self.released.insert(block);
                if self.split.remove(&block) {
                    self.advise(span, Advice::LinuxHugepage);
                }
            } else if self.split.len() < MAX_SPLIT && self.split.insert(block) {
                self.advise(span, Advice::LinuxNoHugepage);
                // This splits a huge page at once. Otherwise its released part stays in use until memory runs short.
                self.advise(part, Advice::LinuxCold);
            }
        }
        self.advise(first..first + len, Advice::LinuxDontNeed);
    }

    /// The number by which snapshots know a `frame` of `region`.
    fn page(&self, region: &GuestRegionMmap, frame: u64) -> u64 {
        (region.as_ptr().addr() - self.address(0).addr()) as u64 / PAGE + frame - frames(region).start
    }

    fn address(&self, page: u64) -> *mut u8 {
        self.guest.iter().next().expect("a guest has memory").as_ptr().wrapping_add(byte_len(page))
    }

    fn advise(&self, pages: Range<u64>, advice: Advice) {
        // SAFETY: the pages lie in one region of guest memory. A reference to that exists only while no vCPU runs.
        let _ =
            unsafe { rustix::mm::madvise(self.address(pages.start).cast(), byte_len(pages.end - pages.start), advice) };
    }
}

fn frames(region: &GuestRegionMmap) -> Range<u64> {
    region.start_addr().0 / PAGE..(region.start_addr().0 + region.len()) / PAGE
}
