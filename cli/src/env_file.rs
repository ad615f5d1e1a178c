//! Files of variables, as Docker reads them: `NAME=value` or `NAME` on each line, and the value taken literally.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_sandbox::{Error, ErrorKind, Result, text_file};

/// The file's entries, in the form that `-e` takes.
pub fn read(path: &Path) -> Result<Vec<OsString>> {
    let remedy = "write NAME=value on each line, as UTF-8 text";
    parse(&text_file::read(path)?)
        .map_err(|problem| Error::new(ErrorKind::Invalid, format!("{}: {problem}", path.display()), remedy))
}

fn parse(text: &[u8]) -> std::result::Result<Vec<OsString>, String> {
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(text.split(|byte| *byte == b'\n')) {
        let line = line.trim_ascii_start();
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

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "# comment\n\nA=1\n  export B=two = \"2\" \nFROM_HOST\nÉ=é\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let utf16 = |encode: fn(u16) -> [u8; 2]| format!("\u{feff}{FILE}").encode_utf16().flat_map(encode).collect();
        let spellings: [Vec<u8>; 8] = [
            FILE.into(),
            FILE.trim_end().into(),
            FILE.replace('\n', "\r\n").into(),
            FILE.replace('\n', "\r").into(),
            format!("\u{feff}{FILE}").into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            FILE.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ];
        for bytes in spellings {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &bytes).unwrap();
            assert_eq!(read(file.path()).unwrap(), ["A=1", "B=two = \"2\" ", "FROM_HOST", "É=é"], "{bytes:?}");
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
