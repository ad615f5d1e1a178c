//! Puts a snapshot into new memory with few faults and few mappings, before the guest or a device has run.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use cinderbox_snapshot::{Contents, HUGE_PAGES, LayerId, PAGE, Piece, Space, byte_len};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{HUGE_PAGE, Memory, PRIVATE, reserve};
use crate::pagemap::Pagemap;

impl Memory {
    /// Reads `pages` of `base`, which are the span of one huge page, if the host backs that with a huge page.
    /// Call it before [`map_base`](Self::map_base), and in ascending order.
    pub fn copy_to_huge_page(
        &mut self,
        pages: Range<u64>,
        base: &Contents,
        window: &mut Window<'_>,
    ) -> io::Result<bool> {
        let first = pages.start..pages.start + 1;
        if self.populate(first, true).is_err() || !window.pagemap.is_huge(self.addresses().start + pages.start * PAGE) {
            self.advise(pages, Advice::LinuxDontNeed)?;
            return Ok(false);
        }
        for piece in base.table(Space::Memory).pieces(pages.clone()) {
            match window.show(&piece, base) {
                Some(cached) => self.unused(piece.pages).copy_from_slice(cached),
                None => self.read(&piece, base)?,
            }
        }
        self.copies.push(pages);
        Ok(true)
    }

    /// Maps `base` around the copies. A later layer's extent is read instead if it `is_worth_reading`.
    pub fn map_base(&mut self, base: &Contents, is_worth_reading: impl Fn(&Range<u64>) -> bool) -> io::Result<()> {
        let Some(largest) = base.layers().into_iter().max_by_key(|layer| layer.pages) else { return Ok(()) };
        let mut start = 0;
        for copy in self.copies.clone().into_iter().chain(std::iter::once(self.pages..self.pages)) {
            let (under, over) = stack(base.table(Space::Memory).pieces(start..copy.start), largest.id);
            under.iter().try_for_each(|piece| self.map(piece, base))?;
            for piece in over {
                if is_worth_reading(&piece.pages) {
                    self.read(&piece, base)?;
                    self.copies.push(piece.pages);
                } else {
                    self.map(&piece, base)?;
                }
            }
            start = copy.end;
        }
        Ok(())
    }

    fn read(&mut self, piece: &Piece, base: &Contents) -> io::Result<()> {
        let Some((layer, offset)) = piece.source else { return Ok(()) };
        base.file(layer).read_exact_at(self.unused(piece.pages.clone()), offset * PAGE)
    }

    fn unused(&mut self, pages: Range<u64>) -> &mut [u8] {
        let (address, len) = self.span(pages);
        // SAFETY: the span is mapped, and all of this module runs before the guest or a device does.
        unsafe { std::slice::from_raw_parts_mut(address.cast(), len) }
    }
}

/// Splits `pieces` into mappings of the layer `bottom`, and the other pieces, which go over them. Where a later save has
/// only replaced a part of that layer's extent, one mapping serves for what is left on both sides.
fn stack(pieces: impl Iterator<Item = Piece>, bottom: LayerId) -> (Vec<Piece>, Vec<Piece>) {
    let (mut under, mut over, mut may_grow) = (Vec::<Piece>::new(), Vec::new(), false);
    for piece in pieces {
        match piece.source {
            None => may_grow = false,
            Some((layer, _)) if layer != bottom => over.push(piece),
            Some((_, offset)) => {
                let leads_here = |last: &&mut Piece| {
                    last.source.is_some_and(|(_, first)| first + (piece.pages.start - last.pages.start) == offset)
                };
                match under.last_mut().filter(|last| may_grow && leads_here(last)) {
                    Some(last) => last.pages.end = piece.pages.end,
                    None => under.push(piece),
                }
                may_grow = true;
            }
        }
    }
    (under, over)
}

/// Shows one huge page of the host's page cache at a time. Copying from it is quicker than `pread`, which looks each of
/// its 512 pages up.
pub struct Window<'a> {
    pagemap: &'a Pagemap,
    /// Reserved at the first use, and never unmapped.
    start: Option<*mut u8>,
    /// The layer and the page in it that were last tried, and whether they are in view.
    tried: Option<((LayerId, u64), bool)>,
}

impl<'a> Window<'a> {
    pub fn new(pagemap: &'a Pagemap) -> Self {
        Self { pagemap, start: None, tried: None }
    }

    /// The bytes of `piece`, which lies in the span of one huge page, if the host caches them in one.
    pub fn show(&mut self, piece: &Piece, base: &Contents) -> Option<&[u8]> {
        let within = piece.pages.start % HUGE_PAGES;
        // Only a template's layer is aligned, and only that is cached so.
        let (layer, offset) = piece.source.filter(|(_, offset)| offset % HUGE_PAGES == within)?;
        let place = (layer, offset - within);
        if self.tried.is_none_or(|(tried, _)| tried != place) {
            self.tried = Some((place, self.move_to(base.file(layer), offset - within).unwrap_or(false)));
        }
        let start = self.start.filter(|_| self.tried == Some((place, true)))?.wrapping_add(byte_len(within));
        // SAFETY: a whole huge page is mapped there until the next call, and layers never change.
        Some(unsafe { std::slice::from_raw_parts(start, byte_len(piece.page_count())) })
    }

    fn move_to(&mut self, file: &File, page: u64) -> io::Result<bool> {
        let start = self.start.map_or_else(|| reserve(HUGE_PAGE), Ok)?;
        self.start = Some(start);
        // SAFETY: these replace and populate only the window, to which no reference is left.
        unsafe {
            mm::mmap(start.cast(), HUGE_PAGE, ProtFlags::READ, PRIVATE | MapFlags::FIXED, file, page * PAGE)?;
            mm::madvise(start.cast(), byte_len(1), Advice::LinuxPopulateRead)?;
        }
        Ok(self.pagemap.is_huge(start.addr() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_mapping_lies_under_later_changes_but_never_under_zeros_or_across_a_jump() {
        let piece = |pages, layer, offset| Piece { pages, source: (layer > 0).then_some((LayerId(layer), offset)) };
        let changes = [piece(2..3, 2, 0), piece(5..7, 3, 0), piece(12..13, 2, 1)];
        let [first, second, third] = changes.clone();
        let pieces = [
            piece(0..2, 1, 100),
            first,
            piece(3..5, 1, 103),
            second,
            piece(7..8, 1, 107),
            piece(8..10, 0, 0),
            piece(10..12, 1, 110),
            third,
            piece(13..14, 1, 112),
        ];
        let under = vec![piece(0..8, 1, 100), piece(10..12, 1, 110), piece(13..14, 1, 112)];
        assert_eq!(stack(pieces.into_iter(), LayerId(1)), (under, changes.into()));
    }
}
