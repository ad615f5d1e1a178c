//! A command to run in a sandbox.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use cinderbox_protocol::{self as protocol, Bytes};
use cinderbox_snapshot::Image;

use crate::base::{Error, Result, to_bytes};
use crate::types::policy::keeping_placeholders;

/// What to run, and how. Nothing of the caller's environment reaches the guest unless it is named here.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Command {
    /// The program and its arguments. If empty, the image's own command runs.
    pub argv: Vec<OsString>,
    /// Variables, on top of the image's. The last for a name wins.
    pub env: Vec<(OsString, OsString)>,
    /// The working folder in the guest.
    pub workdir: Option<PathBuf>,
    /// `USER[:GROUP]`, each a name or a number.
    pub user: Option<String>,
    /// Keep standard input open for [`Process::take_input`](crate::Process::take_input).
    pub stdin: bool,
    /// Run on a terminal of this size. Both output streams then arrive as standard output.
    pub terminal: Option<TerminalSize>,
    /// Kill the command and its descendants this long after it starts.
    pub timeout: Option<Duration>,
    /// Pass `argv` to the image's entry point, as Docker does, instead of running it.
    pub with_entrypoint: bool,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl From<TerminalSize> for protocol::TerminalSize {
    fn from(TerminalSize { rows, columns }: TerminalSize) -> Self {
        Self { rows, columns }
    }
}

impl Command {
    /// The program and its arguments. No shell reads them.
    pub fn new(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Refuses what no guest could start.
    pub(crate) fn check(&self) -> Result<()> {
        const LIMIT: usize = 2 << 20;
        if let Some((name, _)) = self.env.iter().find(|(name, _)| name.is_empty() || name.as_bytes().contains(&b'=')) {
            return Err(Error::invalid(format!("{name:?} cannot name a variable"), "write NAME=value"));
        }
        let words = || self.argv.iter().chain(self.env.iter().flat_map(|(name, value)| [name, value]));
        if words().any(|word| word.as_bytes().contains(&0)) {
            return Err(Error::invalid("an argument or a variable holds a NUL byte", "pass binary data through stdin"));
        }
        if words().map(|word| word.len() + 8).sum::<usize>() > LIMIT {
            return Err(Error::invalid("the arguments and variables are over 2 MiB", "pass large data through stdin"));
        }
        Ok(())
    }

    /// The request that starts this command, with what it leaves open taken from `image`. The variables `beneath`
    /// lie between the image's and its own.
    pub(crate) fn request(&self, image: &Image, beneath: &[(OsString, OsString)]) -> Result<protocol::Start> {
        let argv: Vec<Bytes> = match self.argv.is_empty() {
            true => image.command.iter().map(to_bytes).collect(),
            false if self.with_entrypoint => {
                entrypoint(image)?.iter().map(to_bytes).chain(self.argv.iter().map(to_bytes)).collect()
            }
            false => self.argv.iter().map(to_bytes).collect(),
        };
        if argv.is_empty() {
            return Err(Error::invalid("there is no command to run, and the image names none", "give one after --"));
        }
        let own = keeping_placeholders(beneath.iter().chain(&self.env))
            .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat().into());
        Ok(protocol::Start {
            argv,
            env: image.env.iter().map(to_bytes).chain(own).collect(),
            workdir: self.workdir.as_ref().map(to_bytes).or(image.workdir.as_ref().map(to_bytes)),
            user: self.user.clone().or_else(|| image.user.clone()),
            stdin: self.stdin,
            terminal: self.terminal.map(Into::into),
        })
    }
}

fn entrypoint(image: &Image) -> Result<&[String]> {
    image.split_command().map(|(entrypoint, _)| entrypoint).ok_or_else(|| {
        let remedy = "pull or import the image again, or name its entry point before the command";
        Error::invalid("the image was stored by a release that did not note its entry point", remedy)
    })
}
