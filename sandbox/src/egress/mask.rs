//! Hides secrets in a stream, wherever its chunks are cut.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use memchr::memmem;

/// Overwrites each byte of a secret with `*`, so that lengths and framing stay valid.
#[derive(Clone, Default)]
pub struct Masker {
    needles: Vec<Vec<u8>>,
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
        Self { needles, ..Self::default() }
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

    /// Returns all of the stream that is known to be safe. Only what may begin a secret is held back.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let raw = [&self.tail, chunk].concat();
        let mut masked = [&self.held, chunk].concat();
        self.overwrite(&raw, &mut masked);
        let open = self.needles.iter().map(|needle| overlap(&raw, needle)).max().unwrap_or(0);
        self.tail = raw[raw.len() - open..].to_vec();
        self.held = masked.split_off(masked.len().saturating_sub(open));
        masked
    }

    /// Gives out what is held back. If the rest of a secret follows after all, that rest is still masked.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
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

/// The length of the longest end of `bytes` that begins `needle` and is not all of it.
fn overlap(bytes: &[u8], needle: &[u8]) -> usize {
    let end = &bytes[bytes.len().saturating_sub(needle.len() - 1)..];
    memchr::memchr_iter(needle[0], end).find(|at| needle.starts_with(&end[*at..])).map_or(0, |at| end.len() - at)
}
