//! A command to run in a sandbox.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use cinderbox_protocol::{self as protocol, Bytes};
use cinderbox_snapshot::Image;

use crate::base::{Error, Result, to_bytes};
use crate::types::policy::keeping_placeholders;

/// Among a command's variables, this stands for a `USER` that names the user that it runs as. The default image has it,
/// and so have those that are made from it. A fixed `USER` would be wrong for all users but one.
pub(crate) const SET_USER: &str = "CINDERBOX_SET_USER=1";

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
        let user = self.user.clone().or_else(|| image.user.clone());
        let mut env: Vec<Bytes> = image.env.iter().map(to_bytes).chain(own).collect();
        if env.extract_if(.., |variable| variable.as_slice() == SET_USER.as_bytes()).count() > 0
            && let Some(name) = name_of(user.as_deref())
        {
            env.insert(0, to_bytes(format!("USER={name}")));
        }
        Ok(protocol::Start {
            argv,
            env,
            workdir: self.workdir.as_ref().map(to_bytes).or(image.workdir.as_ref().map(to_bytes)),
            user,
            stdin: self.stdin,
            terminal: self.terminal.map(Into::into),
        })
    }
}

/// The name of the user in a `USER[:GROUP]`. Of numbers, only those of the default image's two logins are known here.
fn name_of(user: Option<&str>) -> Option<&str> {
    let user = user.unwrap_or_default().split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
    match user.parse::<u32>() {
        Ok(0) => Some("root"),
        Ok(1000) => Some("user"),
        Ok(_) => None,
        Err(_) => Some(user),
    }
}

fn entrypoint(image: &Image) -> Result<&[String]> {
    image.split_command().map(|(entrypoint, _)| entrypoint).ok_or_else(|| {
        let remedy = "pull or import the image again, or name its entry point before the command";
        Error::invalid("the image was stored by a release that did not note its entry point", remedy)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(env: &[&str], images_user: Option<&str>, user: Option<&str>) -> Vec<String> {
        let env = env.iter().map(|&variable| variable.into()).collect();
        let image = Image { env, user: images_user.map(String::from), ..Image::default() };
        let command = Command { user: user.map(String::from), ..Command::new(["env"]) };
        let start = command.request(&image, &[]).unwrap();
        start.env.iter().map(|variable| String::from_utf8_lossy(variable).into()).collect()
    }

    #[test]
    fn user_names_the_commands_own_user_only_in_an_image_that_asks_for_it() {
        for (images_user, user, name) in [
            (None, None, "root"),
            (None, Some("user:staff"), "user"),
            (None, Some("1000:0"), "user"),
            (None, Some(":staff"), "root"),
            (Some("app"), None, "app"),
            (Some("app"), Some("0"), "root"),
        ] {
            assert_eq!(variables(&[SET_USER], images_user, user), [format!("USER={name}")]);
            assert_eq!(variables(&["USER=root"], images_user, user), ["USER=root"]);
            assert_eq!(variables(&["A=1"], images_user, user), ["A=1"]);
        }
        assert_eq!(variables(&["A=1", SET_USER], None, Some("4242")), ["A=1"]);
        // The last one wins.
        assert_eq!(variables(&["USER=ann", SET_USER], None, None), ["USER=root", "USER=ann"]);

        // A build's step has the image's variables as its own.
        let (name, value) = SET_USER.split_once('=').unwrap();
        let step = Command::new(["env"]).env(name, value).user("app").request(&Image::default(), &[]).unwrap();
        assert_eq!(step.env, [to_bytes("USER=app")]);
    }
}
