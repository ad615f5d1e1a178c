//! The latest output of a command that has no connection.

use std::collections::VecDeque;

use cinderbox_protocol::frame::Kind;

pub const CAPACITY: usize = 256 << 10;

#[derive(Default)]
pub struct Backlog {
    bytes: VecDeque<u8>,
    /// Divides `bytes` into stretches from one stream each.
    runs: VecDeque<(Kind, usize)>,
    dropped: u64,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// How many older bytes had to make room.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    pub fn push(&mut self, kind: Kind, bytes: &[u8]) {
        let (skipped, bytes) = bytes.split_at(bytes.len().saturating_sub(CAPACITY));
        self.dropped += skipped.len() as u64;
        self.drop_oldest((self.len() + bytes.len()).saturating_sub(CAPACITY));
        self.bytes.extend(bytes);
        match self.runs.back_mut() {
            Some((last, len)) if *last == kind => *len += bytes.len(),
            _ if bytes.is_empty() => {}
            _ => self.runs.push_back((kind, bytes.len())),
        }
    }

    /// Frees the memory, and counts its contents as dropped.
    pub fn drop_all(&mut self) {
        *self = Self { dropped: self.dropped + self.len() as u64, ..Self::default() };
    }

    /// Hands each stretch of output to `receive`, oldest first.
    pub fn replay(mut self, mut receive: impl FnMut(Kind, &[u8])) {
        let mut rest = &*self.bytes.make_contiguous();
        for (kind, len) in self.runs {
            receive(kind, &rest[..len]);
            rest = &rest[len..];
        }
    }

    fn drop_oldest(&mut self, mut count: usize) {
        self.bytes.drain(..count);
        self.dropped += count as u64;
        while let Some((_, len)) = self.runs.front_mut() {
            if *len > count {
                *len -= count;
                return;
            }
            count -= *len;
            self.runs.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(backlog: Backlog) -> Vec<(Kind, Vec<u8>)> {
        let mut runs = Vec::new();
        backlog.replay(|kind, bytes| runs.push((kind, bytes.to_vec())));
        runs
    }

    #[test]
    fn streams_stay_apart_and_in_order() {
        let mut backlog = Backlog::default();
        for (kind, text) in [(Kind::Stdout, "a"), (Kind::Stderr, ""), (Kind::Stdout, "b"), (Kind::Stderr, "c")] {
            backlog.push(kind, text.as_bytes());
        }
        assert_eq!(contents(backlog), [(Kind::Stdout, b"ab".to_vec()), (Kind::Stderr, b"c".to_vec())]);
    }

    #[test]
    fn the_oldest_bytes_make_room_and_are_counted() {
        let mut backlog = Backlog::default();
        backlog.push(Kind::Stdout, b"gone");
        backlog.push(Kind::Stderr, b"12345");
        backlog.push(Kind::Stdout, &vec![7; CAPACITY - 2]);
        assert_eq!(backlog.dropped(), 7);
        assert_eq!(contents(backlog), [(Kind::Stderr, b"45".to_vec()), (Kind::Stdout, vec![7; CAPACITY - 2])]);
    }

    #[test]
    fn one_oversized_write_keeps_its_end() {
        let mut backlog = Backlog::default();
        backlog.push(Kind::Stdout, &[vec![1; 10], vec![2; CAPACITY]].concat());
        assert_eq!(backlog.dropped(), 10);
        assert_eq!(contents(backlog), [(Kind::Stdout, vec![2; CAPACITY])]);
    }
}
