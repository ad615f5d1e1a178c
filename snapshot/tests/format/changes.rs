//! The stream of changes, from honest and from hostile monitors.

use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;

use cinderbox_snapshot::{Contents, Error, Space, changes};
use proptest::prelude::*;

use crate::{Folder, PAGES, SHAPE, SPACES, any_history, fills, pages, seeded, stored_pages, stream};

const MEMORY: u64 = 1;
const DISK: u64 = 2;
const ZEROS: u64 = 4;

/// Records of kind, first page and count, with up to 4 pages of data for each that takes data, and an end.
fn forged(records: &[[u64; 3]]) -> Vec<u8> {
    let record = |record: &[u64; 3]| {
        let count = if record[0] & ZEROS == 0 { record[2].min(4) } else { 0 };
        [record.map(u64::to_le_bytes).concat(), pages(&vec![1; count.try_into().unwrap()])].concat()
    };
    records.iter().chain([&[0; 3]]).map(record).collect::<Vec<_>>().concat()
}

fn first_save(folder: &Folder, fills: &[u8]) -> Contents {
    folder.save(&Contents::default(), &[(Space::Memory, 0, fills.into())])
}

#[test]
fn only_pages_that_differ_from_the_base_are_stored() {
    let folder = Folder::new();
    let next = folder.save(&first_save(&folder, &[1, 2, 3, 4]), &[(Space::Memory, 0, vec![1, 9, 3, 9])]);
    assert_eq!(stored_pages(&next), [4, 2]);
}

#[test]
fn a_save_that_changes_nothing_adds_no_layer() {
    let folder = Folder::new();
    let base = first_save(&folder, &[1, 2]);
    assert_eq!(folder.save(&base, &[(Space::Memory, 0, vec![1, 2])]).layers(), base.layers());
    assert_eq!(folder.names().len(), 1);
}

#[test]
fn a_short_gap_is_stored_and_a_long_one_is_left_out() {
    for (gap, extents, stored) in [(15, 1, 17), (16, 2, 2)] {
        let contents = first_save(&Folder::new(), &[&[1][..], &vec![0; gap], &[1]].concat());
        assert_eq!((contents.table(Space::Memory).extents().len(), stored_pages(&contents)), (extents, vec![stored]));
    }
}

#[test]
fn a_layer_that_is_wholly_replaced_is_dropped() {
    let folder = Folder::new();
    assert_eq!(folder.save(&first_save(&folder, &[1; 20]), &[(Space::Memory, 0, vec![0; 20])]).layers(), []);
}

#[test]
fn a_stored_layer_cannot_be_written_through_its_descriptor() {
    assert!(first_save(&Folder::new(), &[1]).files().next().unwrap().write_at(&[2], 0).is_err());
}

#[test]
fn short_and_interrupted_writes_give_the_same_stream() {
    struct Reluctant(Vec<u8>, bool);
    impl Write for Reluctant {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1 = !self.1;
            if self.1 { Err(ErrorKind::Interrupted.into()) } else { self.0.write(&bytes[..bytes.len().min(7)]) }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut to = Reluctant(Vec::new(), false);
    let mut sender = changes::Sender::new(&mut to, Contents::default());
    sender.send(Space::Disk, 3, &pages(&[1, 2])).and_then(|()| sender.finish()).unwrap();
    assert!(to.0 == stream(&Contents::default(), &[(Space::Disk, 3, vec![1, 2])]));
}

#[test]
fn the_last_page_of_each_space_may_change() {
    let records = [[MEMORY, SHAPE.pages(Space::Memory) - 1, 1], [DISK, SHAPE.pages(Space::Disk) - 1, 1]];
    assert_eq!(stored_pages(&Folder::new().receive(&Contents::default(), &forged(&records)).unwrap()), [2]);
}

#[test]
fn a_hostile_stream_is_malformed_and_leaves_no_file() {
    let streams: [(&str, &[[u64; 3]]); 11] = [
        ("unknown kind", &[[3, 0, 1]]),
        ("zeros of no space", &[[ZEROS, 0, 16]]),
        ("empty", &[[MEMORY, 0, 0]]),
        ("repeated", &[[MEMORY, 0, 1], [MEMORY, 0, 1]]),
        ("overlapping", &[[MEMORY, 0, 2], [MEMORY | ZEROS, 1, 16]]),
        ("memory after disk", &[[DISK, 0, 1], [MEMORY, 5, 1]]),
        ("past memory", &[[MEMORY, SHAPE.pages(Space::Memory), 1]]),
        ("past the disk", &[[DISK | ZEROS, 1, SHAPE.pages(Space::Disk)]]),
        ("start overflows", &[[MEMORY, u64::MAX, 2]]),
        ("count overflows", &[[MEMORY, 1, u64::MAX]]),
        ("zeros page by page", &[[DISK | ZEROS, 0, 1]]),
    ];
    for (name, records) in streams {
        let folder = Folder::new();
        assert!(matches!(folder.receive(&Contents::default(), &forged(records)), Err(Error::Malformed(_))), "{name}");
        assert_eq!(folder.names(), [""; 0], "{name}");
    }
}

#[test]
fn a_stream_that_stops_early_fails_and_leaves_no_file() {
    let (folder, whole) = (Folder::new(), stream(&Contents::default(), &[(Space::Memory, 0, vec![1, 2])]));
    for len in [0, 23, 24, 5000, whole.len() - 24, whole.len() - 1] {
        let result = folder.receive(&Contents::default(), &whole[..len]);
        assert!(matches!(result, Err(Error::Io(error)) if error.kind() == ErrorKind::UnexpectedEof), "{len} bytes");
        assert_eq!(folder.names(), [""; 0]);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn saves_equal_an_array_of_pages(history in any_history()) {
        let (folder, mut contents, mut model) = (Folder::new(), Contents::default(), [[0; PAGES]; 2]);
        for changes in history {
            contents = folder.save(&contents, &changes);
            for (space, start, fills) in changes {
                model[space as usize][start.try_into()?..][..fills.len()].copy_from_slice(&fills);
            }
            prop_assert_eq!(SPACES.map(|space| fills(&contents, space)), model);
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_records_give_valid_tables_or_an_error(
        records in prop::collection::vec([
            prop::sample::select(vec![MEMORY, DISK, MEMORY | ZEROS, DISK | ZEROS]).boxed(),
            prop_oneof![4 => 0..40u64, 2 => 4070..4100u64, 1 => any::<u64>()].boxed(),
            prop_oneof![4 => 1..5u64, 2 => 0..40u64, 1 => any::<u64>()].boxed(),
        ], 1..4),
    ) {
        let folder = Folder::new();
        match folder.receive(&first_save(&folder, &[2; 30]), &forged(&records)) {
            Ok(contents) => for space in SPACES {
                contents.table(space).check(SHAPE.pages(space), &contents.layers())?;
            },
            Err(_) => prop_assert_eq!(folder.names().len(), 1),
        }
    }
}
