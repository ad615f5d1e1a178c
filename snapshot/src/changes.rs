//! The stream in which a monitor hands over the pages that have changed.
//!
//! The monitor never writes a layer itself: one that a guest has taken over could keep the descriptor, and
//! rewrite the memory of its clones. A record is three little-endian 64-bit numbers (kind, first page, pages)
//! and then the data, if any. Records ascend, memory first. The stream is never stored.

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use crate::contents::{CHUNK_PAGES, chunks};
use crate::{Contents, LayerWriter, PAGE, Piece, Result, Shape, Space, ZERO_PAGE, byte_len, malformed};

const END: u64 = 0;
const MEMORY: u64 = 1;
const DISK: u64 = 2;
const ZEROS: u64 = 4;

/// A shorter run of zeros is stored with its neighbours, because every gap costs a restore one more mapping.
pub const SHORTEST_GAP: u64 = 16;

/// Writes a stream of the pages that differ from a base.
pub struct Sender<W> {
    to: W,
    base: Contents,
    /// Room for a chunk of the base.
    old: Vec<u8>,
}

impl<W: Write> Sender<W> {
    pub fn new(to: W, base: Contents) -> Self {
        Self { to, base, old: vec![0; byte_len(CHUNK_PAGES)] }
    }

    pub fn stream(&self) -> &W {
        &self.to
    }

    /// Sends what is new in `bytes`, which are whole pages from page `start` on.
    pub fn send(&mut self, space: Space, start: u64, bytes: &[u8]) -> io::Result<()> {
        let mut sent = 0;
        for zeros in runs(bytes.chunks_exact(byte_len(1)).map(|page| page == ZERO_PAGE)) {
            if zeros.end - zeros.start >= SHORTEST_GAP {
                self.send_data(space, start + sent, slice(bytes, sent..zeros.start))?;
                record(&mut self.to, kind(space) | ZEROS, start + zeros.start, zeros.end - zeros.start, &[])?;
                sent = zeros.end;
            }
        }
        self.send_data(space, start + sent, &bytes[byte_len(sent)..])
    }

    /// Like [`send`](Self::send) for pages that are all zero, without a look at each.
    pub fn send_zeros(&mut self, space: Space, pages: Range<u64>) -> io::Result<()> {
        match pages.end - pages.start {
            _ if self.base.table(space).pieces(pages.clone()).all(|piece| piece.source.is_none()) => Ok(()),
            count @ SHORTEST_GAP.. => record(&mut self.to, kind(space) | ZEROS, pages.start, count, &[]),
            count => self.send_data(space, pages.start, &vec![0; byte_len(count)]),
        }
    }

    /// Ends the stream.
    pub fn finish(&mut self) -> io::Result<()> {
        record(&mut self.to, END, 0, 0, &[])?;
        self.to.flush()
    }

    fn send_data(&mut self, space: Space, start: u64, bytes: &[u8]) -> io::Result<()> {
        let mut differs = Vec::new();
        for piece in self.base.table(space).pieces(start..start + bytes.len() as u64 / PAGE) {
            for chunk in chunks(piece.pages) {
                let new = slice(bytes, chunk.start - start..chunk.end - start).chunks_exact(byte_len(1));
                if piece.source.is_none() {
                    differs.extend(new.map(|page| page != ZERO_PAGE));
                    continue;
                }
                let old = &mut self.old[..byte_len(chunk.end - chunk.start)];
                self.base.read(space, chunk.start, old)?;
                differs.extend(new.zip(old.chunks_exact(byte_len(1))).map(|(new, old)| new != old));
            }
        }
        runs(differs.into_iter()).try_for_each(|run| {
            record(&mut self.to, kind(space), start + run.start, run.end - run.start, slice(bytes, run))
        })
    }
}

fn kind(space: Space) -> u64 {
    if space == Space::Memory { MEMORY } else { DISK }
}

/// Reads a whole stream, stores its pages in `writer`, and returns `base` with them laid over it.
/// The sender is not trusted: it cannot make this store more than `shape` holds.
pub fn receive(from: &mut impl Read, shape: Shape, base: &Contents, mut writer: LayerWriter) -> Result<Contents> {
    let mut changes: [Vec<Piece>; 2] = Default::default();
    let mut reached = (Space::Memory, 0);
    let mut buffer = Vec::new();
    loop {
        let mut header = [[0; 8]; 3];
        from.read_exact(header.as_flattened_mut())?;
        let [kind, start, count] = header.map(u64::from_le_bytes);
        let space = match kind & !ZEROS {
            END if kind == END => return Ok(base.with(&changes, writer)?),
            MEMORY => Space::Memory,
            DISK => Space::Disk,
            _ => return malformed("the monitor sent an unknown kind of change"),
        };
        let end = start.saturating_add(count);
        // Zeros cost the sender nothing, so page by page they would only swell `changes`.
        let shortest = if kind & ZEROS == 0 { 1 } else { SHORTEST_GAP };
        if count < shortest || (space, start) < reached || end > shape.pages(space) {
            return malformed("the monitor sent a change that is too short, out of order or out of bounds");
        }
        reached = (space, end);
        let changes = &mut changes[space as usize];
        if kind & ZEROS != 0 {
            changes.push(Piece { pages: start..end, source: None });
            continue;
        }
        if let Some(gap) = short_gap(base, space, changes.last(), start) {
            changes.push(base.copy(space, gap, &mut writer)?);
        }
        changes.push(Piece { pages: start..end, source: Some(writer.position()) });
        for chunk in chunks(start..end) {
            let len = byte_len(chunk.end - chunk.start);
            // It never shrinks, so that no byte is cleared twice.
            buffer.resize(buffer.len().max(len), 0);
            from.read_exact(&mut buffer[..len])?;
            writer.append(&buffer[..len])?;
        }
    }
}

/// The pages between the `last` stored change and `next`, if they are few and all zero.
fn short_gap(base: &Contents, space: Space, last: Option<&Piece>, next: u64) -> Option<Range<u64>> {
    let gap = last.filter(|last| last.source.is_some())?.pages.end..next;
    let short = (1..SHORTEST_GAP).contains(&(gap.end - gap.start));
    (short && base.table(space).pieces(gap.clone()).all(|piece| piece.source.is_none())).then_some(gap)
}

/// The ranges of positions at which `flags` is true.
pub fn runs(flags: impl Iterator<Item = bool>) -> impl Iterator<Item = Range<u64>> {
    let mut flags = (0..).zip(flags);
    std::iter::from_fn(move || {
        let (start, _) = flags.find(|(_, flag)| *flag)?;
        Some(start..start + 1 + flags.by_ref().take_while(|(_, flag)| *flag).count() as u64)
    })
}

fn slice(bytes: &[u8], pages: Range<u64>) -> &[u8] {
    &bytes[byte_len(pages.start)..byte_len(pages.end)]
}

fn record(to: &mut dyn Write, kind: u64, start: u64, count: u64, data: &[u8]) -> io::Result<()> {
    let header = [kind, start, count].map(u64::to_le_bytes);
    let mut parts = &mut [IoSlice::new(header.as_flattened()), IoSlice::new(data)][..];
    while !parts.is_empty() {
        match to.write_vectored(parts) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut parts, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
