//! The scratch disk against a plain byte array, with saves and compactions between the requests.

use std::fs::File;
use std::os::fd::AsRawFd;

use cinderbox_snapshot::{Caps, Contents, LayerId, LayerWriter, Shape, Space, changes, scratch};
use cinderbox_vmm::virtio::{Block, Scratch};
use proptest::prelude::*;

use crate::driver::Driver;
use crate::{pattern, seeded};

/// Not a whole number of the words that track written blocks.
const SECTORS: usize = 200 * 8;
const SHAPE: Shape = Shape { cpus: 1, memory: 0, disk: SECTORS as u64 * 512 };

#[derive(Clone, Debug)]
enum Step {
    Write(Span, u64),
    WriteZeros(Span),
    Discard(Span),
    Read(Span),
    CopyAhead,
    FailedSave,
    Save(Option<Caps>),
}

#[derive(Clone, Copy, Debug)]
struct Span {
    sector: usize,
    len: usize,
    segment: usize,
}

fn any_step() -> impl Strategy<Value = Step> {
    let span = || {
        (0..SECTORS, prop_oneof![3 => 1..20usize, 1 => 1..600usize], 1..9usize).prop_map(|(sector, count, parts)| {
            let len = count.min(SECTORS - sector) * 512;
            Span { sector, len, segment: len.div_ceil(parts) }
        })
    };
    let caps = (2..5usize, 2..8usize).prop_map(|(layers, extents)| Caps { layers, extents });
    prop_oneof![
        5 => (span(), any::<u64>()).prop_map(|(span, seed)| Step::Write(span, seed)),
        2 => span().prop_map(Step::WriteZeros),
        2 => span().prop_map(Step::Discard),
        3 => span().prop_map(Step::Read),
        2 => prop::option::of(caps).prop_map(Step::Save),
        2 => Just(Step::CopyAhead),
        1 => Just(Step::FailedSave),
    ]
}

/// Its private file is added to `files`.
fn disk_over(base: &Contents, files: &mut Vec<File>) -> Scratch {
    files.push(tempfile::tempfile().unwrap());
    Scratch::new(SHAPE.disk, base.clone(), files[files.len() - 1].try_clone().unwrap()).recoverable(true)
}

fn send_over(base: &Contents, disk: &mut Scratch, writer: LayerWriter) -> Contents {
    let mut sender = changes::Sender::new(Vec::new(), base.clone());
    for blocks in disk.unsent_blocks() {
        disk.send(blocks, &mut Vec::new(), &mut sender).unwrap();
    }
    sender.finish().unwrap();
    changes::receive(&mut &sender.stream()[..], SHAPE, base, writer).unwrap()
}

#[test]
fn the_latest_small_discards_stay_in_a_recoverable_file_and_older_ones_go_unless_they_were_written_again() {
    let (shape, file) = (Shape { disk: 16 << 20, ..SHAPE }, tempfile::tempfile().unwrap());
    let disk = Scratch::new(shape.disk, Contents::default(), file.try_clone().unwrap()).recoverable(true);
    let mut driver = Driver::new(Block::new(disk));
    (0..32).for_each(|part| driver.write(part * 512, &vec![1; 256 << 10], 64 << 10).unwrap());
    driver.discard(0, 2048, 0).unwrap();
    driver.write(8, &[2; 4096], 4096).unwrap();
    (1..8).for_each(|mib| driver.discard(mib * 2048, 2048, 0).unwrap());
    let mut found = vec![0; 8 << 20];
    scratch::overlay(shape, &Contents::default(), vec![file]).unwrap().read(Space::Disk, 0, &mut found).unwrap();
    assert_eq!([0, 4096, (4 << 20) - 1, 4 << 20].map(|at| found[at]), [0, 2, 0, 1]);
    assert_eq!([8, 15_000].map(|sector| driver.read(sector, 512, 512).unwrap()[0]), [2, 0]);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_disk_and_each_of_its_saves_equal_a_byte_array(steps in prop::collection::vec(any_step(), 1..60)) {
        let folder = tempfile::tempdir().unwrap();
        let mut writers = (0..).map(|id| LayerWriter::create(folder.path(), LayerId(id)).unwrap());
        let (mut model, mut base, mut saves) = (vec![0; SECTORS * 512], Contents::default(), Vec::new());
        let (mut files, mut is_discarded) = (Vec::new(), [false; SECTORS / 8]);
        let mut driver = Driver::new(Block::new(disk_over(&base, &mut files)));
        for step in steps {
            match step {
                Step::Write(Span { sector, len, segment }, _) | Step::WriteZeros(Span { sector, len, segment }) => {
                    let bytes = if let Step::Write(_, seed) = step { pattern(seed, len) } else { vec![0; len] };
                    driver.write(sector as u64, &bytes, segment).unwrap();
                    model[sector * 512..][..len].copy_from_slice(&bytes);
                    is_discarded[sector / 8..(sector + len / 512).div_ceil(8)].fill(false);
                }
                Step::Discard(Span { sector, len, .. }) => {
                    driver.discard(sector as u64, u32::try_from(len / 512).unwrap(), 0).unwrap();
                    for block in sector.div_ceil(8)..(sector + len / 512) / 8 {
                        model[block * 4096..][..4096].fill(0);
                        is_discarded[block] = true;
                    }
                }
                Step::Read(Span { sector, len, segment }) => {
                    prop_assert!(driver.read(sector as u64, len, segment).unwrap() == model[sector * 512..][..len]);
                }
                Step::CopyAhead => base = send_over(&base, &mut driver.device.disk, writers.next().unwrap()),
                Step::FailedSave => {
                    send_over(&base, &mut driver.device.disk, writers.next().unwrap());
                    driver.device.disk.forget_sent();
                    base = saves.last().map(|(saved, _): &(Contents, _)| saved.clone()).unwrap_or_default();
                }
                Step::Save(caps) => {
                    base = send_over(&base, &mut driver.device.disk, writers.next().unwrap());
                    if let Some(caps) = caps {
                        base = base.compact(caps, writers.next().unwrap()).unwrap();
                    }
                    driver.device.disk = disk_over(&base, &mut files);
                    saves.push((base.clone(), model.clone()));
                }
            }
        }
        prop_assert!(driver.read(0, model.len(), 5000).unwrap() == model);
        // As after a crash, with the last save or without any.
        for base in [saves.last().map(|(saved, _)| saved.clone()).unwrap_or_default(), Contents::default()] {
            let files = files.iter().map(|file| File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap());
            let mut found = vec![0; model.len()];
            scratch::overlay(SHAPE, &base, files.collect()).unwrap().read(Space::Disk, 0, &mut found).unwrap();
            let mut blocks = found.chunks(4096).zip(model.chunks(4096)).zip(is_discarded);
            prop_assert!(blocks.all(|((found, expected), is_discarded)| is_discarded || found == expected));
        }
        for (saved, expected) in saves {
            saved.read(Space::Disk, 0, &mut model).unwrap();
            prop_assert!(model == expected, "a save changed after it was made");
        }
    }
}
