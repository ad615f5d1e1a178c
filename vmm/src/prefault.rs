//! Maps a working set ahead: first into the monitor, and then into the guest, which saves an exit for each page.
//! All of it is optional. Whatever a host refuses, the guest faults in itself.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::AsRawFd;

use cinderbox_snapshot::{HUGE_PAGES, PAGE, WorkingSet};
use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;

use crate::error::{Cause, Context, Result};
use crate::layout;
use crate::memory::Memory;
use crate::pagemap::Pagemap;
use crate::vm::Vm;

/// `_IOWR(KVMIO, 0xd5, struct kvm_pre_fault_memory)`, since Linux 6.11.
const KVM_PRE_FAULT_MEMORY: libc::c_ulong = 0xc040_aed5;

/// From this many pages in a huge page's span, copying all of it is quicker than a fault for each.
const DENSE: u64 = 64;

/// The runs of pages that the monitor has mapped, and the guest has not.
#[derive(Default)]
pub struct Prefault(Vec<Range<u64>>);

/// The part of a working set that lies in the span of one huge page.
#[derive(Default)]
struct Block {
    read: Vec<Range<u64>>,
    written: Vec<Range<u64>>,
}

impl Prefault {
    /// Maps `set` into the monitor. KVM's pre-fault never breaks copy-on-write, so the private copies are made here.
    pub fn populate(memory: &mut Memory, pagemap: &Pagemap, set: &WorkingSet) -> Result<Self> {
        set.check(memory.all_pages().end).map_err(|error| Cause::State.error(error))?;
        let (mut mapped, mut has_huge_pages) = (Vec::new(), true);
        for (index, Block { read, written }) in blocks(set) {
            let span = index * HUGE_PAGES..(index + 1) * HUGE_PAGES;
            let pages: u64 = read.iter().chain(&written).map(|run| run.end - run.start).sum();
            if has_huge_pages && !written.is_empty() && pages >= DENSE && span.end <= memory.all_pages().end {
                has_huge_pages = memory.copy_to_huge_page(span.clone(), pagemap).host("copy the working set")?;
                if has_huge_pages {
                    mapped.push(span.start..span.start + 1);
                    continue;
                }
            }
            let runs = written.iter().map(|run| (run, true)).chain(read.iter().map(|run| (run, false)));
            for (position, (run, is_written)) in runs.enumerate() {
                if memory.populate(run.clone(), is_written).is_err() {
                    return Ok(Self(mapped));
                }
                mapped.push(run.clone());
                // Where the page cache has a huge page, as it may for a template's kernel, one fault maps all of it.
                if position == 0 && !is_written && pagemap.is_huge(memory.addresses().start + run.start * PAGE) {
                    break;
                }
            }
        }
        Ok(Self(mapped))
    }

    pub fn map_into_guest(self, vm: &Vm, vcpu: &VcpuFd) {
        if vm.0.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) <= 0 {
            return;
        }
        for range in self.0.iter().flat_map(|run| layout::physical(run.start * PAGE..run.end * PAGE)) {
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

fn blocks(set: &WorkingSet) -> BTreeMap<u64, Block> {
    let mut blocks = BTreeMap::<u64, Block>::new();
    for (run, is_written) in set.written.iter().map(|run| (run, true)).chain(set.read.iter().map(|run| (run, false))) {
        for index in run.start / HUGE_PAGES..run.end.div_ceil(HUGE_PAGES) {
            let Block { read, written } = blocks.entry(index).or_default();
            let part = run.start.max(index * HUGE_PAGES)..run.end.min((index + 1) * HUGE_PAGES);
            if is_written { written } else { read }.push(part);
        }
    }
    blocks
}
