//! The stream in which a monitor hands over the pages that may have changed.
//!
//! The monitor never writes a layer itself: one that a guest has taken over could keep the descriptor, and
//! rewrite the memory of its clones. A record is three little-endian 64-bit numbers (kind, first page, pages)
//! and then the data, if any. Records ascend, memory first. The stream is never stored.

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use crate::contents::chunks;
use crate::{Contents, LayerWriter, PAGE, Piece, Result, Shape, Space, ZERO_PAGE, byte_len, malformed};

const END: u64 = 0;
const MEMORY: u64 = 1;
const DISK: u64 = 2;
const ZEROS: u64 = 4;

/// A shorter run of zeros is stored with its neighbours, because every gap costs a restore one more mapping.
const SHORTEST_GAP: u64 = 16;

/// Sends `bytes`, which are whole pages from page `start` on.
pub fn send(to: &mut impl Write, space: Space, start: u64, bytes: &[u8]) -> io::Result<()> {
    let kind = if space == Space::Memory { MEMORY } else { DISK };
    let send_data = |to: &mut dyn Write, pages: Range<u64>| match pages.is_empty() {
        true => Ok(()),
        false => record(to, kind, start + pages.start, pages.end - pages.start, slice(bytes, pages)),
    };
    let mut sent = 0;
    for zeros in runs(bytes.chunks_exact(byte_len(1)).map(|page| page == ZERO_PAGE)) {
        if zeros.end - zeros.start >= SHORTEST_GAP {
            send_data(to, sent..zeros.start)?;
            record(to, kind | ZEROS, start + zeros.start, zeros.end - zeros.start, &[])?;
            sent = zeros.end;
        }
    }
    send_data(to, sent..bytes.len() as u64 / PAGE)
}

/// Ends the stream.
pub fn finish(to: &mut impl Write) -> io::Result<()> {
    record(to, END, 0, 0, &[])
}

/// Reads a whole stream, stores in `writer` the pages that differ from `base`, and returns the new contents.
/// The sender is not trusted: it cannot make this store more than `shape` holds.
pub fn receive(from: &mut impl Read, shape: Shape, base: &Contents, mut writer: LayerWriter) -> Result<Contents> {
    let mut changes: [Vec<Piece>; 2] = Default::default();
    let mut reached = (Space::Memory, 0);
    let (mut new, mut old) = (Vec::new(), Vec::new());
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
        for chunk in chunks(start..end) {
            let len = byte_len(chunk.end - chunk.start);
            // They never shrink, so that no byte is cleared twice.
            new.resize(new.len().max(len), 0);
            old.resize(new.len(), 0);
            let (new, old) = (&mut new[..len], &mut old[..len]);
            from.read_exact(new)?;
            base.read(space, chunk.start, old)?;
            let differs = new.chunks_exact(byte_len(1)).zip(old.chunks_exact(byte_len(1))).map(|(new, old)| new != old);
            for run in runs(differs) {
                let pages = chunk.start + run.start..chunk.start + run.end;
                if let Some(gap) = short_gap(base, space, changes.last(), pages.start) {
                    changes.push(base.copy(space, gap, &mut writer)?);
                }
                changes.push(Piece { pages, source: Some(writer.position()) });
                writer.append(slice(new, run))?;
            }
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
