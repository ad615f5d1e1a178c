//! The block device's queue. Requests act as on a byte array, and no chaos changes a file that others share.

use std::fs::File;
use std::os::unix::fs::FileExt;

use cinderbox_snapshot::{Contents, Layer, LayerId, Piece, Shape, Table};
use cinderbox_vmm::virtio::{Block, Disk, Image, Scratch, Violation};
use virtio_bindings::virtio_blk::*;

use crate::driver::{Driver, MEMORY_END, MEMORY_START, Part};
use crate::heap;
use crate::input::Input;
use crate::rings::{self, pattern};

const SIZE: usize = 64 << 10;

pub fn block(bytes: &[u8]) {
    let input = &mut Input(bytes);
    // The device gets a descriptor through which it could write.
    let (shared, original) = (tempfile::tempfile().unwrap(), pattern(0, 0, SIZE));
    shared.write_all_at(&original, 0).unwrap();
    if input.one_in(3) {
        play(Image::new(shared.try_clone().unwrap()).unwrap(), original.clone(), input);
    } else {
        let private = tempfile::tempfile().unwrap();
        let mut model = vec![0; SIZE];
        model[2 << 12..9 << 12].copy_from_slice(&original[5 << 12..12 << 12]);
        let base = base(shared.try_clone().unwrap(), &Piece { pages: 2..9, source: Some((LayerId(0), 5)) });
        play(Scratch::new(SIZE as u64, base, private.try_clone().unwrap()), model, input);
        assert!(private.metadata().unwrap().len() <= SIZE as u64, "the scratch file outgrew the disk");
    }
    let mut after = vec![0; SIZE + 1];
    assert!(shared.read_at(&mut after, 0).unwrap() == SIZE && after[..SIZE] == original, "a shared file changed");
}

fn base(file: File, piece: &Piece) -> Contents {
    let (shape, layer) =
        (Shape { cpus: 1, memory: 0, disk: SIZE as u64 }, Layer { id: LayerId(0), pages: 16, crc32: 0 });
    let mut disk = Table::default();
    disk.push(piece);
    Contents::new(shape, vec![(layer, file)], Table::default(), disk).unwrap()
}

fn play<D: Disk>(disk: D, mut model: Vec<u8>, input: &mut Input<'_>) {
    let mut driver = Driver::new(Block::new(disk));
    for _ in 0..input.below(12) {
        let request = Request::any(input);
        request.offer(&mut driver, input);
        heap::within(64 << 10, || driver.run()).unwrap();
        let used = driver.take(0).expect("the request was served");
        let (data, status) = request.apply(&mut model, D::WRITABLE);
        assert_eq!(used.bytes.last().copied().map(u32::from), Some(status));
        assert!(used.bytes[..used.len - 1] == data, "the wrong data came back");
        assert!(used.bytes[data.len()..used.bytes.len() - 1].iter().all(|&byte| byte == 0xee), "it wrote too much");
    }
    if input.one_in(8) {
        return reach_outside(&mut driver, input);
    }
    rings::abuse(&mut driver, input, |driver, input| Request::any(input).offer(driver, input));
}

/// Moves one buffer of a good request so that at least one of its bytes is not guest memory.
fn reach_outside<D: Disk>(driver: &mut Driver<Block<D>>, input: &mut Input<'_>) {
    let mut chain = driver.describe(0, &[Part::Readable(&[0; 16]), Part::Writable(512), Part::Writable(1)]);
    let moved = &mut chain[input.below(3)];
    let inside = input.below(moved.len as usize) as u64;
    moved.address = input.pick(&[MEMORY_END, MEMORY_START - 1, u64::MAX]) - inside;
    driver.add_descriptors(0, &chain);
    assert_eq!(driver.run(), Err(Violation::OutsideMemory));
}

struct Request {
    kind: u32,
    sector: u64,
    data: Vec<u8>,
}

impl Request {
    fn any(input: &mut Input<'_>) -> Self {
        if input.one_in(6) {
            let (sector, count) = (input.below(SIZE / 512) as u64, input.below(SIZE / 512) as u64);
            let data = [input.mostly(sector), input.mostly(count)].map(u64::to_le_bytes).concat();
            return Self { kind: VIRTIO_BLK_T_DISCARD, sector: input.number(), data };
        }
        let kind =
            input.pick(&[VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_FLUSH]);
        let sector = input.below(SIZE / 512 + 2) as u64;
        let len = input.below(32) * 512 + usize::from(input.one_in(16));
        Self { kind: input.mostly(kind), sector: input.mostly(sector), data: pattern(input.below(256), 0, len) }
    }

    fn offer<D: Disk>(&self, driver: &mut Driver<Block<D>>, input: &mut Input<'_>) {
        let is_output = matches!(self.kind, VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD);
        let (data, room) = if is_output { (&self.data[..], 0) } else { (&[][..], self.data.len()) };
        let readable = [[self.kind.into(), self.sector].map(u64::to_le_bytes).as_flattened(), data].concat();
        let parts = [rings::split(&readable, input), rings::room(room + 1, input)].concat();
        if input.one_in(2) { driver.add_indirect(0, &parts) } else { driver.add(0, &parts) }
    }

    /// The data and the status that must come back.
    fn apply(&self, model: &mut [u8], writable: bool) -> (Vec<u8>, u32) {
        if self.kind == VIRTIO_BLK_T_DISCARD && writable {
            return (Vec::new(), self.discard(model));
        }
        let start = usize::try_from(self.sector).unwrap().saturating_mul(512);
        let place = model.get_mut(start..start.saturating_add(self.data.len()));
        match (self.kind, place.filter(|place| place.len().is_multiple_of(512))) {
            (VIRTIO_BLK_T_IN, Some(place)) => (place.into(), VIRTIO_BLK_S_OK),
            (VIRTIO_BLK_T_OUT, Some(place)) if writable => {
                place.copy_from_slice(&self.data);
                (Vec::new(), VIRTIO_BLK_S_OK)
            }
            (VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT, _) => (Vec::new(), VIRTIO_BLK_S_IOERR),
            (VIRTIO_BLK_T_FLUSH, _) => (Vec::new(), VIRTIO_BLK_S_OK),
            _ => (Vec::new(), VIRTIO_BLK_S_UNSUPP),
        }
    }

    fn discard(&self, model: &mut [u8]) -> u32 {
        let Ok(segment) = <[u8; 16]>::try_from(&self.data[..]) else { return VIRTIO_BLK_S_IOERR };
        let [sector, rest]: [usize; 2] = zerocopy::transmute!(segment);
        match sector.saturating_add(rest) {
            _ if rest >> 32 != 0 => VIRTIO_BLK_S_UNSUPP,
            end if end > SIZE / 512 => VIRTIO_BLK_S_IOERR,
            end => {
                (sector.div_ceil(8)..end / 8).for_each(|block| model[block << 12..][..1 << 12].fill(0));
                VIRTIO_BLK_S_OK
            }
        }
    }
}
