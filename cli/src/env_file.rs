//! Files of variables, as Docker reads them: `NAME=value` or `NAME` on each line, and the value taken literally.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_sandbox::{Error, ErrorKind, Result, printable, text_file};

use crate::output;

/// The file's entries, in the form that `-e` takes.
pub fn read(path: &Path) -> Result<Vec<OsString>> {
    let remedy = "write NAME=value on each line, as UTF-8 text";
    let invalid = |problem| Error::new(ErrorKind::Invalid, format!("{}: {problem}", path.display()), remedy);
    let text = text_file::read(path)?;
    let entries = parse(&text).map_err(invalid)?;
    if let Some(surprise) = first_surprise(&text) {
        output::complain(format_args!("{}: {surprise}", printable(path.as_os_str().as_bytes())));
    }
    Ok(entries)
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

/// What a shell or a dotenv library would leave out of a value.
fn first_surprise(text: &[u8]) -> Option<String> {
    (1..).zip(String::from_utf8_lossy(text).lines()).find_map(|(number, line)| {
        let (_, value) = line.split_once('=').filter(|_| !line.trim_start().starts_with('#'))?;
        let kept = match value.as_bytes() {
            [b'"', .., b'"'] | [b'\'', .., b'\''] => "the quotes are",
            _ if value.contains(" #") => "what follows # is",
            _ if value.trim() != value => "the spaces at either end are",
            _ => return None,
        };
        Some(format!("on line {number}, {kept} part of the value, as with Docker"))
    })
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
    fn a_value_that_a_shell_would_read_otherwise_is_pointed_out() {
        for (line, kept) in [("A='1'", "the quotes"), ("A=1 # one", "what follows #"), ("A = 1", "the spaces")] {
            let surprise = first_surprise(format!("# B='2'\n{line}").as_bytes()).unwrap();
            assert!(surprise.starts_with(&format!("on line 2, {kept}")), "{surprise}");
        }
        assert_eq!(first_surprise(b"A=a \"b\"\nB=#fff\nC=\n"), None);
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(read(Path::new("/dev/zero")).unwrap_err().to_string().contains("over the limit of 1 MiB"));
    }
}
