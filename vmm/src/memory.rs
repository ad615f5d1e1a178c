//! Guest memory: one range of the monitor's address space, into which a snapshot's layers are mapped privately.
//!
//! Pages are numbered from the start of that range, so the hole below 4 GiB has no number.

use std::io;
use std::ops::Range;

use cinderbox_snapshot::{Contents, PAGE, Piece, Space, byte_len};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::cpu::Paused;
use crate::error::{Context, Result};
use crate::pagemap::Pagemap;
use crate::{layout, to_usize};

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Never unmapped: it lives as long as the monitor.
pub struct Memory {
    start: *mut u8,
    pages: u64,
    guest: GuestMemoryMmap,
    /// Anonymous copies that stand where the base's files would be mapped.
    copies: Vec<Range<u64>>,
}

impl Memory {
    /// `size` bytes of zeros.
    pub fn new(size: u64) -> Result<Self> {
        let (_, start) = reserve(to_usize(size)).host("reserve the guest's memory")?;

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
        for piece in new.table(Space::Memory).pieces(self.all_pages()) {
            if old.table(Space::Memory).pieces(piece.pages.clone()).next().as_ref() != Some(&piece) {
                self.map(&piece, new).host("map the snapshot's memory")?;
            }
        }
        let mut under_copies =
            std::mem::take(&mut self.copies).into_iter().flat_map(|pages| new.table(Space::Memory).pieces(pages));
        under_copies.try_for_each(|piece| self.map(&piece, new)).host("map the snapshot's memory")
    }

    /// Replaces `pages`, which are one huge page, by a private copy, if the host backs that with a huge page.
    /// Call it before the guest or a device has run.
    pub fn copy_to_huge_page(&mut self, pages: Range<u64>, pagemap: &Pagemap) -> io::Result<bool> {
        let (original, len) = self.span(pages.clone());
        let (room, copy) = reserve(len)?;
        // SAFETY: `copy` is a new mapping, which nothing refers to.
        let advise = |len: usize, advice: Advice| unsafe { mm::madvise(copy.cast(), len, advice) }.is_ok();
        let is_huge = advise(len, Advice::LinuxHugepage)
            && advise(byte_len(1), Advice::LinuxPopulateWrite)
            && pagemap.is_huge(copy.addr() as u64);
        // Populating first turns a file that cannot be read into an error, where the copy would get SIGBUS.
        let copies = is_huge && self.populate(pages.clone(), false).is_ok();
        if copies {
            // SAFETY: both ranges are mapped and apart, and nothing else uses guest memory yet.
            unsafe {
                std::ptr::copy_nonoverlapping(original.cast(), copy, len);
                mm::mremap_fixed(copy.cast(), len, len, MremapFlags::MAYMOVE, original)?;
            }
            self.copies.push(pages);
        }
        // SAFETY: what is left of the new mapping is unused. No other thread exists that could have mapped into it.
        unsafe { mm::munmap(room.cast(), len + HUGE_PAGE) }?;
        Ok(copies)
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

/// Maps `len` bytes and a huge page more. Returns the mapping, and its first address that is aligned to a huge page:
/// KVM maps one only where guest and host agree on its alignment.
fn reserve(len: usize) -> io::Result<(*mut u8, *mut u8)> {
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let room = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len + HUGE_PAGE, READ_WRITE, PRIVATE) }?.cast::<u8>();
    Ok((room, room.map_addr(|address| address.next_multiple_of(HUGE_PAGE))))
}
