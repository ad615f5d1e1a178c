//! Extent tables.

use std::ops::Range;

use cinderbox_snapshot::{Error, Layer, LayerId, Piece, Table};
use proptest::prelude::*;

use crate::seeded;

const LAYER: Layer = Layer { id: LayerId(1), pages: 10, crc32: 0 };

fn stored(pages: Range<u64>, offset: u64) -> Piece {
    Piece { pages, source: Some((LAYER.id, offset)) }
}

fn zeros(pages: Range<u64>) -> Piece {
    Piece { pages, source: None }
}

/// A table of any extents, as a forged file would hold them: start, length, layer and offset.
pub fn forged(extents: &[[u64; 4]]) -> Table {
    minicbor::decode(&minicbor::to_vec(extents).unwrap()).unwrap()
}

fn page_sources(piece: Piece) -> impl Iterator<Item = Option<(LayerId, u64)>> {
    (0..piece.page_count()).map(move |page| piece.source.map(|(layer, offset)| (layer, offset + page)))
}

#[test]
fn pieces_cover_a_range_exactly() {
    let table = Table::default().with(&[stored(2..6, 0), stored(8..12, 4)]);
    assert_eq!(table.pieces(3..10).collect::<Vec<_>>(), [stored(3..6, 1), zeros(6..8), stored(8..10, 4)]);
    assert_eq!(table.pieces(12..20).collect::<Vec<_>>(), [zeros(12..20)]);
    assert_eq!(table.pieces(4..4).count(), 0);
}

#[test]
fn neighbours_merge_only_if_they_are_neighbours_in_their_layer_too() {
    let table = Table::default().with(&[stored(0..2, 0), stored(2..4, 2), stored(4..6, 5)]);
    assert_eq!(table, forged(&[[0, 4, 1, 0], [4, 2, 1, 5]]));
}

#[test]
fn a_table_may_reach_the_end_of_its_space_and_of_its_layer() {
    forged(&[[0, 5, 1, 0], [5, 1, 1, 0], [90, 10, 1, 0]]).check(100, &[LAYER]).unwrap();
}

#[test]
fn a_table_out_of_order_or_out_of_bounds_is_malformed() {
    let tables: [&[[u64; 4]]; 9] = [
        &[[0, 0, 1, 0]],
        &[[0, 5, 1, 0], [4, 1, 1, 0]],
        &[[5, 1, 1, 0], [0, 1, 1, 0]],
        &[[91, 10, 1, 0]],
        &[[0, 10, 1, 1]],
        &[[0, 1, 2, 0]],
        &[[u64::MAX, 2, 1, 0]],
        &[[0, 2, 1, u64::MAX]],
        &[[1, u64::MAX, 1, 1]],
    ];
    for extents in tables {
        assert!(matches!(forged(extents).check(100, &[LAYER]), Err(Error::Malformed(_))), "{extents:?}");
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn changes_laid_over_a_table_equal_an_array_of_sources(
        changes in prop::collection::vec((0..40u64, 1..10u64, prop::option::of((0..2u64, 0..40u64))), 0..20),
    ) {
        let (mut table, mut model) = (Table::default(), vec![None; 50]);
        for (start, len, source) in changes {
            let piece = Piece { pages: start..start + len, source: source.map(|(id, offset)| (LayerId(id), offset)) };
            table = table.with(std::slice::from_ref(&piece));
            model.iter_mut().skip(start.try_into()?).zip(page_sources(piece)).for_each(|(old, new)| *old = new);
            prop_assert_eq!(&table.pieces(0..50).flat_map(page_sources).collect::<Vec<_>>(), &model);
            table.check(50, &[0, 1].map(|id| Layer { id: LayerId(id), pages: 50, crc32: 0 }))?;
        }
    }
}
