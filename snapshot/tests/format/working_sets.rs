//! Working sets that a guest has chosen.

use std::collections::BTreeSet;

use cinderbox_snapshot::{HUGE_PAGES, Runs, WorkingSet};
use proptest::prelude::*;

use crate::seeded;

/// Ascending runs, with gaps and lengths below `limit`.
fn any_set(limit: u64) -> impl Strategy<Value = WorkingSet> {
    prop::collection::vec((0..limit, 1..limit), 0..80).prop_map(|steps| {
        let runs = steps.into_iter().scan(0, |end, (gap, len)| {
            *end += gap + len;
            Some(*end - len..*end)
        });
        WorkingSet { written: runs.collect(), ..WorkingSet::default() }
    })
}

fn pages(runs: &Runs) -> BTreeSet<u64> {
    runs.iter().flatten().collect()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_bounded_set_is_the_part_in_the_first_48_huge_pages(set in any_set(700)) {
        let blocks: BTreeSet<u64> = pages(&set.written).iter().map(|page| page / HUGE_PAGES).collect();
        let end = blocks.iter().nth(48).map_or(u64::MAX, |block| block * HUGE_PAGES);
        let bounded = set.bounded();
        prop_assert!(pages(&bounded.written).iter().eq(pages(&set.written).range(..end)));
        prop_assert_eq!((bounded.is_bounded(), set.is_bounded()), (true, blocks.len() <= 48));
    }

    #[test]
    fn two_sets_have_their_intersection_in_common(one in any_set(9), other in any_set(9)) {
        let common = one.common(&other);
        common.check(u64::MAX)?;
        prop_assert_eq!(pages(&common.written), &pages(&one.written) & &pages(&other.written));
    }
}
