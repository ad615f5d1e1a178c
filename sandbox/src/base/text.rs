//! Text for people.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use minicbor::bytes::ByteVec;

/// `bytes` as text that is safe to print: whatever could steer a terminal or hide its neighbours is escaped.
/// Line feeds and tabs stay.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_unsafe(character) {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// `json` with the same meaning, and safe to print. JSON itself lets DEL, C1 controls and bidi overrides through.
pub fn printable_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for character in json.chars() {
        if is_unsafe(character) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(text, "\\u{unit:04x}");
            }
        } else {
            text.push(character);
        }
    }
    text
}

fn is_unsafe(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        // These reorder or break a line.
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{206f}' => true,
        // These are invisible, and can carry text that a person does not see.
        '\u{200b}' | '\u{2060}'..='\u{2064}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}' => true,
        _ => character.is_control(),
    }
}

/// `text` from a guest or a snapshot as one short line that is safe to print.
pub(crate) fn one_line(text: &str) -> String {
    printable(&text.as_bytes()[..text.floor_char_boundary(1000)]).replace('\n', "\\n")
}

/// `bytes` in the largest binary unit that fits, such as `512M` or `1.5G`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let (unit, name) = (1u64 << (10 * power), ["B", "K", "M", "G", "T"][power as usize]);
    match bytes % unit {
        0 => format!("{}{name}", bytes / unit),
        _ => format!("{:.1}{name}", bytes as f64 / unit as f64),
    }
}

/// A path, an argument or a variable as messages and records hold it.
pub(crate) fn to_bytes(text: impl AsRef<OsStr>) -> ByteVec {
    text.as_ref().as_bytes().to_vec().into()
}

pub(crate) fn path_from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The last bytes of a stream that may be endless.
#[derive(Default)]
pub(crate) struct Tail(Vec<u8>);

impl Tail {
    const KEPT: usize = 64 << 10;

    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes[bytes.len().saturating_sub(Self::KEPT)..].iter().filter(|byte| **byte != b'\r'));
        if self.0.len() > 2 * Self::KEPT {
            self.0.drain(..self.0.len() - Self::KEPT);
        }
    }

    pub fn text(&self) -> String {
        printable(&self.0)
    }
}

impl std::io::Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_whatever_could_steer_a_terminal() {
        let hostile = b"a\x1b]0;title\x07\r\xc2\x9b\xe2\x80\xae\xff\n\tz\xc3\xa9";
        assert_eq!(printable(hostile), "a\\u{1b}]0;title\\u{7}\\r\\u{9b}\\u{202e}\\xff\n\tz\u{e9}");
    }

    #[test]
    fn sizes_use_the_largest_unit_that_fits() {
        let sizes = [0, 1023, 1024, 512 << 20, 1536 << 20, 1 << 50].map(format_size);
        assert_eq!(sizes, ["0B", "1023B", "1K", "512M", "1.5G", "1024T"]);
    }

    #[test]
    fn a_tail_keeps_the_end_of_an_endless_stream() {
        let mut tail = Tail::default();
        (0..100_000).for_each(|line| tail.push(format!("line {line}\r\n").as_bytes()));
        assert!(tail.text().len() <= 2 * Tail::KEPT);
        assert!(tail.text().ends_with("line 99998\nline 99999\n"));
    }
}
