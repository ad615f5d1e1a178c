//! The block device's requests.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use cinderbox_snapshot::Contents;
use cinderbox_vmm::virtio::{Block, Disk, Image, Scratch, Violation};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use crate::driver::Part::{self, Readable, Writable};
use crate::driver::{Driver, VERSION_1};
use crate::pattern;

const SIZE: u64 = 16 << 20;
const LAST_SECTOR: u64 = SIZE / 512 - 1;

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].map(u64::to_le_bytes).concat()
}

pub fn blank() -> Block<Scratch> {
    Block::new(Scratch::new(SIZE, Contents::default(), tempfile::tempfile().unwrap()))
}

/// The device gets a descriptor through which it could write.
fn image(bytes: &[u8]) -> (Block<Image>, File) {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    (Block::new(Image::new(file.try_clone().unwrap()).unwrap()), file)
}

impl<D: Disk> Driver<Block<D>> {
    /// Returns the data that came back, or a status other than success.
    fn request(&mut self, kind: u32, sector: u64, data: &[Part<'_>]) -> Result<Vec<u8>, u32> {
        self.add_indirect(0, &[&[Readable(&header(kind, sector))], data, &[Writable(1)]].concat());
        self.run().unwrap();
        let mut used = self.take(0).expect("the request was served");
        match used.bytes.pop().unwrap().into() {
            VIRTIO_BLK_S_OK => {
                assert_eq!(used.len, used.bytes.len() + 1);
                Ok(used.bytes)
            }
            status => Err(status),
        }
    }

    /// Reads `len` bytes into buffers of `segment` bytes.
    pub fn read(&mut self, sector: u64, len: usize, segment: usize) -> Result<Vec<u8>, u32> {
        let parts: Vec<_> = (0..len).step_by(segment).map(|at| Writable(segment.min(len - at))).collect();
        self.request(VIRTIO_BLK_T_IN, sector, &parts)
    }

    /// Writes `bytes` from buffers of `segment` bytes.
    pub fn write(&mut self, sector: u64, bytes: &[u8], segment: usize) -> Result<(), u32> {
        self.request(VIRTIO_BLK_T_OUT, sector, &bytes.chunks(segment).map(Readable).collect::<Vec<_>>()).map(drop)
    }

    pub fn discard(&mut self, sector: u64, count: u32, flags: u32) -> Result<(), u32> {
        let segment = [sector, u64::from(count) | u64::from(flags) << 32].map(u64::to_le_bytes).concat();
        self.request(VIRTIO_BLK_T_DISCARD, 0, &[Readable(&segment)]).map(drop)
    }
}

#[test]
fn a_discard_frees_the_hosts_blocks_and_must_lie_inside_a_writable_disk() {
    let file = tempfile::tempfile().unwrap();
    let mut driver = Driver::new(Block::new(Scratch::new(SIZE, Contents::default(), file.try_clone().unwrap())));
    assert_eq!(driver.offered_features() >> VIRTIO_BLK_F_DISCARD & 1, 1);
    assert_eq!([36, 40, 44].map(|at| driver.get(VIRTIO_MMIO_CONFIG + at)), [1 << 18, 1, 8]);
    driver.write(0, &pattern(1, 4 << 20), 1 << 20).unwrap();
    for (sector, count, flags, status) in [
        (LAST_SECTOR, 2, 0, VIRTIO_BLK_S_IOERR),
        (u64::MAX, 8, 0, VIRTIO_BLK_S_IOERR),
        (0, 8192, 1, VIRTIO_BLK_S_UNSUPP),
    ] {
        assert_eq!(driver.discard(sector, count, flags), Err(status));
    }
    assert!(file.metadata().unwrap().blocks() >= 8192);
    driver.discard(0, 8192, 0).unwrap();
    assert!(file.metadata().unwrap().blocks() < 64);
    assert_eq!(Driver::new(image(&[7; 4096]).0).discard(0, 8, 0), Err(VIRTIO_BLK_S_UNSUPP));
}

#[test]
fn the_configuration_gives_sectors_and_segments() {
    let driver = Driver::new(blank());
    assert_eq!(u64::from_le_bytes(driver.get_bytes(VIRTIO_MMIO_CONFIG)), SIZE / 512);
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG + 12), 254);
}

#[test]
fn only_the_image_is_offered_as_read_only() {
    assert_eq!(Driver::new(image(&[0; 512]).0).offered_features() >> VIRTIO_BLK_F_RO & 1, 1);
    assert_eq!(Driver::new(blank()).offered_features() >> VIRTIO_BLK_F_RO & 1, 0);
}

