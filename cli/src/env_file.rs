//! Files of variables, as Docker reads them: `NAME=value` or `NAME` on each line, and the value taken literally.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_sandbox::{Error, ErrorKind, Result};

const MAX_LEN: usize = 1 << 20;

/// The file's entries, in the form that `-e` takes.
pub fn read(path: &Path) -> Result<Vec<OsString>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_LEN as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::io(format_args!("read {}", path.display()), &error))?;
    let remedy = "write NAME=value on each line, as UTF-8 text";
    parse(&bytes).map_err(|problem| Error::new(ErrorKind::Invalid, format!("{}: {problem}", path.display()), remedy))
}

fn parse(bytes: &[u8]) -> std::result::Result<Vec<OsString>, String> {
    if bytes.len() > MAX_LEN {
        return Err("it is over the limit of 1 MiB".into());
    }
    let mut text = decode(bytes)?;
    if !text.contains(&b'\n') {
        text.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(text.split(|byte| *byte == b'\n')) {
        let line = line.strip_suffix(b"\r").unwrap_or(line).trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        let line = line.strip_prefix(b"export ").unwrap_or(line);
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b'=').unwrap_or(line.len()));
        let name = name.trim_ascii();
        // The line is not quoted, because it may hold a secret.
        if name.is_empty() || name.iter().any(|byte| *byte == b' ' || byte.is_ascii_control()) || value.contains(&0) {
            return Err(format!("line {number} is not a variable"));
        }
        entries.push(OsStr::from_bytes(&[name, value].concat()).into());
    }
    Ok(entries)
}

/// Drops a byte order mark, and converts the UTF-16 that Windows tools write.
fn decode(bytes: &[u8]) -> std::result::Result<Vec<u8>, String> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => return Ok(rest.to_vec()),
    };
    let (pairs, odd) = rest.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    text.ok().filter(|_| odd.is_empty()).map(String::into_bytes).ok_or_else(|| "it is broken UTF-16".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "# comment\n\nA=1\n  export B=two = \"2\" \nFROM_HOST\nÉ=é\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let utf16 = |encode: fn(u16) -> [u8; 2]| format!("\u{feff}{FILE}").encode_utf16().flat_map(encode).collect();
        let spellings: [Vec<u8>; 7] = [
            FILE.into(),
            FILE.trim_end().into(),
            FILE.replace('\n', "\r\n").into(),
            FILE.replace('\n', "\r").into(),
            format!("\u{feff}{FILE}").into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for bytes in spellings {
            assert_eq!(parse(&bytes).unwrap(), ["A=1", "B=two = \"2\" ", "FROM_HOST", "É=é"], "{bytes:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named_by_its_number_alone() {
        for line in ["=secret", "two words=secret", "A=se\0cret"] {
            assert_eq!(parse(format!("A=1\n{line}\n").as_bytes()), Err("line 2 is not a variable".into()));
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(read(Path::new("/dev/zero")).unwrap_err().to_string().contains("over the limit of 1 MiB"));
    }
}
