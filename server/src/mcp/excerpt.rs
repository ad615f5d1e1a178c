//! The beginning and the end of a stream of any length.

use std::collections::VecDeque;
use std::io::{self, Write};

/// How many bytes of each end are kept.
const KEPT: usize = 12 << 10;

#[derive(Default)]
pub struct Excerpt {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Write for Excerpt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (head, rest) = bytes.split_at(bytes.len().min(KEPT - self.head.len()));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(KEPT)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(KEPT));
        self.tail.extend(rest);
        self.total += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Excerpt {
    /// The text, with a note in place of what was cut. `remedy` says how to see that.
    pub fn into_text(mut self, remedy: &str) -> String {
        let tail = &*self.tail.make_contiguous();
        if self.total == (self.head.len() + tail.len()) as u64 {
            return String::from_utf8_lossy(&[&self.head, tail].concat()).into();
        }
        let head = whole_characters(&self.head);
        let tail = &tail[tail.iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count()..];
        let cut = self.total - (head.len() + tail.len()) as u64;
        let (head, tail) = (String::from_utf8_lossy(head), String::from_utf8_lossy(tail));
        format!("{head}\n[{cut} of {} bytes were cut here; {remedy}]\n{tail}", self.total)
    }
}

/// `bytes` without a last character that lacks its end.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match str::from_utf8(last) {
        Err(error) if error.error_len().is_none() => &bytes[..bytes.len() - last.len()],
        _ => bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt(bytes: &[u8], piece: usize) -> String {
        let mut excerpt = Excerpt::default();
        bytes.chunks(piece).for_each(|piece| excerpt.write_all(piece).unwrap());
        assert!(excerpt.head.len() + excerpt.tail.len() <= 2 * KEPT);
        excerpt.into_text("remedy")
    }

    #[test]
    fn what_fits_stays_whole() {
        let text = format!("a{}b", "é".repeat(KEPT - 1));
        assert_eq!(excerpt(text.as_bytes(), 1000), text);
        assert_eq!(excerpt(b"a\xffb\xc3", 1), "a\u{fffd}b\u{fffd}");
    }

    #[test]
    fn a_cut_splits_no_character_and_counts_what_it_drops() {
        for (padding, piece) in [("", 1), ("a", 1000), ("ab", KEPT + 1), ("abc", usize::MAX)] {
            let text = format!("{padding}{}{padding}", "🦀".repeat(KEPT));
            let shown = excerpt(text.as_bytes(), piece);
            let [head, note, tail] = shown.lines().collect::<Vec<_>>()[..] else { panic!("{shown}") };
            assert!(text.starts_with(head) && text.ends_with(tail) && head.len().min(tail.len()) > KEPT - 4);
            let cut = text.len() - head.len() - tail.len();
            assert_eq!(note, format!("[{cut} of {} bytes were cut here; remedy]", text.len()));
        }
    }
}
