//! Guest memory: one range of the monitor's address space, into which a snapshot's layers are mapped privately.
//!
//! Pages are numbered from the start of that range, so the hole below 4 GiB has no number.

mod fill;

use std::io;
use std::ops::Range;

use cinderbox_snapshot::{Contents, HUGE_PAGES, PAGE, Piece, Space, byte_len};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion, VolatileSlice};

pub use self::fill::Window;
use crate::cpu::Paused;
use crate::error::{Context, Result};
use crate::{layout, to_usize};

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Never unmapped: it lives as long as the monitor.
pub struct Memory {
    start: *mut u8,
    pages: u64,
    guest: GuestMemoryMmap,
    /// Private pages beneath which the base is not mapped.
    copies: Vec<Range<u64>>,
}

impl Memory {
    /// `size` bytes of zeros.
    pub fn new(size: u64) -> Result<Self> {
        let start = reserve(to_usize(size)).host("reserve the guest's memory")?;

        let (mut regions, mut next) = (Vec::new(), start);
        for range in layout::physical(0..size) {
            let len = to_usize(range.end - range.start);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the ranges add up to `size`, so each lies in the mapping, which is never unmapped.
            let mapping = unsafe { MmapRegion::build_raw(next, len, libc::PROT_READ | libc::PROT_WRITE, flags) };
            regions
                .extend(GuestRegionMmap::new(mapping.host("describe the guest's memory")?, GuestAddress(range.start)));
            next = next.wrapping_add(len);
        }
        let guest = GuestMemoryMmap::from_regions(regions).host("describe the guest's memory")?;
        Ok(Self { start, pages: size / PAGE, guest, copies: Vec::new() })
    }

    pub fn guest(&self) -> &GuestMemoryMmap {
        &self.guest
    }

    pub fn all_pages(&self) -> Range<u64> {
        0..self.pages
    }

    /// The monitor's addresses of all pages.
    pub fn addresses(&self) -> Range<u64> {
        self.start.addr() as u64..self.start.addr() as u64 + self.pages * PAGE
    }

    /// Asks for huge pages wherever memory is still anonymous: one fault there does the work of 512.
    /// A host may have none, which only costs time.
    pub fn prefer_huge_pages(&self) {
        let _ = self.advise(self.all_pages(), Advice::LinuxHugepage);
    }

    /// Changes the mappings from those of `old` to those of `new`, where the two differ.
    pub fn remap(&mut self, old: &Contents, new: &Contents) -> Result<()> {
        for piece in new.table(Space::Memory).pieces_unlike(old.table(Space::Memory), self.all_pages()) {
            self.map(&piece, new).host("map the snapshot's memory")?;
        }
        let mut under_copies =
            std::mem::take(&mut self.copies).into_iter().flat_map(|pages| new.table(Space::Memory).pieces(pages));
        under_copies.try_for_each(|piece| self.map(&piece, new)).host("map the snapshot's memory")
    }

    /// Keeps the host from mapping a file's huge page whole, which would hide which of its pages the guest touches.
    pub fn avoid_huge_file_pages(&self, base: &Contents) {
        for extent in base.table(Space::Memory).extents().iter().filter(|extent| extent.len >= HUGE_PAGES) {
            let _ = self.advise(extent.start..extent.start + extent.len, Advice::LinuxNoHugepage);
        }
    }

    /// Whether something other than the base lies beneath `page`.
    pub fn is_copy(&self, page: u64) -> bool {
        self.copies.iter().any(|pages| pages.contains(&page))
    }

    /// Drops the private copies of `pages`, which then read as their mapping does.
    pub fn discard(&self, pages: Range<u64>) -> Result<()> {
        self.advise(pages, Advice::LinuxDontNeed).host("release saved memory")
    }

    /// Maps `pages` ahead, as private copies if they will be `written`. Linux before 5.14 cannot.
    pub fn populate(&self, pages: Range<u64>, written: bool) -> io::Result<()> {
        self.advise(pages, if written { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead })
    }

