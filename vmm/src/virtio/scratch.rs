//! The scratch disk: a snapshot's disk, under a sparse private file that holds each block written since.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

use cinderbox_snapshot::changes::{self, Sender};
use cinderbox_snapshot::{Contents, PAGE, Space, byte_len, scratch};
use rustix::fs::FallocateFlags;
use zerocopy::IntoBytes;

use super::buffers::Buffers;
use super::disk::Disk;
use crate::to_usize;

/// ext4 discards a replaced file's blocks at once, but its disk names them for up to half a minute more. So that a crash
/// leaves the old file and not zeros, discards of up to so many blocks stay in the file, up to so many in all.
const SPARED: (u64, u64) = (256, 1024);

pub struct Scratch {
    size: u64,
    base: Contents,
    private: File,
    /// Where the blocks begin in `private`. If not at 0, a copy of `written` comes before them.
    start: u64,
    /// The blocks in `private`.
    written: Bits,
    /// Those that read as zeros, wherever they are.
    discarded: Bits,
    /// The latest small discards, and their blocks in all.
    spared: (VecDeque<Range<u64>>, u64),
    /// Those that a save has sent, and the guest has not changed again.
    sent: Bits,
}

/// One for each block. Untouched parts take no memory.
struct Bits(Vec<u64>);

impl Scratch {
    pub fn new(size: u64, base: Contents, private: File) -> Self {
        let none = || Bits(vec![0; to_usize((size / PAGE).div_ceil(64))]);
        Self {
            size,
            base,
            private,
            start: 0,
            written: none(),
            discarded: none(),
            spared: Default::default(),
            sent: none(),
        }
    }

    /// Has the private file [say which blocks it holds](scratch), for when this process is gone.
    pub fn recoverable(self, is_wanted: bool) -> Self {
        Self { start: if is_wanted { scratch::map_pages(self.size) * PAGE } else { 0 }, ..self }
    }

    /// The blocks that have changed since the base was saved, or since they were last sent.
    pub fn unsent_blocks(&self) -> Vec<Range<u64>> {
        let mut blocks = Vec::new();
        let changed = self.written.0.iter().zip(&self.discarded.0).map(|(written, discarded)| written | discarded);
        for (index, changed) in changed.enumerate().filter(|(_, word)| *word != 0) {
            let (first, word) = (index as u64 * 64, changed & !self.sent.0[index]);
            let runs = changes::runs((0..64).map(|bit| word >> bit & 1 == 1));
            blocks.extend(runs.map(|run| first + run.start..first + run.end));
        }
        blocks
    }

    /// Sends one of the [`unsent_blocks`](Self::unsent_blocks).
    pub fn send(&mut self, blocks: Range<u64>, buffer: &mut Vec<u8>, to: &mut Sender<impl Write>) -> io::Result<()> {
        if self.written.has_any(blocks.clone()) {
            let len = byte_len(blocks.end - blocks.start);
            buffer.resize(buffer.len().max(len), 0);
            self.read(blocks.start * PAGE, buffers(&mut buffer[..len]))?;
            to.send(Space::Disk, blocks.start, &buffer[..len])?;
        } else {
            to.send_zeros(Space::Disk, blocks.clone())?;
        }
        self.sent.set(blocks, true);
        Ok(())
    }

    /// For when what was sent may not have been stored.
    pub fn forget_sent(&mut self) {
        self.sent = Bits(vec![0; self.sent.0.len()]);
    }

    fn mark_written(&mut self, blocks: Range<u64>, is_written: bool) -> io::Result<()> {
        self.written.set(blocks.clone(), is_written);
        if self.start == 0 || blocks.is_empty() {
            return Ok(());
        }
        let words = &mut self.written.0[to_usize(blocks.start / 64)..to_usize(blocks.end.div_ceil(64))];
        buffers(words.as_mut_bytes()).write_to(&self.private, blocks.start / 64 * 8)
    }

