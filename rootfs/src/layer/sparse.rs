//! Which parts of a file the stream holds. GNU tar has four ways to say so.

use std::collections::VecDeque;
use std::ops::Range;

use super::header::{Header, RECORD, bad_field, number};
use super::{Reader, pax};
use crate::Result;

#[derive(Default)]
pub struct Layout {
    pub size: u64,
    pub position: u64,
    /// What lies between these is zeros.
    parts: VecDeque<Range<u64>>,
}

impl Layout {
    /// `map` has offsets and lengths in turn, and has to account for exactly `stored` bytes.
    fn new(size: u64, map: &[u64], stored: u64) -> Option<Self> {
        let (pairs, []) = map.as_chunks() else { return None };
        let (mut parts, mut end, mut total) = (VecDeque::new(), 0, 0);
        for &[offset, len] in pairs {
            end = offset.checked_add(len).filter(|&next_end| offset >= end && next_end <= size)?;
            total += len;
            parts.push_back(offset..end);
        }
        (total == stored).then_some(Self { size, position: 0, parts })
    }

    /// Whether a hole comes next, and the length of what comes.
    pub fn run(&mut self) -> (bool, u64) {
        while self.parts.pop_front_if(|part| part.end <= self.position).is_some() {}
        match self.parts.front() {
            Some(part) if part.start <= self.position => (false, part.end - self.position),
            next => (true, next.map_or(self.size, |part| part.start) - self.position),
        }
    }
}

impl Reader<'_> {
    pub(super) fn layout(&mut self, header: &Header, sparse: &pax::Sparse) -> Result<Layout> {
        let (size, map) = match (sparse.size, sparse.major_version) {
            _ if header.type_flag() == b'S' => (number(&header.0[483..495], "size")?, self.map_in_headers(header)?),
            (None, 0) => (self.unread, vec![0, self.unread]),
            (Some(size), 0) => (size, sparse.map.clone()),
            (Some(size), 1) => (size, self.map_in_contents()?),
            _ => return Err(bad_field("sparse format")),
        };
        Layout::new(size, &map, self.unread).ok_or_else(|| bad_field("sparse map"))
    }

    /// Pairs of numeric fields, then a byte that says whether a further record of them follows.
    fn map_in_headers(&mut self, header: &Header) -> Result<Vec<u64>> {
        let (mut map, mut fields) = (Vec::new(), header.0[386..483].to_vec());
        loop {
            let (pairs, rest) = fields.as_chunks::<24>();
            for pair in pairs.iter().take_while(|pair| pair[0] != 0) {
                map.extend([number::<u64>(&pair[..12], "sparse map")?, number(&pair[12..], "sparse map")?]);
            }
            if rest[0] == 0 {
                return Ok(map);
            }
            fields = self.header_records(1)?;
        }
    }

    /// Lines with the number of pairs and then the pairs, padded to whole records.
    fn map_in_contents(&mut self) -> Result<Vec<u64>> {
        let (mut numbers, mut line) = (Vec::<u64>::new(), Vec::new());
        loop {
            self.unread = self.unread.checked_sub(RECORD as u64).ok_or_else(|| bad_field("sparse map"))?;
            for byte in self.header_records(1)? {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                numbers.push(pax::decimal(&line, "sparse map")?);
                line.clear();
                if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                    return Ok(numbers.split_off(1));
                }
            }
        }
    }
}
