//! Hides secrets in a stream, wherever its chunks are cut.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use memchr::memmem;

/// Overwrites each byte of a secret with `*`, so that lengths and framing stay valid.
#[derive(Clone, Default)]
pub struct Masker {
    needles: Vec<Vec<u8>>,
    /// What tokens and base64 are made of, and any other byte of a value. Sorted.
    alphabet: Vec<u8>,
    /// The end of the stream so far that may begin a needle, as it came.
    tail: Vec<u8>,
    /// The end of `tail` that was not yet given out, masked.
    held: Vec<u8>,
}

impl Masker {
    /// It also finds `values` inside base64 text, such as Basic credentials with any user name.
    pub fn new<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut needles = Vec::new();
        for value in values.into_iter().filter(|value| !value.is_empty()) {
            needles.push(value.to_vec());
            for shift in 0..3_usize {
                let text = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..shift], value].concat());
                // The characters that depend on the value alone. Very few would match by chance.
                let own = &text.as_bytes()[(shift * 8).div_ceil(6)..(shift + value.len()) * 8 / 6];
                needles.extend((own.len() >= 4).then(|| own.to_vec()));
            }
        }
        let usual = (0..=u8::MAX).filter(|byte| byte.is_ascii_alphanumeric() || b"+-./=_".contains(byte));
        let alphabet = BTreeSet::from_iter(usual.chain(needles.concat())).into_iter().collect();
        Self { needles, alphabet, ..Self::default() }
    }

    /// Masks something that is no part of the stream.
    pub fn whole(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        self.overwrite(bytes, &mut masked);
        masked
    }

    /// Whether `text` has a secret in it, in any case.
    pub fn is_in(&self, text: &str) -> bool {
        let text = text.to_ascii_lowercase();
        self.needles.iter().any(|needle| memmem::find(text.as_bytes(), &needle.to_ascii_lowercase()).is_some())
    }

    /// Returns all of the stream that is known to be safe. An unfinished word at its end is held back.
    ///
    /// That must not depend on whether the word begins a secret. The guest sees what is held, so with a server that
    /// returns its uploads it could guess a secret one byte after the other.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let raw = [&self.tail, chunk].concat();
        let mut masked = [&self.held, chunk].concat();
        self.overwrite(&raw, &mut masked);
        let most = self.needles.iter().map(|needle| needle.len() - 1).max().unwrap_or(0);
        let open = raw.iter().rev().take(most).take_while(|byte| self.alphabet.binary_search(byte).is_ok()).count();
        self.tail = raw[raw.len() - open..].to_vec();
        self.held = masked.split_off(masked.len().saturating_sub(open));
        masked
    }

    /// Gives out what is held back. If the rest of a secret follows after all, that rest is still masked.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    /// The same, but for the last `len` bytes of the stream.
    pub fn release_all_but(&mut self, len: usize) -> Vec<u8> {
        self.held.drain(..self.held.len().saturating_sub(len)).collect()
    }

    pub fn holds_back(&self) -> bool {
        !self.held.is_empty()
    }

    /// `masked` stands for the end of `raw`.
    fn overwrite(&self, raw: &[u8], masked: &mut [u8]) {
        let gone = raw.len() - masked.len();
        for needle in &self.needles {
            let (finder, mut from) = (memmem::Finder::new(needle), 0);
            while let Some(start) = finder.find(&raw[from..]).map(|at| from + at) {
                masked[start.saturating_sub(gone)..(start + needle.len()).saturating_sub(gone)].fill(b'*');
                from = start + 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_right_guess_at_the_start_of_a_secret_is_held_back_like_a_wrong_one() {
        for guess in ["h", "x", "hunt", "hunx", "aHVu", "aHVx"] {
            let mut masker = Masker::new([&b"hunter2"[..]]);
            assert_eq!(masker.push(format!("a {guess}").as_bytes()), b"a ");
            assert_eq!(masker.push(b"\n"), format!("{guess}\n").as_bytes());
        }
    }
}
