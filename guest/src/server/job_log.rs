//! The end of a job's output. Readers name an offset, so none takes anything from another or holds the job up.

use std::collections::VecDeque;

use cinderbox_protocol::frame::Kind;

/// Output is dropped a chunk at a time.
pub const CHUNK_LEN: usize = 16 << 10;
/// What a chunk takes besides its bytes. Counting it bounds a job that changes streams at every byte.
const CHUNK_COST: usize = 128;

#[derive(Default)]
pub struct JobLog {
    chunks: VecDeque<Chunk>,
    end: u64,
    memory: usize,
}

struct Chunk {
    /// Counts the bytes of both streams, from the job's start.
    offset: u64,
    kind: Kind,
    bytes: Vec<u8>,
}

impl JobLog {
    /// The offset of the oldest byte that is kept.
    pub fn start(&self) -> u64 {
        self.chunks.front().map_or(self.end, |chunk| chunk.offset)
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    pub fn push(&mut self, kind: Kind, bytes: &[u8]) {
        for piece in bytes.chunks(CHUNK_LEN) {
            match self.chunks.back_mut() {
                Some(last) if last.kind == kind && last.bytes.len() + piece.len() <= CHUNK_LEN => {
                    last.bytes.reserve_exact(piece.len());
                    last.bytes.extend_from_slice(piece);
                }
                _ => {
                    self.chunks.push_back(Chunk { offset: self.end, kind, bytes: piece.to_vec() });
                    self.memory += CHUNK_COST;
                }
            }
            self.end += piece.len() as u64;
            self.memory += piece.len();
        }
    }

    /// Drops the oldest output until the rest takes at most `memory`.
    pub fn shrink_to(&mut self, memory: usize) {
        while self.memory > memory
            && let Some(oldest) = self.chunks.pop_front()
        {
            self.memory -= oldest.bytes.len() + CHUNK_COST;
        }
        self.chunks.shrink_to(2 * self.chunks.len());
    }

    /// What is kept of the output from the offset `from` on, in pieces of one stream each.
    pub fn read(&self, from: u64) -> impl Iterator<Item = (Kind, &[u8])> {
        let first = self.chunks.partition_point(|chunk| chunk.offset + chunk.bytes.len() as u64 <= from);
        self.chunks.range(first..).map(move |chunk| {
            let seen = usize::try_from(from.saturating_sub(chunk.offset)).unwrap_or(chunk.bytes.len());
            (chunk.kind, &chunk.bytes[seen..])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_begins_at_any_offset_and_keeps_the_streams_apart() {
        let mut log = JobLog::default();
        for (kind, text) in [(Kind::Stdout, "ab"), (Kind::Stderr, ""), (Kind::Stdout, "c"), (Kind::Stderr, "de")] {
            log.push(kind, text.as_bytes());
        }
        let read = |from| log.read(from).collect::<Vec<_>>();
        assert_eq!(read(0), [(Kind::Stdout, &b"abc"[..]), (Kind::Stderr, b"de")]);
        assert_eq!(read(2), [(Kind::Stdout, &b"c"[..]), (Kind::Stderr, b"de")]);
        assert_eq!(read(3), [(Kind::Stderr, &b"de"[..])]);
        assert!(read(5).is_empty() && read(u64::MAX).is_empty());
    }

    #[test]
    fn a_job_that_changes_streams_at_every_byte_is_bounded_too() {
        let mut log = JobLog::default();
        for kind in [Kind::Stdout, Kind::Stderr].into_iter().cycle().take(10_000) {
            log.push(kind, b"x");
        }
        log.shrink_to(100 * (CHUNK_COST + 1));
        assert_eq!((log.start(), log.end(), log.read(0).count()), (9900, 10_000, 100));
        assert!(log.chunks.capacity() * size_of::<Chunk>() <= log.memory());
        log.shrink_to(0);
        assert_eq!((log.start(), log.memory()), (10_000, 0));
    }
}
