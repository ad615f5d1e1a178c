//! Compacting and flattening.

use std::os::unix::fs::MetadataExt;

use cinderbox_snapshot::{Caps, Contents, LayerId, Space, checksum};
use proptest::prelude::*;

use crate::{Folder, SHAPE, SPACES, any_history, fills, seeded, stored_pages};

fn all_fills(contents: &Contents) -> [Vec<u8>; 2] {
    SPACES.map(|space| fills(contents, space))
}

#[test]
fn contents_exceed_caps_only_when_they_are_past_one() {
    let folder = Folder::new();
    let add = |base: Contents, start: u64| folder.save(&base, &[(Space::Disk, start, vec![1])]);
    let contents = [0, 50, 100].into_iter().fold(Contents::default(), add);
    let exceeds = [(3, 3), (2, 3), (3, 2)].map(|(layers, extents)| contents.exceeds(Caps { layers, extents }));
    assert_eq!(exceeds, [false, true, true]);
}

#[test]
fn compaction_leaves_the_largest_layer_shared() {
    let folder = Folder::new();
    let add = |base: Contents, (start, len): (u64, usize)| folder.save(&base, &[(Space::Memory, start, vec![1; len])]);
    let contents = [(0, 1), (20, 100), (140, 2)].into_iter().fold(Contents::default(), add);
    let compacted = contents.compact(Caps { layers: 2, extents: 8 }, folder.writer()).unwrap();
    assert_eq!((compacted.layers()[0].id, stored_pages(&compacted)), (LayerId(2), vec![100, 3]));
}

#[test]
fn a_large_layer_goes_once_little_of_it_is_in_use() {
    let folder = Folder::new();
    let base = folder.save(&Contents::default(), &[(Space::Memory, 0, vec![1; 5000])]);
    let [half, most] = [2500, 4900].map(|freed| folder.save(&base, &[(Space::Memory, 100, vec![0; freed])]));
    assert_eq!([base.has_waste(), half.has_waste(), most.has_waste()], [false, false, true]);
    let compacted = most.compact(Caps::SAVED, folder.writer()).unwrap();
    assert_eq!((stored_pages(&compacted), all_fills(&compacted)), (vec![100], all_fills(&most)));
}

#[test]
fn the_gaps_that_compaction_closes_in_a_disk_stay_holes_when_copied_again() {
    let folder = Folder::new();
    let contents = folder.save(&Contents::default(), &[0, 2000, 4000].map(|start| (Space::Disk, start, vec![1])));
    let compacted = contents.compact(Caps { layers: 2, extents: 2 }, folder.writer()).unwrap();
    for contents in [compacted.flatten(folder.writer()).unwrap(), compacted] {
        let file = contents.files().next().unwrap().metadata().unwrap();
        assert!(file.blocks() * 512 < file.len() / 4, "{} sectors hold {} bytes", file.blocks(), file.len());
    }
}

#[test]
fn the_gaps_in_memory_are_never_holes() {
    let folder = Folder::new();
    let contents = folder.save(&Contents::default(), &[0, 10, 300, 600].map(|start| (Space::Memory, start, vec![1])));
    for contents in [contents.compact(Caps { layers: 2, extents: 2 }, folder.writer()).unwrap(), contents] {
        for file in contents.files() {
            assert_eq!(rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(0)).unwrap(), file.metadata().unwrap().len());
        }
    }
}

#[test]
fn flattening_leaves_no_page_that_was_overwritten() {
    let folder = Folder::new();
    let base = folder.save(&Contents::default(), &[(Space::Memory, 0, vec![1, 0x5e, 3])]);
    let flat = folder.save(&base, &[(Space::Memory, 1, vec![2])]).flatten(folder.writer()).unwrap();
    let [layer] = flat.layers()[..] else { panic!("{flat:?}") };
    assert!(std::fs::read(folder.root.path().join(layer.id.file_name())).unwrap() == crate::pages(&[1, 2, 3]));
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn compaction_keeps_the_content_and_meets_its_caps(
        history in any_history(),
        layers in 2..6usize,
        extents in 2..12usize,
    ) {
        let (folder, caps) = (Folder::new(), Caps { layers, extents });
        let contents = folder.save_all(&history);
        let compacted = contents.compact(caps, folder.writer())?;
        prop_assert_eq!(all_fills(&compacted), all_fills(&contents));
        prop_assert!(!compacted.exceeds(caps));
        for space in SPACES {
            compacted.table(space).check(SHAPE.pages(space), &compacted.layers())?;
        }
        for layer in compacted.layers() {
            prop_assert_eq!(checksum(compacted.file(layer.id))?, layer.crc32);
        }
    }

    #[test]
    fn aligning_keeps_the_content_and_puts_memory_on_huge_page_boundaries(history in any_history()) {
        let folder = Folder::new();
        let contents = folder.save_all(&history);
        let aligned = contents.align(SHAPE.pages(Space::Memory), folder.writer())?;
        prop_assert_eq!(all_fills(&aligned), all_fills(&contents));
        for extent in aligned.table(Space::Memory).extents() {
            prop_assert_eq!([extent.start, extent.len, extent.offset].map(|pages| pages % 512), [0; 3]);
        }
    }

    #[test]
    fn flattening_keeps_the_content_in_one_layer_of_just_the_used_pages(history in any_history()) {
        let folder = Folder::new();
        let contents = folder.save_all(&history);
        let flat = contents.flatten(folder.writer())?;
        prop_assert_eq!(all_fills(&flat), all_fills(&contents));
        let used = SPACES.iter().flat_map(|&space| contents.table(space).extents()).map(|extent| extent.len);
        prop_assert_eq!(stored_pages(&flat), Vec::from_iter(used.reduce(|sum, len| sum + len)));
    }
}
