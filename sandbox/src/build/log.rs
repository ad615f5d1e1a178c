//! Turns what a RUN line prints into lines of the build's log.

use std::io::{self, Write};

use crate::base::printable;

/// A longer line is broken.
const MAX_LINE: usize = 4096;

pub struct Lines<F: FnMut(&str)> {
    line: Vec<u8>,
    listener: F,
}

impl<F: FnMut(&str)> Lines<F> {
    pub fn new(listener: F) -> Self {
        Self { line: Vec::new(), listener }
    }

    /// The bar keeps a command from posing as the build itself.
    fn end_line(&mut self) {
        let line = without_colours(&std::mem::take(&mut self.line));
        if !line.trim_ascii().is_empty() {
            (self.listener)(&format!("  | {}", printable(&line)));
        }
    }
}

impl<F: FnMut(&str)> Write for Lines<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            let is_end = matches!(byte, b'\n' | b'\r');
            self.line.extend((!is_end).then_some(byte));
            if is_end || self.line.len() == MAX_LINE {
                self.end_line();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<F: FnMut(&str)> Drop for Lines<F> {
    fn drop(&mut self) {
        self.end_line();
    }
}

/// Escaped, they would only be noise.
fn without_colours(mut line: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while let Some((&first, rest)) = line.split_first() {
        let after_numbers = line
            .strip_prefix(b"\x1b[")
            .map(|rest| &rest[rest.iter().take_while(|byte| b"0123456789;".contains(byte)).count()..]);
        line = after_numbers.and_then(|rest| rest.strip_prefix(b"m")).unwrap_or_else(|| {
            plain.push(first);
            rest
        });
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_becomes_bounded_lines_that_cannot_steer_a_terminal() {
        let mut shown = Vec::new();
        let mut lines = Lines::new(|line| shown.push(line.to_owned()));
        for part in [&b"\x1b[1;31mre"[..], b"d\x1b[0m\r\n10%\r\x1b[2J\n", &[b'x'; MAX_LINE + 1]] {
            lines.write_all(part).unwrap();
        }
        drop(lines);
        assert_eq!(shown, ["  | red", "  | 10%", "  | \\u{1b}[2J", &format!("  | {}", "x".repeat(MAX_LINE)), "  | x"]);
    }
}
