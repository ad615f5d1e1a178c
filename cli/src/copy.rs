//! `cinderbox cp`.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_sandbox::{Copied, Error, ErrorKind, Result, Sandbox, SandboxState, Store, printable};
use clap::Args;

use crate::output;

const RULES: &str = "\
One side is NAME:PATH, where a relative PATH starts at the sandbox's working folder.
Write a local path that contains a colon as ./a:b.
A local side of - is a tar archive on standard input or output.

If DST is a folder, the copy goes inside it; SRC/. copies only the contents. Otherwise the
copy is named DST, whose parent must exist. Folders are merged and files are replaced.

Modes, times, symlinks and holes are kept. Hard links become separate files. Devices, FIFOs
and sockets are skipped with a warning. Files copied in belong to the sandbox's user. Files
copied out belong to you, and lose their setuid and setgid bits.";

#[derive(Args)]
#[command(after_help = RULES)]
pub struct Arguments {
    /// The file or folder to copy
    #[arg(value_name = "SRC")]
    source: OsString,
    /// Where it goes
    #[arg(value_name = "DST")]
    destination: OsString,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let invalid = |problem, remedy| Err(Error::new(ErrorKind::Invalid, problem, remedy));
    let dash = Path::new("-");
    let copied = match (split(&arguments.source), split(&arguments.destination)) {
        ((None, from), (Some(name), to)) if from == dash => match io::stdin().is_terminal() {
            true => invalid("an archive cannot come from a terminal", "pipe a tar archive in, or name a file"),
            false => Store::open()?.sandbox(&name)?.copy_in_from_tar(io::stdin().lock(), to),
        },
        ((Some(name), from), (None, to)) if to == dash => match io::stdout().is_terminal() {
            true => invalid("an archive is not for a terminal", "redirect it, or name a file"),
            false => source(&name)?.copy_out_as_tar(from, BufWriter::new(io::stdout().lock())),
        },
        ((None, from), (Some(name), to)) => Store::open()?.sandbox(&name)?.copy_in(from, to),
        ((Some(name), from), (None, to)) => source(&name)?.copy_out(from, to),
        ((None, _), (None, _)) => invalid("neither path is in a sandbox", "write one of them as NAME:PATH"),
        ((Some(_), _), (Some(_), _)) => invalid(
            "both paths are in a sandbox",
            "copy by way of a local folder; write a local path that contains a colon as ./a:b",
        ),
    }?;
    warn_of_skipped(&copied);
    Ok(())
}

fn source(name: &str) -> Result<Sandbox> {
    let sandbox = Store::open()?.sandbox(name)?;
    if sandbox.info().state == SandboxState::Dead {
        output::complain(format_args!(
            "the sandbox {name} is dead: files that changed in its last half minute may be old or damaged"
        ));
    }
    Ok(sandbox)
}

/// The sandbox's name, if there is one, and the path.
fn split(argument: &OsStr) -> (Option<String>, &Path) {
    let bytes = argument.as_bytes();
    match bytes.iter().position(|byte| b":/".contains(byte)) {
        Some(colon @ 1..) if bytes[colon] == b':' => {
            (Some(String::from_utf8_lossy(&bytes[..colon]).into()), Path::new(OsStr::from_bytes(&bytes[colon + 1..])))
        }
        _ => (None, Path::new(argument)),
    }
}

fn warn_of_skipped(copied: &Copied) {
    for path in &copied.first_skipped {
        let path = printable(path.as_os_str().as_bytes()).replace('\n', "\\n");
        output::complain(format_args!("skipped the special file {path:.300}"));
    }
    if let more @ 1.. = copied.skipped - copied.first_skipped.len() as u64 {
        output::complain(format_args!("skipped {more} more"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_colon_before_the_first_slash_names_a_sandbox() {
        for (argument, name, path) in [
            ("box:/a:b", Some("box"), "/a:b"),
            ("box:", Some("box"), ""),
            ("./a:b", None, "./a:b"),
            ("/a:b", None, "/a:b"),
            (":a", None, ":a"),
            ("a", None, "a"),
        ] {
            assert_eq!(split(OsStr::new(argument)), (name.map(String::from), Path::new(path)));
        }
    }
}
