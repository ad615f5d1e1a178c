//! What to execute: the arguments, the environment and the places to look, as C strings.

use std::collections::BTreeSet;
use std::ffi::CString;

use cinderbox_protocol::Start;

use crate::error::{Error, Result};

const DEFAULT_PATH: &[u8] = b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_TERM: &[u8] = b"TERM=xterm";

#[derive(Debug)]
pub struct Program {
    /// Never empty.
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    /// The files to try, in order.
    pub candidates: Vec<CString>,
    /// Whether the candidates come from `PATH`.
    pub is_searched: bool,
    pub workdir: Option<CString>,
}

impl Program {
    pub fn new(start: &Start, home: &[u8]) -> Result<Self> {
        let name = start.argv.first().ok_or_else(|| Error::other("there is no command to run"))?;
        let home = [b"HOME=", home].concat();
        let defaults = [DEFAULT_PATH, &home].into_iter().chain(start.terminal.map(|_| DEFAULT_TERM));
        let env = last_of_each_name(defaults.chain(start.env.iter().map(|entry| entry.as_slice())));

        let is_searched = !name.is_empty() && !name.contains(&b'/');
        let candidates = if is_searched {
            let path = env.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or_default();
            let folders = path.split(|&byte| byte == b':').map(|folder| if folder.is_empty() { b"." } else { folder });
            folders.map(|folder| c_string(&[folder, b"/", name].concat())).collect::<Result<_>>()
        } else {
            c_string(name).map(|name| vec![name])
        };
        Ok(Self {
            argv: start.argv.iter().map(|argument| c_string(argument)).collect::<Result<_>>()?,
            env: env.into_iter().map(c_string).collect::<Result<_>>()?,
            candidates: candidates?,
            is_searched,
            workdir: start.workdir.as_ref().map(|workdir| c_string(workdir)).transpose()?,
        })
    }
}

fn last_of_each_name<'a>(entries: impl DoubleEndedIterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let mut seen = BTreeSet::new();
    let mut kept: Vec<_> =
        entries.rev().filter(|entry| seen.insert(entry.split(|&byte| byte == b'=').next())).collect();
    kept.reverse();
    kept
}

fn c_string(bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|_| Error::other("an argument, variable or folder name contains a zero byte"))
}

#[cfg(test)]
mod tests {
    use cinderbox_protocol::TerminalSize;

    use super::*;

    fn start(argv: &[&str], env: &[&str]) -> Start {
        let bytes = |texts: &[&str]| texts.iter().map(|text| text.as_bytes().to_vec().into()).collect();
        Start { argv: bytes(argv), env: bytes(env), ..Start::default() }
    }

    #[test]
    fn the_last_value_wins_and_defaults_fill_the_gaps() {
        let terminal = Some(TerminalSize { rows: 24, columns: 80 });
        let start = Start { terminal, ..start(&["x"], &["A=1", "PATH=/p", "AB=2", "A=3=4"]) };
        let env = Program::new(&start, b"/root").unwrap().env;
        assert_eq!(env, [c"HOME=/root", c"TERM=xterm", c"PATH=/p", c"AB=2", c"A=3=4"].map(CString::from));
    }

    #[test]
    fn only_a_bare_name_is_looked_up_in_the_processs_path() {
        let candidates = |name| Program::new(&start(&[name], &["PATH=/a::b"]), b"/").unwrap().candidates;
        assert_eq!(candidates("x"), [c"/a/x", c"./x", c"b/x"].map(CString::from));
        assert_eq!(candidates("bin/x"), [CString::from(c"bin/x")]);
    }

    #[test]
    fn no_command_and_zero_bytes_are_refused() {
        assert!(Program::new(&start(&[], &[]), b"/").unwrap_err().message.contains("no command"));
        assert!(Program::new(&start(&["x", "a\0b"], &[]), b"/").unwrap_err().message.contains("zero byte"));
    }
}
