//! The output file. Contents are appended as they arrive, and the gaps that removed files leave are closed at the end.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::FallocateFlags;

use super::{BLOCK, INODE_SIZE, Range, narrow};
use crate::{Error, Result};

const BUFFER_SIZE: usize = 256 << 10;
/// Tails wait for their inodes in batches of this size, of which only the last is in memory.
const BATCH_SIZE: usize = 4 << 20;
/// A larger file, or one with a longer tail, would save little and spread the inodes over more blocks.
const MAX_SIZE_WITH_TAIL: u64 = 64 << 10;
const MAX_INODE_WITH_TAIL: u64 = 3 << 10;

pub struct Spool {
    file: File,
    buffer: Box<[u8]>,
    filled: usize,
    /// Where the buffer goes.
    flushed: u64,
    batch: Vec<u8>,
    batch_positions: Vec<u64>,
}

/// Where the contents of a file wait.
#[derive(Clone)]
pub struct Stored {
    pub size: u64,
    /// Of all but the tail.
    pub position: u64,
    pub tail: u16,
    batch: u32,
    offset_in_batch: u32,
}

pub struct Move {
    pub from: u64,
    pub to: u64,
    pub len: u64,
}

impl Spool {
    pub fn new(file: File) -> Self {
        let buffer = vec![0; BUFFER_SIZE].into();
        Self { file, buffer, filled: 0, flushed: BLOCK, batch: Vec::new(), batch_positions: Vec::new() }
    }

    /// The output's device and inode.
    pub fn identity(&self) -> Result<(u64, u64)> {
        self.file.metadata().map(|metadata| (metadata.dev(), metadata.ino())).map_err(cannot_write)
    }

    pub fn position(&self) -> u64 {
        self.flushed + self.filled as u64
    }

    pub fn store(&mut self, data: &mut dyn Read, size: u64, xattrs_len: usize) -> Result<Stored> {
        let fits = size < MAX_SIZE_WITH_TAIL && INODE_SIZE + xattrs_len as u64 + size % BLOCK <= MAX_INODE_WITH_TAIL;
        let tail: u16 = if fits { narrow(size % BLOCK) } else { 0 };
        if self.batch.len() + usize::from(tail) > BATCH_SIZE {
            let mut batch = std::mem::take(&mut self.batch);
            self.batch_positions.push(self.position());
            self.append(&batch)?;
            self.pad_to(self.position().next_multiple_of(BLOCK))?;
            batch.clear();
            self.batch = batch;
        }
        let (position, offset) = (self.position(), self.batch.len());
        self.append_from(data, size - u64::from(tail))?;
        self.pad_to(self.position().next_multiple_of(BLOCK))?;
        self.batch.resize(offset + usize::from(tail), 0);
        data.read_exact(&mut self.batch[offset..]).map_err(cannot_read)?;
        Ok(Stored { size, position, tail, batch: narrow(self.batch_positions.len()), offset_in_batch: narrow(offset) })
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        let len = bytes.len() as u64;
        self.append_from(&mut bytes, len)
    }

    pub fn pad_to(&mut self, position: u64) -> Result<()> {
        self.append_from(&mut io::repeat(0), position - self.position())
    }

    pub fn load(&mut self, stored: &Stored) -> Result<Vec<u8>> {
        Ok([self.read_back(stored.position, stored.size - u64::from(stored.tail))?, self.tail(stored)?].concat())
    }

    pub fn open(&mut self, stored: &Stored) -> Result<impl Read + use<'_>> {
        let tail = self.tail(stored)?;
        self.flush()?;
        let blocks = Range { file: &self.file, position: stored.position }.take(stored.size - u64::from(stored.tail));
        Ok(blocks.chain(io::Cursor::new(tail)))
    }

    /// Writes out all so far. More may follow.
    pub fn publish(&mut self, first_block: &[u8]) -> Result<()> {
        self.flush()?;
        self.file.write_all_at(first_block, 0).map_err(cannot_write)
    }

    pub fn append_tail(&mut self, stored: &Stored) -> Result<()> {
        let tail = self.tail(stored)?;
        self.append(&tail)
    }

    fn tail(&mut self, stored: &Stored) -> Result<Vec<u8>> {
        match self.batch_positions.get(stored.batch as usize) {
            Some(batch) => self.read_back(batch + u64::from(stored.offset_in_batch), stored.tail.into()),
            None => Ok(self.batch[stored.offset_in_batch as usize..][..stored.tail.into()].to_vec()),
        }
    }

    fn read_back(&mut self, position: u64, len: u64) -> Result<Vec<u8>> {
        if position + len > self.flushed {
            self.flush()?;
        }
        let mut bytes = vec![0; narrow(len)];
        self.file.read_exact_at(&mut bytes, position).map_err(cannot_write)?;
        Ok(bytes)
    }

    /// `moves` are in order, lead towards the start, and together cover the image from its second block to `len`.
    pub fn finish(mut self, moves: &[Move], first_block: &[u8], len: u64) -> Result<()> {
        self.flush()?;
        let mut moves = moves.iter().filter(|step| step.from != step.to);
        moves.try_for_each(|step| self.slide(step)).map_err(cannot_write)?;
        self.file.write_all_at(first_block, 0).and_then(|()| self.file.set_len(len)).map_err(cannot_write)
    }

    fn slide(&mut self, step: &Move) -> io::Result<()> {
        for done in (0..step.len).step_by(BUFFER_SIZE) {
            let len = (step.len - done).min(BUFFER_SIZE as u64);
            let chunk = &mut self.buffer[..narrow(len)];
            self.file.read_exact_at(chunk, step.from + done)?;
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if !is_zero(chunk) || rustix::fs::fallocate(&self.file, hole, step.to + done, len).is_err() {
                self.file.write_all_at(chunk, step.to + done)?;
            }
        }
        Ok(())
    }

    fn append_from(&mut self, data: &mut dyn Read, mut len: u64) -> Result<()> {
        while len > 0 {
            let count = len.min((BUFFER_SIZE - self.filled) as u64);
            let end = self.filled + narrow::<usize>(count);
            data.read_exact(&mut self.buffer[self.filled..end]).map_err(cannot_read)?;
            (self.filled, len) = (end, len - count);
            if self.filled == BUFFER_SIZE {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Long runs of zeros become holes, so that sparse files cost the host no disk.
    fn flush(&mut self) -> Result<()> {
        let (bytes, end) = (&self.buffer[..self.filled], self.position());
        let outcome = if is_zero(bytes) { self.file.set_len(end) } else { self.file.write_all_at(bytes, self.flushed) };
        (self.flushed, self.filled) = (end, 0);
        outcome.map_err(cannot_write)
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(512).all(|chunk| chunk == &[0; 512][..chunk.len()])
}

fn cannot_read(error: io::Error) -> Error {
    Error::io("read it", &error)
}

fn cannot_write(error: io::Error) -> Error {
    Error::io("write the image", &error)
}
