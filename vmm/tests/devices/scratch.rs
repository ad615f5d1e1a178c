//! The scratch disk against a plain byte array, with saves and compactions between the requests.

use cinderbox_snapshot::{Caps, Contents, LayerId, LayerWriter, Shape, Space, changes};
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
        3 => span().prop_map(Step::Read),
        2 => prop::option::of(caps).prop_map(Step::Save),
        2 => Just(Step::CopyAhead),
        1 => Just(Step::FailedSave),
    ]
}

fn disk_over(base: &Contents) -> Scratch {
    Scratch::new(SHAPE.disk, base.clone(), tempfile::tempfile().unwrap())
}

fn send_over(base: &Contents, disk: &mut Scratch, writer: LayerWriter) -> Contents {
    let mut sender = changes::Sender::new(Vec::new(), base.clone());
    for blocks in disk.unsent_blocks() {
        disk.send(blocks, &mut Vec::new(), &mut sender).unwrap();
    }
    sender.finish().unwrap();
    changes::receive(&mut &sender.stream()[..], SHAPE, base, writer).unwrap()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_disk_and_each_of_its_saves_equal_a_byte_array(steps in prop::collection::vec(any_step(), 1..60)) {
        let folder = tempfile::tempdir().unwrap();
        let mut writers = (0..).map(|id| LayerWriter::create(folder.path(), LayerId(id)).unwrap());
        let (mut model, mut base, mut saves) = (vec![0; SECTORS * 512], Contents::default(), Vec::new());
        let mut driver = Driver::new(Block::new(disk_over(&base)));
        for step in steps {
            match step {
                Step::Write(Span { sector, len, segment }, _) | Step::WriteZeros(Span { sector, len, segment }) => {
                    let bytes = if let Step::Write(_, seed) = step { pattern(seed, len) } else { vec![0; len] };
                    driver.write(sector as u64, &bytes, segment).unwrap();
                    model[sector * 512..][..len].copy_from_slice(&bytes);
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
                    driver.device.disk = disk_over(&base);
                    saves.push((base.clone(), model.clone()));
                }
            }
        }
        prop_assert!(driver.read(0, model.len(), 5000).unwrap() == model);
        for (saved, expected) in saves {
            saved.read(Space::Disk, 0, &mut model).unwrap();
            prop_assert!(model == expected, "a save changed after it was made");
        }
    }
}