    /// Brings a block into the private file, so that a part of it can be written.
    fn copy_up(&mut self, block: u64) -> io::Result<()> {
        if self.written.has(block) && !self.discarded.has(block) {
            return Ok(());
        }
        let mut bytes = vec![0; byte_len(1)];
        self.read(block * PAGE, buffers(&mut bytes))?;
        buffers(&mut bytes).write_to(&self.private, self.start + block * PAGE)?;
        self.discarded.set(block..block + 1, false);
        self.mark_written(block..block + 1, true)
    }

    /// A host that cannot punch holes keeps their room until the next save.
    fn punch(&mut self, blocks: Range<u64>) {
        let (offset, len) = (self.start + blocks.start * PAGE, (blocks.end - blocks.start) * PAGE);
        let _ = self.mark_written(blocks, false);
        let _ =
            rustix::fs::fallocate(&self.private, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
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
        let place = |block| (self.discarded.has(block), self.written.has(block));
        while !data.is_empty() {
            let mut blocks = blocks(offset, &data);
            let first = place(blocks.start);
            let end = blocks.find(|&block| place(block) != first).unwrap_or(blocks.end) * PAGE;
            let part = data.take(to_usize(end - offset));
            match first {
                (true, _) => part.fill_with_zeros(),
                (_, true) => part.read_from(&self.private, self.start + offset)?,
                _ => self.read_base(offset, part)?,
            }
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
        self.sent.set(blocks.clone(), false);
        data.write_to(&self.private, self.start + offset)?;
        self.discarded.set(blocks.clone(), false);
        self.mark_written(blocks, true)
    }

    /// Only whole blocks go.
    fn discard(&mut self, bytes: Range<u64>) {
        let (blocks, (longest, most)) = (bytes.start.div_ceil(PAGE)..bytes.end / PAGE, SPARED);
        self.discarded.set(blocks.clone(), true);
        self.sent.set(blocks.clone(), false);
        if !self.written.has_any(blocks.clone()) {
            return;
        } else if self.start == 0 || blocks.end - blocks.start > longest {
            return self.punch(blocks);
        }
        self.spared.1 += blocks.end - blocks.start;
        self.spared.0.push_back(blocks);
        while self.spared.1 > most
            && let Some(oldest) = self.spared.0.pop_front()
        {
            self.spared.1 -= oldest.end - oldest.start;
            let unwritten: Vec<_> = changes::runs(oldest.clone().map(|block| self.discarded.has(block))).collect();
            unwritten.into_iter().for_each(|run| self.punch(oldest.start + run.start..oldest.start + run.end));
        }
    }
}

impl Bits {
    fn has(&self, block: u64) -> bool {
        self.0[to_usize(block / 64)] >> (block % 64) & 1 == 1
    }

    fn has_any(&self, blocks: Range<u64>) -> bool {
        masks(blocks).any(|(word, mask)| self.0[word] & mask != 0)
    }

    fn set(&mut self, blocks: Range<u64>, value: bool) {
        for (word, mask) in masks(blocks) {
            let changed = if value { self.0[word] | mask } else { self.0[word] & !mask };
            if changed != self.0[word] {
                self.0[word] = changed;
            }
        }
    }
}

/// Each word that has a bit for one of `blocks`, and those bits.
fn masks(blocks: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    let words = if blocks.is_empty() { 0..0 } else { blocks.start / 64..blocks.end.div_ceil(64) };
    words.map(move |word| {
        let (below, above) = (blocks.start.saturating_sub(word * 64), (word * 64 + 64).saturating_sub(blocks.end));
        (to_usize(word), (u64::MAX << below) & (u64::MAX >> above))
    })
}

/// The blocks that `data` touches at `offset`.
fn blocks(offset: u64, data: &Buffers<'_>) -> Range<u64> {
    offset / PAGE..(offset + data.len() as u64).div_ceil(PAGE)
}

fn buffers(bytes: &mut [u8]) -> Buffers<'_> {
    let mut buffers = Buffers::default();
    buffers.push(bytes.into());
    buffers
}
