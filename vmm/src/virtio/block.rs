//! virtio-blk (section 5.2 of the specification).
//!
//! It offers no write cache to flush: a write is in the scratch file when it completes, and a save syncs what it keeps.

use std::io;
use std::ops::Range;

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::buffers::Buffers;
use super::disk::Disk;
use super::queues::{QUEUE_SIZE, Queues, Violation};
use super::transport::Identity;
use crate::control::Event;
use crate::report;

const SECTOR: u64 = 512;
/// Far above what Linux sends. Without it, one request could name the same buffer until it took minutes.
const MAX_REQUEST: usize = 64 << 20;
/// In sectors, and in one segment.
const MAX_DISCARD: u32 = 1 << 18;

pub struct Block<D> {
    pub disk: D,
    failed: bool,
    /// The host's disk is full, and a write waits in the queue. An error would make the guest drop its data.
    pub stalled: bool,
}

/// A request that lies inside the disk.
enum Request<'m> {
    Read(u64, Buffers<'m>),
    Write(u64, Buffers<'m>),
    Flush,
    Discard(Range<u64>),
}

#[derive(Clone, Copy)]
enum Status {
    Ok = 0,
    IoError = 1,
    Unsupported = 2,
}

impl<D: Disk> Block<D> {
    pub fn new(disk: D) -> Self {
        Self { disk, failed: false, stalled: false }
    }

    pub fn identity(&self) -> Identity {
        // The header and the status take a descriptor each.
        let max_segments = u32::from(QUEUE_SIZE) - 2;
        let kind = if D::WRITABLE { VIRTIO_BLK_F_DISCARD } else { VIRTIO_BLK_F_RO };
        // After the capacity: `seg_max`, and then the limits and the alignment of a discard.
        let fields = [0, max_segments, 0, 0, 0, 0, 0, MAX_DISCARD, 1, 8].map(u32::to_le_bytes);
        Identity {
            device_id: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_RING_F_INDIRECT_DESC | 1 << VIRTIO_BLK_F_SEG_MAX | 1 << kind,
            queues: 1,
            config: [&(self.disk.size() / SECTOR).to_le_bytes(), fields.as_flattened()].concat(),
        }
    }

    pub fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        while !self.stalled
            && let Some(mut chain) = queues.pop(0)?
        {
            let mut header = [0; 16];
            if !chain.readable.read(&mut header) || chain.writable.is_empty() {
                return Err(Violation::ShortRequest);
            }
            let input = chain.writable.take(chain.writable.len() - 1);
            let (status, written) = match self.parse(header, input, chain.readable).and_then(|it| self.execute(it)) {
                Ok(written) => (Status::Ok, written),
                Err(_) if self.stalled => {
                    queues.unpop(0);
                    break;
                }
                Err(status) => (status, 0),
            };
            chain.writable.write(&[status as u8]);
            queues.complete(0, chain.head, written + 1)?;
        }
        Ok(())
    }

    fn parse<'m>(&self, header: [u8; 16], input: Buffers<'m>, output: Buffers<'m>) -> Result<Request<'m>, Status> {
        let [kind, sector]: [u64; 2] = zerocopy::transmute!(header);
        let offset = |data: &Buffers<'_>| {
            let len = data.len() as u64;
            let inside = |start: &u64| start.checked_add(len).is_some_and(|end| end <= self.disk.size());
            let whole = len.is_multiple_of(SECTOR) && data.len() <= MAX_REQUEST;
            sector.checked_mul(SECTOR).filter(|start| whole && inside(start)).ok_or(Status::IoError)
        };
        // The upper half of the first field is reserved.
        match u32::try_from(kind & 0xffff_ffff) {
            Ok(VIRTIO_BLK_T_IN) => Ok(Request::Read(offset(&input)?, input)),
            Ok(VIRTIO_BLK_T_OUT) if D::WRITABLE => Ok(Request::Write(offset(&output)?, output)),
            Ok(VIRTIO_BLK_T_OUT) => Err(Status::IoError),
            Ok(VIRTIO_BLK_T_FLUSH) => Ok(Request::Flush),
            Ok(VIRTIO_BLK_T_DISCARD) if D::WRITABLE => self.parse_discard(output).map(Request::Discard),
            _ => Err(Status::Unsupported),
        }
    }

    fn parse_discard(&self, mut data: Buffers<'_>) -> Result<Range<u64>, Status> {
        let mut segment = [0; 16];
        if !data.read(&mut segment) || !data.is_empty() {
            return Err(Status::IoError);
        }
        let [sector, rest]: [u64; 2] = zerocopy::transmute!(segment);
        let (count, flags) = (rest & 0xffff_ffff, rest >> 32);
        let end = sector.saturating_add(count);
        match flags {
            0 if count <= MAX_DISCARD.into() && end <= self.disk.size() / SECTOR => Ok(sector * SECTOR..end * SECTOR),
            0 => Err(Status::IoError),
            _ => Err(Status::Unsupported),
        }
    }

    /// Returns how many bytes went to the guest.
    fn execute(&mut self, request: Request<'_>) -> Result<usize, Status> {
        let result = match request {
            Request::Read(offset, data) => {
                let len = data.len();
                self.disk.read(offset, data).map(|()| len)
            }
            Request::Write(offset, data) => self.disk.write(offset, data).map(|()| 0),
            Request::Flush => Ok(0),
            Request::Discard(bytes) => {
                self.disk.discard(bytes);
                Ok(0)
            }
        };
        result.map_err(|error: io::Error| {
            self.stalled = D::WRITABLE && matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT));
            if self.stalled || !std::mem::replace(&mut self.failed, true) {
                report::send(&Event::DiskFailed { errno: error.raw_os_error().unwrap_or(libc::EIO) });
            }
            Status::IoError
        })
    }
}