#[test]
fn reads_of_512_bytes_to_4_mib_match_the_image() {
    let bytes = pattern(1, 5 << 20);
    let mut driver = Driver::new(image(&bytes).0);
    for len in (9..=22).map(|bits| 1usize << bits) {
        for segment in [len, len / 3 + 1, len.div_ceil(254)] {
            assert!(driver.read(3, len, segment).unwrap() == bytes[3 * 512..][..len], "{len} in parts of {segment}");
        }
    }
}

#[test]
fn a_driver_that_declines_read_only_still_cannot_change_the_image() {
    let (device, file) = image(&[7; 1024]);
    let mut driver = Driver::untouched(device);
    driver.configure(VERSION_1);
    driver.start();
    assert_eq!(driver.write(0, &[1; 512], 512), Err(VIRTIO_BLK_S_IOERR));
    let mut after = [0; 1024];
    file.read_exact_at(&mut after, 0).unwrap();
    assert_eq!(after, [7; 1024]);
}

#[test]
fn a_write_in_the_most_segments_reads_back() {
    let (mut driver, bytes) = (Driver::new(blank()), pattern(2, 4 << 20));
    driver.write(5, &bytes, bytes.len().div_ceil(254)).unwrap();
    assert!(driver.read(5, bytes.len(), 65_537).unwrap() == bytes);
}

#[test]
fn a_write_to_part_of_a_block_leaves_the_rest() {
    let mut driver = Driver::new(blank());
    driver.write(7, &[9; 1024], 100).unwrap();
    assert_eq!(driver.read(0, 8192, 8192).unwrap(), [&[0; 3584][..], &[9; 1024], &[0; 3584]].concat());
}

#[test]
fn header_and_status_may_share_descriptors_with_the_data() {
    let (mut driver, bytes) = (Driver::new(blank()), pattern(3, 512));
    let write = [header(VIRTIO_BLK_T_OUT, 1), bytes.clone()].concat();
    driver.add(0, &[Readable(&write[..5]), Readable(&[]), Readable(&write[5..]), Writable(1)]);
    driver.add(0, &[Readable(&header(VIRTIO_BLK_T_IN, 1)), Writable(513)]);
    driver.run().unwrap();
    assert_eq!(driver.take(0).unwrap().bytes, [0]);
    assert_eq!(driver.take(0).unwrap().bytes, [bytes, vec![0]].concat());
}

#[test]
fn a_request_past_the_end_fails_and_the_device_goes_on() {
    let mut driver = Driver::new(blank());
    for sector in [LAST_SECTOR, LAST_SECTOR + 1, 1 << 55, (1 << 55) - 1, u64::MAX] {
        assert_eq!(driver.read(sector, 1024, 1024), Err(VIRTIO_BLK_S_IOERR), "sector {sector}");
        assert_eq!(driver.write(sector, &[1; 1024], 1024), Err(VIRTIO_BLK_S_IOERR), "sector {sector}");
    }
    assert_eq!(driver.read(LAST_SECTOR, 512, 512), Ok(vec![0; 512]));
}

#[test]
fn a_part_of_a_sector_is_refused() {
    let mut driver = Driver::new(blank());
    assert_eq!(driver.read(0, 511, 511), Err(VIRTIO_BLK_S_IOERR));
    assert_eq!(driver.write(0, &[1; 513], 513), Err(VIRTIO_BLK_S_IOERR));
}

#[test]
fn a_flush_succeeds_and_an_unknown_request_is_unsupported() {
    let mut driver = Driver::new(blank());
    assert_eq!(driver.request(VIRTIO_BLK_T_FLUSH, 0, &[]), Ok(Vec::new()));
    assert_eq!(driver.request(99, 0, &[]), Err(VIRTIO_BLK_S_UNSUPP));
}

#[test]
fn an_image_that_shrinks_gives_an_io_error() {
    let (device, file) = image(&[7; 1024]);
    file.set_len(600).unwrap();
    assert_eq!(Driver::new(device).read(0, 1024, 1024), Err(VIRTIO_BLK_S_IOERR));
}

#[test]
fn a_write_that_the_host_fails_leaves_the_old_content() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read_only = File::open(file.path()).unwrap();
    let mut driver = Driver::new(Block::new(Scratch::new(SIZE, Contents::default(), read_only)));
    assert_eq!(driver.write(0, &[1; 4096], 4096), Err(VIRTIO_BLK_S_IOERR));
    assert_eq!(driver.read(0, 4096, 4096), Ok(vec![0; 4096]));
}

#[test]
fn a_request_without_a_whole_header_or_a_status_is_a_violation() {
    for parts in [&[Readable(&[0; 15]), Writable(1)][..], &[Readable(&[0; 16])]] {
        let mut driver = Driver::new(blank());
        driver.add(0, parts);
        assert_eq!(driver.run(), Err(Violation::ShortRequest));
    }
}
