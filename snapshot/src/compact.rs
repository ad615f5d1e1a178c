//! Compaction: a restore opens every layer and maps every extent, so their numbers have caps.

use std::io;
use std::ops::Range;

use crate::{Contents, HUGE_PAGES, Layer, LayerId, LayerWriter, Piece, Space, Table};

const SPACES: [Space; 2] = [Space::Memory, Space::Disk];

/// A layer of which less than one part in so many is in use goes, if that frees at least so many pages.
const SPARSE: (u64, u64) = (8, 4096);

/// The most layers in a snapshot, and the most extents in each of its tables. Both are at least 2.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub layers: usize,
    pub extents: usize,
}

impl Caps {
    /// What a save leaves behind.
    pub const SAVED: Self = Self { layers: 8, extents: 512 };
    /// What the format allows. Linux lets a process have 65,530 mappings, and an extent may take two.
    pub const FORMAT: Self = Self { layers: 64, extents: 16_384 };
}

impl Contents {
    pub fn exceeds(&self, caps: Caps) -> bool {
        self.layers().len() > caps.layers
            || SPACES.iter().any(|&space| self.table(space).extents().len() > caps.extents)
    }

    /// Whether a large layer holds little but what has been overwritten or freed.
    pub fn has_waste(&self) -> bool {
        self.layers().iter().any(|layer| self.is_waste(layer))
    }

    /// The same pages within `caps`, and without [waste](Self::has_waste). The smallest layers and the shortest extents
    /// are copied into `writer`.
    pub fn compact(&self, caps: Caps, mut writer: LayerWriter) -> io::Result<Self> {
        let kept = self.layers_to_keep(caps.layers);
        let mut changes: [Vec<Piece>; 2] = Default::default();
        for space in SPACES {
            for pages in ranges_to_copy(self.table(space), &kept, caps.extents) {
                changes[space as usize].push(self.copy(space, pages, &mut writer)?);
            }
        }
        self.with(&changes, writer)
    }

    /// Every page that the tables use, in one new layer: nothing that was overwritten is left in it.
    pub fn flatten(&self, writer: LayerWriter) -> io::Result<Self> {
        self.rewrite(1, u64::MAX, writer)
    }

    /// Like [`flatten`](Self::flatten), but memory, which has `pages`, is stored in whole and aligned huge pages.
    /// A host that caches the layer in huge pages can then map 2 MiB with one fault.
    pub fn align(&self, pages: u64, writer: LayerWriter) -> io::Result<Self> {
        self.rewrite(HUGE_PAGES, pages, writer)
    }

    /// Copies every extent, those of memory widened to multiples of `unit` pages up to `limit`.
    fn rewrite(&self, unit: u64, limit: u64, mut writer: LayerWriter) -> io::Result<Self> {
        let mut changes: [Vec<Piece>; 2] = Default::default();
        for (space, unit, limit) in [(Space::Memory, unit, limit), (Space::Disk, 1, u64::MAX)] {
            let mut copied = 0;
            for extent in self.table(space).extents() {
                let end = (extent.start + extent.len).next_multiple_of(unit).min(limit);
                let pages = (extent.start / unit * unit).max(std::mem::replace(&mut copied, end))..end;
                if !pages.is_empty() {
                    changes[space as usize].push(self.copy(space, pages, &mut writer)?);
                }
            }
        }
        self.with(&changes, writer)
    }

    /// All layers if there is room for one more. Otherwise the larger half, so that the next saves have room too.
    fn layers_to_keep(&self, cap: usize) -> Vec<LayerId> {
        let mut layers: Vec<_> = self.layers().iter().filter(|it| !self.is_waste(it)).map(|layer| layer.id).collect();
        if layers.len() >= cap {
            layers.sort_by_cached_key(|&id| std::cmp::Reverse(self.pages_used(id)));
            layers.truncate(cap / 2);
        }
        layers
    }

    fn is_waste(&self, layer: &Layer) -> bool {
        let ((parts, least), used) = (SPARSE, self.pages_used(layer.id));
        used * parts < layer.pages && layer.pages - used >= least
    }

    fn pages_used(&self, id: LayerId) -> u64 {
        let extents = SPACES.iter().flat_map(|&space| self.table(space).extents());
        extents.filter(|used| used.layer == id).map(|used| used.len).sum()
    }
}

/// The ranges that, each made one extent of a new layer, leave at most `cap` extents and only `kept` old layers.
fn ranges_to_copy(table: &Table, kept: &[LayerId], cap: usize) -> Vec<Range<u64>> {
    let (Some(first), Some(last)) = (table.extents().first(), table.extents().last()) else { return Vec::new() };
    let pieces: Vec<Piece> = table.pieces(first.start..last.start + last.len).collect();
    let evicted = |piece: &Piece| piece.source.is_some_and(|(layer, _)| !kept.contains(&layer));
    // Neighbouring pieces shorter than this are merged. Once it passes the longest, one extent is left.
    let mut short = 0;
    loop {
        let merges = |piece: &Piece| piece.page_count() < short || evicted(piece);
        let (mut ranges, mut extents) = (Vec::new(), 0);
        for group in pieces.chunk_by(|a, b| merges(a) && merges(b)) {
            let mut stored = group.iter().filter(|piece| piece.source.is_some());
            let Some(first) = stored.next() else { continue };
            extents += 1;
            if let Some(last) = stored.next_back().or(evicted(first).then_some(first)) {
                ranges.push(first.pages.start..last.pages.end);
            }
        }
        if extents <= cap {
            return ranges;
        }
        short += 1 + short / 4;
    }
}