    /// Makes a fault map no more than its own page, so that the page tables show what the guest touched.
    ///
    /// Linux maps up to 16 pages around a fault in a file, but never past the end of a mapping, and a change of
    /// advice ends one. Large snapshots get wider stripes, to stay within the limit on mappings.
    pub fn stop_fault_around(&self, contents: &Contents) -> Result<()> {
        const MAX_STRIPES: u64 = 40_000;
        let _ = self.advise(self.all_pages(), Advice::LinuxNoHugepage);
        let extents = contents.table(Space::Memory).extents();
        let width = extents.iter().map(|extent| extent.len).sum::<u64>().div_ceil(MAX_STRIPES);
        for extent in extents {
            let end = extent.start + extent.len;
            for start in (extent.start..end).step_by(to_usize(2 * width)) {
                self.advise(start..end.min(start + width), Advice::Random).host("record the working set")?;
            }
        }
        Ok(())
    }

    /// The bytes of `pages`. Devices run on the calling thread, so with the vCPUs paused nothing changes them.
    pub fn bytes<'a>(&'a self, pages: Range<u64>, _: &'a Paused<'_>) -> &'a [u8] {
        let (address, len) = self.span(pages);
        // SAFETY: the span is mapped, and the borrow of `Paused` keeps the guest from running.
        unsafe { std::slice::from_raw_parts(address.cast(), len) }
    }

    /// Has the next [`remap`](Self::remap) take `new` for what is mapped now. Where that differs from `old`, the guest's
    /// pages are private.
    pub fn defer_remap(&mut self, old: &Contents, new: &Contents) {
        let differing = new.table(Space::Memory).pieces_unlike(old.table(Space::Memory), self.all_pages());
        self.copies.extend(differing.map(|piece| piece.pages));
    }

    /// Maps `pages` of `contents` in place of the private ones, if those are still the same.
    pub fn share(&self, pages: Range<u64>, contents: &Contents, paused: &Paused<'_>) -> io::Result<()> {
        const CHUNK: u64 = 16;
        let mut stored = vec![0; byte_len(CHUNK)];
        for (first, ours) in
            pages.clone().step_by(to_usize(CHUNK)).zip(self.bytes(pages.clone(), paused).chunks(stored.len()))
        {
            contents.read(Space::Memory, first, &mut stored[..ours.len()])?;
            if stored[..ours.len()] != *ours {
                return Ok(());
            }
        }
        contents.table(Space::Memory).pieces(pages).try_for_each(|piece| self.map(&piece, contents))
    }

    /// A copy of `pages` in `buffer`. The guest may be changing them.
    pub fn copy_out<'a>(&self, pages: Range<u64>, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        let (address, len) = self.span(pages);
        buffer.resize(buffer.len().max(len), 0);
        // SAFETY: the span is mapped, and no Rust reference to it exists.
        unsafe { VolatileSlice::new(address.cast(), len) }.copy_to(&mut buffer[..len]);
        &buffer[..len]
    }

    fn map(&self, piece: &Piece, contents: &Contents) -> io::Result<()> {
        let (address, len) = self.span(piece.pages.clone());
        let flags = PRIVATE | MapFlags::FIXED;
        if let Some((layer, offset)) = piece.source {
            // SAFETY: this replaces only guest memory, to which no Rust reference exists.
            unsafe { mm::mmap(address, len, READ_WRITE, flags, contents.file(layer), offset * PAGE) }?;
        } else {
            // SAFETY: as above.
            unsafe { mm::mmap_anonymous(address, len, READ_WRITE, flags) }?;
            let _ = self.advise(piece.pages.clone(), Advice::LinuxHugepage);
        }
        Ok(())
    }

    fn advise(&self, pages: Range<u64>, advice: Advice) -> io::Result<()> {
        let (address, len) = self.span(pages);
        // SAFETY: the span is guest memory, whose contents no Rust code relies on.
        Ok(unsafe { mm::madvise(address, len, advice) }?)
    }

    fn span(&self, pages: Range<u64>) -> (*mut std::ffi::c_void, usize) {
        assert!(pages.start <= pages.end && pages.end <= self.pages, "pages {pages:?} are not guest memory");
        (self.start.wrapping_add(byte_len(pages.start)).cast(), byte_len(pages.end - pages.start))
    }
}

/// Maps at least `len` bytes, aligned to a huge page: KVM maps one only where guest and host agree on its alignment.
fn reserve(len: usize) -> io::Result<*mut u8> {
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let room = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len + HUGE_PAGE, READ_WRITE, PRIVATE) }?.cast::<u8>();
    Ok(room.map_addr(|address| address.next_multiple_of(HUGE_PAGE)))
}
