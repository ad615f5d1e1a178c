//! Small text files, however an editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{Context, Error, Result};

const MAX_LEN: usize = 1 << 20;

/// The text of a file of up to 1 MiB, with line feeds and no byte order mark. UTF-16 becomes UTF-8.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_LEN as u64 + 1).read_to_end(&mut bytes)).on("read", path)?;
    let invalid =
        |problem| Error::invalid(format!("{}: {problem}", path.display()), "give a text file, saved as UTF-8");
    decode(&bytes).map(with_line_feeds).map_err(invalid)
}

fn decode(bytes: &[u8]) -> std::result::Result<Vec<u8>, &'static str> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        _ if bytes.len() > MAX_LEN => return Err("it is over the limit of 1 MiB"),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err("it is UTF-32"),
        [0xff, 0xfe, rest @ ..] | rest @ [1..=0x7f, 0, 1..=0x7f, 0, ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] | rest @ [0, 1..=0x7f, 0, 1..=0x7f, ..] => (rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => return Ok(rest.to_vec()),
    };
    let (pairs, odd) = rest.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    text.ok().filter(|_| odd.is_empty()).map(String::into_bytes).ok_or("it is broken UTF-16")
}

fn with_line_feeds(text: Vec<u8>) -> Vec<u8> {
    let separator = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = text.split(|byte| *byte == separator).map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    lines.collect::<Vec<_>>().join(&b'\n')
}
