//! Reads choices from bytes. Most choices are valid ones, so that even random bytes get far. After the end come zeros.

use zerocopy::FromBytes;

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// Counts a loop's rounds. False once the bytes or the rounds `left` have run out.
    pub fn goes_on(&self, left: &mut usize) -> bool {
        !self.0.is_empty() && left.checked_sub(1).map(|rest| *left = rest).is_some()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, end: usize) -> usize {
        let width = (end - 1).max(1).ilog2() / 8 + 1;
        (0..width).fold(0, |value, _| value << 8 | usize::from(self.byte())) % end
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// An integer that is often small, near a power of two or near the largest.
    pub fn number<T: FromBytes>(&mut self) -> T {
        let value = match self.below(4) {
            0 => self.byte().into(),
            1 => (1u64 << self.below(8 * size_of::<T>())).wrapping_add(self.pick(&[0, 1, u64::MAX])),
            2 => !u64::from(self.byte()),
            _ => (0..size_of::<T>()).fold(0, |value, _| value << 8 | u64::from(self.byte())),
        };
        T::read_from_prefix(&value.to_le_bytes()).expect("it has at most 64 bits").0
    }

    /// `usual`, and now and then any other integer.
    pub fn mostly<T: FromBytes>(&mut self, usual: T) -> T {
        if self.one_in(16) { self.number() } else { usual }
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).unwrap()
    }

    pub fn list<T>(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| item(self)).collect()
    }

    /// Overwrites, inserts and cuts in a few places. False if it left `bytes` alone.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) -> bool {
        let edits = self.pick(&[0, 0, 0, 1, 1, 2, 8]);
        for _ in 0..edits {
            let at = self.below(bytes.len() + 1);
            let removed = self.pick(&[1, 1, 1, 0, 2, 9, usize::MAX]).min(bytes.len() - at);
            let most = self.pick(&[1, 1, 9, 255]);
            bytes.splice(at..at + removed, self.bytes(most).iter().copied());
        }
        edits > 0
    }
}
