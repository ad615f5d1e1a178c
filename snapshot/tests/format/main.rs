//! The snapshot format, through its public functions.

mod changes;
mod compaction;
mod folder;
mod state;
mod tables;
mod working_sets;

use std::cell::Cell;

use cinderbox_snapshot::{Contents, LayerId, LayerWriter, Shape, Space, byte_len};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// The smallest machine.
const SHAPE: Shape = Shape { cpus: 1, memory: 64 << 20, disk: 16 << 20 };
const SPACES: [Space; 2] = [Space::Memory, Space::Disk];
/// The pages of each space that the tests write and compare.
const PAGES: usize = 160;

/// The same cases on every run, and no files left behind.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A first page, and the byte that fills each page from there on.
type Change = (Space, u64, Vec<u8>);

fn pages(fills: &[u8]) -> Vec<u8> {
    fills.iter().map(|&fill| vec![fill; byte_len(1)]).collect::<Vec<_>>().concat()
}

/// The byte that fills each of the first pages.
fn fills(contents: &Contents, space: Space) -> Vec<u8> {
    let mut bytes = vec![0xee; byte_len(PAGES as u64)];
    contents.read(space, 0, &mut bytes).unwrap();
    let fills: Vec<u8> = bytes.iter().step_by(byte_len(1)).copied().collect();
    assert!(pages(&fills) == bytes, "a page is torn");
    fills
}

fn stream(base: &Contents, changes: &[Change]) -> Vec<u8> {
    let mut stream = Vec::new();
    let mut sender = cinderbox_snapshot::changes::Sender::new(&mut stream, base.clone());
    for (space, start, fills) in changes {
        sender.send(*space, *start, &pages(fills)).unwrap();
    }
    sender.finish().unwrap();
    stream
}

/// Saves that each change a run of memory and a run of disk.
fn any_history() -> impl Strategy<Value = Vec<[Change; 2]>> {
    let change = |space: Space| {
        let mixed = prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..12);
        let even = (prop_oneof![Just(0), any::<u8>()], 1..80usize).prop_map(|(fill, len)| vec![fill; len]);
        (0..PAGES, prop_oneof![3 => mixed, 1 => even]).prop_map(move |(start, mut fills)| {
            fills.truncate(PAGES - start);
            (space, start as u64, fills)
        })
    };
    prop::collection::vec(SPACES.map(change), 0..16)
}

/// A temporary folder in which layers are numbered from 1.
struct Folder {
    root: tempfile::TempDir,
    layers: Cell<u64>,
}

impl Folder {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), layers: Cell::new(0) }
    }

    fn writer(&self) -> LayerWriter {
        self.layers.update(|count| count + 1);
        LayerWriter::create(self.root.path(), LayerId(self.layers.get())).unwrap()
    }

    fn receive(&self, base: &Contents, mut stream: &[u8]) -> cinderbox_snapshot::Result<Contents> {
        cinderbox_snapshot::changes::receive(&mut stream, SHAPE, base, self.writer())
    }

    fn save(&self, base: &Contents, changes: &[Change]) -> Contents {
        self.receive(base, &stream(base, changes)).unwrap()
    }

    fn save_all(&self, history: &[[Change; 2]]) -> Contents {
        history.iter().fold(Contents::default(), |base, changes| self.save(&base, changes))
    }

    fn names(&self) -> Vec<String> {
        let entries = self.root.path().read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn stored_pages(contents: &Contents) -> Vec<u64> {
    contents.layers().iter().map(|layer| layer.pages).collect()
}
