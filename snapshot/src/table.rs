//! Extent tables: where each page of memory or disk is stored.

use std::ops::Range;

use minicbor::{Decode, Encode};

use crate::{Layer, LayerId, Result, malformed};

/// `len` pages from `start` on, stored from page `offset` of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Extent {
    #[n(0)]
    pub start: u64,
    #[n(1)]
    pub len: u64,
    #[n(2)]
    pub layer: LayerId,
    #[n(3)]
    pub offset: u64,
}

/// A run of pages with one source: a layer and the page in it, or none for zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub pages: Range<u64>,
    pub source: Option<(LayerId, u64)>,
}

impl Piece {
    pub fn page_count(&self) -> u64 {
        self.pages.end - self.pages.start
    }
}

/// Extents in ascending order, without overlap. A page in none of them is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Table(#[n(0)] Vec<Extent>);

/// It may be out of order, until it is [checked](Table::check).
impl FromIterator<Extent> for Table {
    fn from_iter<I: IntoIterator<Item = Extent>>(extents: I) -> Self {
        Self(extents.into_iter().collect())
    }
}

impl Table {
    pub fn extents(&self) -> &[Extent] {
        &self.0
    }

    /// Pieces that cover `range` exactly, in order.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = Piece> + '_ {
        let mut rest = &self.0[self.0.partition_point(|extent| extent.start + extent.len <= range.start)..];
        let mut at = range.start;
        std::iter::from_fn(move || {
            if at >= range.end {
                return None;
            }
            let (end, source) = match rest {
                [next, later @ ..] if next.start <= at => {
                    rest = later;
                    (next.start + next.len, Some((next.layer, next.offset + (at - next.start))))
                }
                [next, ..] => (next.start, None),
                [] => (range.end, None),
            };
            let pages = at..end.min(range.end);
            at = pages.end;
            Some(Piece { pages, source })
        })
    }

    /// Those of the [`pieces`](Self::pieces) that `other` has somewhere else, wholly or in part.
    pub fn pieces_unlike<'a>(&'a self, other: &'a Self, range: Range<u64>) -> impl Iterator<Item = Piece> + 'a {
        self.pieces(range).filter(|piece| other.pieces(piece.pages.clone()).next().as_ref() != Some(piece))
    }

    /// Adds `piece`, which lies after every extent so far.
    pub fn push(&mut self, piece: &Piece) {
        let Some((layer, offset)) = piece.source else { return };
        let (start, len) = (piece.pages.start, piece.page_count());
        match self.0.last_mut() {
            Some(last) if (last.start + last.len, last.layer, last.offset + last.len) == (start, layer, offset) => {
                last.len += len;
            }
            _ => self.0.push(Extent { start, len, layer, offset }),
        }
    }

    /// This table with `changes`, which ascend without overlap, laid over it.
    pub fn with(&self, changes: &[Piece]) -> Self {
        let mut table = Self::default();
        let mut at = 0;
        for change in changes {
            self.pieces(at..change.pages.start).for_each(|piece| table.push(&piece));
            table.push(change);
            at = change.pages.end;
        }
        self.pieces(at..u64::MAX).for_each(|piece| table.push(&piece));
        table
    }

    /// Refuses a table that is out of order, or reaches past `pages` or past the end of a layer.
    pub fn check(&self, pages: u64, layers: &[Layer]) -> Result<()> {
        let mut at = 0;
        for extent in &self.0 {
            let fits = |start: u64, limit: u64| start.checked_add(extent.len).is_some_and(|end| end <= limit);
            let in_layer = layers.iter().any(|layer| layer.id == extent.layer && fits(extent.offset, layer.pages));
            if extent.len == 0 || extent.start < at || !fits(extent.start, pages) || !in_layer {
                return malformed(format!("the extent at page {} is out of order or out of bounds", extent.start));
            }
            at = extent.start + extent.len;
        }
        Ok(())
    }
}
