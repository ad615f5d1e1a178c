//! The flags that copy files around a run.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use cinderbox_sandbox::{Error, ErrorKind, Options, Result};
use clap::Args;

#[derive(Args)]
pub struct TransferFlags {
    /// Copy a file or a folder into the guest before the command
    #[arg(long = "in", value_name = "SRC:DST")]
    inputs: Vec<OsString>,
    /// Copy a file or a folder out of the guest afterwards, whatever the command's status
    #[arg(long = "out", value_name = "SRC:DST")]
    outputs: Vec<OsString>,
}

impl TransferFlags {
    pub fn apply_to(self, options: &mut Options) -> Result<()> {
        for argument in &self.inputs {
            let (source, destination) = split("--in", argument)?;
            refuse_dash("--in", &source)?;
            *options = std::mem::take(options).input(source, destination);
        }
        for argument in &self.outputs {
            let (source, destination) = split("--out", argument)?;
            refuse_dash("--out", &destination)?;
            *options = std::mem::take(options).output(source, destination);
        }
        Ok(())
    }
}

/// Splits `SRC:DST` at its colon. Of several, that is the only one before `/`, `./` or `../`. `\:` never splits.
fn split(flag: &str, argument: &OsStr) -> Result<(PathBuf, PathBuf)> {
    let (mut text, mut colons) = (Vec::new(), Vec::new());
    for &byte in argument.as_bytes() {
        if byte == b':' && text.pop_if(|last| *last == b'\\').is_none() {
            colons.push(text.len());
        }
        text.push(byte);
    }
    let invalid = |problem, remedy| Error::new(ErrorKind::Invalid, format!("{flag} {argument:?} {problem}"), remedy);
    if colons.len() > 1 {
        colons.retain(|colon| ["/", "./", "../"].iter().any(|start| text[colon + 1..].starts_with(start.as_bytes())));
        if colons.len() != 1 {
            return Err(invalid("has several colons", r"begin DST with / or ./, or write a colon in a name as \:"));
        }
    }
    match colons[..] {
        [colon] if colon > 0 && colon + 1 < text.len() => {
            let path = |bytes: &[u8]| PathBuf::from(OsString::from_vec(bytes.into()));
            Ok((path(&text[..colon]), path(&text[colon + 1..])))
        }
        _ => Err(invalid("does not name two paths", "write it as SRC:DST")),
    }
}

/// Elsewhere a dash is a stream, and here the streams are the command's.
fn refuse_dash(flag: &str, path: &Path) -> Result<()> {
    if path.as_os_str() == "-" {
        let problem = format!("{flag} cannot use standard input or output");
        return Err(Error::new(
            ErrorKind::Invalid,
            problem,
            "name a file or a folder; write one that is called - as ./-",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_in_a_name_is_never_guessed_at() {
        for (argument, source, destination) in [
            ("a:b", "a", "b"),
            ("12:30.log:/tmp/a:b", "12:30.log", "/tmp/a:b"),
            ("/a:b:./c:d", "/a:b", "./c:d"),
            (r"a\:/b:c\:d", "a:/b", "c:d"),
            (r"a\b:c\", r"a\b", r"c\"),
        ] {
            assert_eq!(split("--in", argument.as_ref()).unwrap(), (source.into(), destination.into()));
        }
        for argument in ["", "a", ":", "a:", ":/b", r"a\:b", "a:b:c", "a:/b:/c"] {
            assert!(split("--in", argument.as_ref()).unwrap_err().remedy().unwrap().contains("DST"), "{argument}");
        }
    }
}
