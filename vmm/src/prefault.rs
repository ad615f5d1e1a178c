//! Maps the pages that a restored guest is expected to touch before it runs. Each would otherwise cost a VM exit
//! and a fault in the host. Old hosts lack the calls, and then the guest simply faults.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use cinderbox_snapshot::{Contents, HUGE_PAGES, PAGE, Space, WorkingSet, split_at_huge_pages};
use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;

use crate::error::{Cause, Context, Result};
use crate::fault_around::FaultAround;
use crate::memory::{Memory, Window};
use crate::pagemap::Pagemap;
use crate::vm::Vm;
use crate::{layout, measure};

/// `_IOWR(KVMIO, 0xd5, struct kvm_pre_fault_memory)`, since Linux 6.11.
const KVM_PRE_FAULT_MEMORY: libc::c_ulong = 0xc040_aed5;

/// Copying the span of a huge page takes about as long as mapping this many pages that are only read. A written page
/// counts twice.
const COPY_COST: u64 = 112;
/// A copy takes memory, so where nothing is written it has to save more.
const READ_ONLY_COPY_COST: u64 = 160;
/// Reading this many pages takes about as long as mapping them.
const LONGEST_READ: u64 = 2;
/// The same for pages that will be written, and so copied anyway.
const LONGEST_WRITTEN_READ: u64 = 8;

pub struct Prefault {
    /// Whether KVM maps pages into the guest on request.
    is_possible: bool,
    /// The pages to ask it for.
    runs: Vec<Range<u64>>,
}

/// The part of a working set that lies in the span of one huge page.
#[derive(Default)]
struct Block {
    read: Vec<Range<u64>>,
    written: Vec<Range<u64>>,
}

/// By the number of their huge page.
type Blocks = BTreeMap<u64, Block>;

impl Block {
    fn is_worth_copying(&self, base: &Contents, span: Range<u64>, window: &mut Window<'_>) -> bool {
        let pages = |runs: &[Range<u64>]| runs.iter().map(|run| run.end - run.start).sum::<u64>();
        let mut extents = base.table(Space::Memory).pieces(span).filter(|piece| piece.source.is_some());
        if self.written.is_empty() {
            let is_one_fault = |piece| window.show(&piece, base).is_some_and(|_| piece.page_count() == HUGE_PAGES);
            return pages(&self.read) > READ_ONLY_COPY_COST && !extents.next().is_none_or(is_one_fault);
        }
        // Where all is zero, the first write would get a huge page in any case.
        let extents = extents.count() as u64;
        extents == 0 || pages(&self.read) + 2 * pages(&self.written) + extents / 2 > COPY_COST
    }

    fn writes_all(&self, pages: &Range<u64>) -> bool {
        let next = self.written.get(self.written.partition_point(|run| run.end < pages.end));
        next.is_some_and(|run| run.start <= pages.start)
    }
}

impl Prefault {
    pub fn new(vm: &Vm) -> Self {
        Self { is_possible: vm.0.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0, runs: Vec::new() }
    }

    /// Puts `base` into new `memory`, with `set` mapped. KVM's pre-fault never breaks copy-on-write, so the private
    /// copies are made here. `fault_around` is stopped, if it is given.
    pub fn fill(
        &mut self,
        memory: &mut Memory,
        pagemap: &Pagemap,
        base: &Contents,
        set: &WorkingSet,
        fault_around: Option<FaultAround>,
    ) -> Result<()> {
        set.check(memory.all_pages().end).map_err(|error| Cause::State.error(error))?;
        let mut blocks = blocks(set);
        // A guest that may stay idle has a set with nothing written, and shares all that it reads.
        let may_copy = set.written.iter().next().is_some();
        if may_copy {
            self.copy(memory, pagemap, base, &mut blocks).host("copy the working set")?;
        }
        measure::step("copy memory");
        let will_be_written =
            |pages: &Range<u64>| blocks.get(&(pages.start / HUGE_PAGES)).is_some_and(|block| block.writes_all(pages));
        let is_worth_reading = |pages: &Range<u64>| {
            may_copy
                && pages.end - pages.start <= if will_be_written(pages) { LONGEST_WRITTEN_READ } else { LONGEST_READ }
        };
        memory.map_base(base, is_worth_reading).host("map the snapshot's memory")?;
        if let Some(fault_around) = fault_around {
            memory.avoid_huge_file_pages(base);
            fault_around.stop_in(memory.addresses());
        }
        measure::step("map memory");
        // It is only a hint, and an old host cannot follow it.
        let _ = blocks.into_values().try_for_each(|block| self.populate(memory, pagemap, block));
        measure::step("populate memory");
        Ok(())
    }

    /// Removes the blocks that it has copied.
    fn copy(&mut self, memory: &mut Memory, pagemap: &Pagemap, base: &Contents, blocks: &mut Blocks) -> io::Result<()> {
        let mut window = Window::new(pagemap);
        for (index, block) in &*blocks {
            let span = index * HUGE_PAGES..(index + 1) * HUGE_PAGES;
            if span.end <= memory.all_pages().end && block.is_worth_copying(base, span.clone(), &mut window) {
                if !memory.copy_to_huge_page(span.clone(), base, &mut window)? {
                    break;
                }
                self.runs.push(span.start..span.start + 1);
            }
        }
        self.runs.iter().for_each(|copied| drop(blocks.remove(&(copied.start / HUGE_PAGES))));
        Ok(())
    }

    fn populate(&mut self, memory: &Memory, pagemap: &Pagemap, Block { read, written }: Block) -> io::Result<()> {
        if let Some(first) = read.first().filter(|_| written.is_empty()).map(|run| run.start..run.start + 1) {
            memory.populate(first.clone(), false)?;
            // Where the page cache has a huge page, as it may for a template's kernel, one fault maps all of it.
            if pagemap.is_huge(memory.addresses().start + first.start * PAGE) {
                self.runs.push(first);
                return Ok(());
            }
        }
        written.iter().try_for_each(|run| memory.populate(run.clone(), true))?;
        if !self.is_possible {
            return read.into_iter().try_for_each(|run| memory.populate(run, false));
        }
        // Read and written runs that touch take one request.
        let mut runs = [read, written].concat();
        runs.sort_unstable_by_key(|run| run.start);
        let touching = runs.chunk_by(|run, next| run.end == next.start);
        self.runs.extend(touching.map(|runs| runs[0].start..runs[runs.len() - 1].end));
        Ok(())
    }

    pub fn map_into_guest(self, vcpu: &VcpuFd) {
        let runs = self.runs.iter().filter(|_| self.is_possible);
        for range in runs.flat_map(|run| layout::physical(run.start * PAGE..run.end * PAGE)) {
            let (gpa, size) = (range.start, range.end - range.start);
            let mut request = kvm_pre_fault_memory { gpa, size, ..Default::default() };
            // SAFETY: the kernel reads and updates only `request`.
            if unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &raw mut request) } < 0 {
                // It needs two-dimensional paging, for one.
                return;
            }
        }
    }
}

fn blocks(set: &WorkingSet) -> Blocks {
    let mut blocks = BTreeMap::<u64, Block>::new();
    for (run, is_written) in set.written.iter().map(|run| (run, true)).chain(set.read.iter().map(|run| (run, false))) {
        for part in split_at_huge_pages(run) {
            let Block { read, written } = blocks.entry(part.start / HUGE_PAGES).or_default();
            if is_written { written } else { read }.push(part);
        }
    }
    blocks
}
