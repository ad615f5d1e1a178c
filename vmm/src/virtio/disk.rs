//! What lies behind a block device: the read-only image, or the scratch disk's copy-on-write layers.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use cinderbox_snapshot::changes::{self, Sender};
use cinderbox_snapshot::{Contents, PAGE, Space, byte_len};

use super::buffers::Buffers;
use crate::to_usize;

/// Callers stay inside the disk's size.
pub trait Disk {
    const WRITABLE: bool;
    fn size(&self) -> u64;
    fn read(&self, offset: u64, data: Buffers<'_>) -> io::Result<()>;
    fn write(&mut self, offset: u64, data: Buffers<'_>) -> io::Result<()>;
}

pub struct Image {
    file: File,
    size: u64,
}

impl Image {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: rustix::fs::seek(&file, rustix::fs::SeekFrom::End(0))?, file })
    }
}

impl Disk for Image {
    const WRITABLE: bool = false;

    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, offset: u64, data: Buffers<'_>) -> io::Result<()> {
        data.read_from(&self.file, offset)
    }

    fn write(&mut self, _: u64, _: Buffers<'_>) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}

/// A snapshot's disk, under a sparse private file that holds each block written since, at its own offset.
pub struct Scratch {
    size: u64,
    base: Contents,
    private: File,
    /// One bit for each block in `private`. Untouched parts of it take no memory.
    written: Vec<u64>,
    /// The same, for those that a save has sent and the guest has not written again.
    sent: Vec<u64>,
}

impl Scratch {
    pub fn new(size: u64, base: Contents, private: File) -> Self {
        let no_blocks = || vec![0; to_usize((size / PAGE).div_ceil(64))];
        Self { size, base, private, written: no_blocks(), sent: no_blocks() }
    }

    /// The blocks that were written since the base was saved, or since they were last sent.
    pub fn unsent_blocks(&self) -> Vec<Range<u64>> {
        let mut blocks = Vec::new();
        for (index, written) in self.written.iter().enumerate().filter(|(_, word)| **word != 0) {
            let (first, word) = (index as u64 * 64, written & !self.sent[index]);
            let runs = changes::runs((0..64).map(|bit| word >> bit & 1 == 1));
            blocks.extend(runs.map(|run| first + run.start..first + run.end));
        }
        blocks
    }

    /// Sends one of the [`unsent_blocks`](Self::unsent_blocks).
    pub fn send(&mut self, blocks: Range<u64>, buffer: &mut Vec<u8>, to: &mut Sender<impl Write>) -> io::Result<()> {
        let len = byte_len(blocks.end - blocks.start);
        buffer.resize(buffer.len().max(len), 0);
        self.private.read_exact_at(&mut buffer[..len], blocks.start * PAGE)?;
        to.send(Space::Disk, blocks.start, &buffer[..len])?;
        blocks.for_each(|block| self.sent[to_usize(block / 64)] |= 1 << (block % 64));
        Ok(())
    }

    /// For when what was sent may not have been stored.
    pub fn forget_sent(&mut self) {
        self.sent = vec![0; self.sent.len()];
    }

    fn is_written(&self, block: u64) -> bool {
        self.written[to_usize(block / 64)] >> (block % 64) & 1 == 1
    }

    fn mark_written(&mut self, blocks: Range<u64>) {
        for block in blocks {
            self.written[to_usize(block / 64)] |= 1 << (block % 64);
        }
    }

    fn mark_unsent(&mut self, blocks: Range<u64>) {
        for block in blocks {
            self.sent[to_usize(block / 64)] &= !(1 << (block % 64));
        }
    }

    /// Brings a block into the private file, so that a part of it can be written.
    fn copy_up(&mut self, block: u64) -> io::Result<()> {
        if !self.is_written(block) {
            let mut bytes = vec![0; byte_len(1)];
            self.base.read(Space::Disk, block, &mut bytes)?;
            let mut data = Buffers::default();
            data.push(bytes.as_mut_slice().into());
            data.write_to(&self.private, block * PAGE)?;
            self.mark_written(block..block + 1);
        }
        Ok(())
    }

    fn read_base(&self, mut offset: u64, mut data: Buffers<'_>) -> io::Result<()> {
        for piece in self.base.table(Space::Disk).pieces(blocks(offset, &data)) {
            let part = data.take(to_usize(piece.pages.end * PAGE - offset));
            match piece.source {
                Some((layer, page)) => {
                    part.read_from(self.base.file(layer), page * PAGE + (offset - piece.pages.start * PAGE))?;
                }
                None => part.fill_with_zeros(),
            }
            offset = piece.pages.end * PAGE;
        }
        Ok(())
    }
}

impl Disk for Scratch {
    const WRITABLE: bool = true;

    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, mut offset: u64, mut data: Buffers<'_>) -> io::Result<()> {
        while !data.is_empty() {
            let mut blocks = blocks(offset, &data);
            let written = self.is_written(blocks.start);
            let end = blocks.find(|&block| self.is_written(block) != written).unwrap_or(blocks.end) * PAGE;
            let part = data.take(to_usize(end - offset));
            if written { part.read_from(&self.private, offset) } else { self.read_base(offset, part) }?;
            offset = end;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: Buffers<'_>) -> io::Result<()> {
        for edge in [offset, offset + data.len() as u64] {
            if !edge.is_multiple_of(PAGE) {
                self.copy_up(edge / PAGE)?;
            }
        }
        let blocks = blocks(offset, &data);
        // A write that fails may have changed some of them.
        self.mark_unsent(blocks.clone());
        data.write_to(&self.private, offset)?;
        self.mark_written(blocks);
        Ok(())
    }
}

/// The blocks that `data` touches at `offset`.
fn blocks(offset: u64, data: &Buffers<'_>) -> Range<u64> {
    offset / PAGE..(offset + data.len() as u64).div_ceil(PAGE)
}
