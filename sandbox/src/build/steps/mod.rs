//! Builds an image from the five kinds of step that E2B's SDKs send, one step at a time. Only the server uses this.

mod accounts;
#[cfg(test)]
mod tests;
mod upload;

use std::fmt;
use std::path::PathBuf;

use cinderbox_snapshot::Image;

use self::upload::Upload;
use super::cache::Key;
pub use super::cache::trim_clients as trim_cache;
pub use super::cancellation::Cancellation;
use super::context::Context;
use super::dockerfile::expand;
use super::dockerfile::scope::{Budget, Scope};
use super::dockerfile::state::{State, absolute};
use super::engine::Engine;
use super::options::BuildOptions;
use super::plan::{Action, Copy, Files, Run, Source};
use super::run::Outcome;
use super::stage::{Bases, StageFiles};
use crate::base::{Error, ErrorKind, Result, format_size, one_line};
use crate::store::{Store, installed};
use crate::types::{Command, SET_USER};

/// Whom steps run as, until one names another. Every image gets this account.
const USER: &str = "user";

/// An image without bash can install it in a step. `$2` is empty unless the command has a working folder.
const SHELL: &str =
    r#"[ -n "$2" ] || cd 2>/dev/null; [ -x /bin/bash ] && exec /bin/bash -l -c "$1"; exec /bin/sh -c "$1""#;

/// The SDKs run every command in a login shell, where Debian's /etc/profile would discard the PATH of an ENV step.
const KEEP_PATH: &str = r#"# Restores the PATH that this shell was started with.
if [ -n "${BASH_VERSION-}" ] && [ -r /proc/$$/environ ]; then
  while IFS= read -r -d '' started_with; do
    case $started_with in PATH=*) PATH=${started_with#PATH=} ;; esac
  done </proc/$$/environ
  unset started_with
fi
"#;

/// What a build starts from.
#[derive(Clone, Debug)]
pub enum Base {
    /// An image's files and variables. Steps start as `user`, in its home.
    Image(String),
    /// An image with its user and working folder too.
    WholeImage(String),
    /// The whole image that this snapshot has booted from, without what has changed since.
    UnderSnapshot(String),
}

/// Paths in the image may be relative to the working folder, or else to the user's home. Variables in them and in
/// users' names are expanded.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are those of a Dockerfile's instructions")]
pub enum Step {
    /// `user` holds for this step alone.
    Run { command: String, user: Option<String> },
    /// `archive` is a tar file, plain or gzip, of what `source` has matched. The owner is the current user if unset.
    Copy { archive: PathBuf, source: String, destination: String, owner: Option<String>, permissions: Option<u16> },
    /// Variables in the values are expanded.
    Env(Vec<(String, String)>),
    /// It is created if it is missing, for the current user.
    Workdir(String),
    /// It is created if it is missing.
    User(String),
}

/// A build that is under way.
pub struct Build<'a> {
    store: &'a Store,
    options: &'a BuildOptions,
    max_bytes: u64,
    engine: Engine<'a>,
    files: StageFiles,
    settings: Image,
    is_forced: bool,
}

/// Runs `text` as a step would, as `user` and in `workdir` or else in that user's home.
pub fn shell_command(text: &str, user: Option<&str>, workdir: Option<&str>) -> Command {
    let command = Command::new(shell_words(text, workdir));
    Command { user: user.map(Into::into), workdir: Some(workdir.unwrap_or("/").into()), ..command }
}

fn shell_words(text: &str, workdir: Option<&str>) -> Vec<String> {
    ["/bin/sh", "-c", SHELL, "sh", text, workdir.unwrap_or_default()].map(String::from).into()
}

impl<'a> Build<'a> {
    /// Opens `base`, or pulls it if `options` allow that, and gives it what the SDKs expect of every image.
    /// `max_bytes` is for all that the steps add.
    pub fn begin(store: &'a Store, base: &Base, options: &'a BuildOptions, max_bytes: u64) -> Result<Self> {
        let (machine, mut bases) = (&options.machine, Bases::default());
        installed::adopt(store, machine)?;
        let (mut files, mut settings) = match base {
            Base::Image(name) | Base::WholeImage(name) => {
                (bases.stage(store, name, machine)?, bases.settings(store, name, machine)?)
            }
            Base::UnderSnapshot(name) => StageFiles::under_snapshot(store, name)?,
        };
        // A step may succeed without sudo, and do something else with it.
        files.key = Key::of(&[&files.key.digest(), &format!("sudo: {}", machine.sudo)]);
        if let Base::Image(_) = base {
            (settings.user, settings.workdir) = (Some(USER.into()), None);
        }
        if !settings.env.iter().any(|variable| variable == SET_USER || variable.starts_with("USER=")) {
            settings.env.push(SET_USER.into());
        }
        let engine = Engine::new(store, options, machine, Context::empty(store)?, bases);
        let mut build = Self { store, options, max_bytes, engine, files, settings, is_forced: options.no_cache };
        build.set_variables(&[])?;
        build.add_user(USER, "[base] add the account user")?;
        let profile = Copy {
            from: Files::Empty,
            sources: vec![Source::Inline { name: "00-keep-path.sh".into(), contents: KEEP_PATH.into() }],
            destination: "/etc/profile.d/".into(),
            owner: None,
            permissions: None,
            unpacks: false,
        };
        build.perform(&Action::Copy(profile), "[base] keep PATH in login shells")?;
        Ok(build)
    }

    /// Takes neither the next step nor any later one from the cache.
    pub fn force(&mut self) {
        self.is_forced = true;
    }

    /// `place`, such as `2/7`, is for the log.
    pub fn apply(&mut self, step: &Step, place: &str) -> Result<()> {
        let title = format!("[{place}] {step}");
        match step {
            Step::Run { command, user } => self.run(command, user.as_deref(), &title)?,
            Step::Copy { archive, source, destination, owner, permissions } => {
                let destination = &self.expand(destination)?;
                let owner = owner.as_deref().map(|owner| self.expand(owner)).transpose()?;
                let mut upload = Upload::open(archive, self.max_bytes)?;
                let (user, workdir) = (self.settings.user.clone(), self.settings.workdir.clone());
                let owner = owner.as_deref().or(user.as_deref());
                let facts = format!("{:?}", (source, destination, owner, permissions, &user, &workdir));
                let key = Key::of(&[&self.files.key.digest(), &facts, &upload.digest()?]);
                let layer =
                    self.engine.cached_or_made(key, &mut self.files, &title, self.is_forced, |_, image, layer| {
                        let image = &mut image.builder;
                        let folder = workdir.clone().map_or_else(|| accounts::home(image, user.as_deref()), Ok)?;
                        let target = upload::Target { folder: &folder, destination, owner, permissions: *permissions };
                        upload.write(layer, image, source, &target).map(|()| Outcome::default())
                    })?;
                self.files.push(layer);
            }
            Step::Env(pairs) => {
                self.options.log(&title);
                self.set_variables(pairs)?;
            }
            Step::Workdir(path) => {
                let path = &self.expand(path)?;
                let folder = if path.starts_with('/') { String::new() } else { self.folder()? };
                let path = absolute(&folder, path);
                self.perform(&Action::MakeFolder { path: path.clone(), owner: self.settings.user.clone() }, &title)?;
                self.settings.workdir = Some(path);
            }
            Step::User(user) => {
                let user = self.expand(user)?;
                self.add_user(&user, &title)?;
                self.settings.user = Some(user);
            }
        }
        if self.files.added_bytes() > self.max_bytes {
            let message = format!("the steps have added more than {}", format_size(self.max_bytes));
            return Err(Error::invalid(message, "remove what a step no longer needs before that step ends"));
        }
        Ok(())
    }

    /// That of the last USER step.
    pub fn user(&self) -> Option<&str> {
        self.settings.user.as_deref()
    }

    /// That of the last WORKDIR step.
    pub fn workdir(&self) -> Option<&str> {
        self.settings.workdir.as_deref()
    }

    /// Two builds that have the same give the same image.
    pub fn digest(&self) -> String {
        Key::of(&[&self.files.key.digest(), &format!("{:?}", self.settings)]).digest()
    }

    /// Stores the result as the image `name`.
    pub fn install(mut self, name: &str) -> Result<()> {
        self.files.take_assembly(self.store)?.install(self.store, name, &self.settings, None)
    }

    fn run(&mut self, command: &str, user: Option<&str>, title: &str) -> Result<()> {
        let run = Run {
            argv: shell_words(command, self.workdir()),
            env: self.settings.env.clone(),
            user: user.or(self.user()).map(Into::into),
            workdir: self.settings.workdir.clone(),
            mounts: Vec::new(),
            is_offline: false,
        };
        self.perform(&Action::Run(run), title).map_err(|error| match error.kind() {
            // Its remedies speak of a Dockerfile and of options.
            ErrorKind::Invalid | ErrorKind::NotFound | ErrorKind::Limit => {
                Error::invalid(format!("failed to run command '{:.200}': {}", one_line(command), error.message()), "")
            }
            _ => error,
        })
    }

    fn perform(&mut self, action: &Action, title: &str) -> Result<()> {
        let layer = self.engine.layer_of(action, &mut self.files, title, self.is_forced)?;
        self.files.push(layer);
        Ok(())
    }

    fn add_user(&mut self, user: &str, title: &str) -> Result<()> {
        let Some(name) = accounts::name_to_add(user)? else {
            self.options.log(title);
            return Ok(());
        };
        let key = Key::of(&[&self.files.key.digest(), "add a user", name]);
        let layer = self.engine.cached_or_made(key, &mut self.files, title, self.is_forced, |_, image, layer| {
            accounts::add(layer, &mut image.builder, name).map(|()| Outcome::default())
        })?;
        self.files.push(layer);
        Ok(())
    }

    /// As in a Dockerfile, all of one step's values see the variables as they were before it.
    fn set_variables(&mut self, pairs: &[(String, String)]) -> Result<()> {
        let budget = Budget::new();
        let mut state = State::new("", &self.settings, Scope::new('\\', &budget));
        let before = self.scope(&budget, pairs.iter().map(|(_, value)| &**value))?;
        for (name, value) in pairs {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                let message = format!("{:?} cannot be set as a variable", one_line(name));
                return Err(Error::invalid(message, "give a name without =, and put no NUL in it or in its value"));
            }
            state.scope.env.set(name, &expanded(value, &before)?);
            state.check_size()?;
        }
        self.settings = state.settings();
        Ok(())
    }

    /// The SDKs leave a Dockerfile's variables to the server.
    fn expand(&mut self, text: &str) -> Result<String> {
        expanded(text, &self.scope(&Budget::new(), [text].into_iter())?)
    }

    /// It has HOME only if one of `texts` asks for that, since finding it takes a copy of the image.
    fn scope<'b, 't>(&mut self, budget: &'b Budget, mut texts: impl Iterator<Item = &'t str>) -> Result<Scope<'b>> {
        let mut scope = State::new("", &self.settings, Scope::new('\\', budget)).scope;
        if texts.any(|text| text.contains("$HOME") || text.contains("${HOME")) {
            scope.args.set("HOME", &self.home()?);
        }
        Ok(scope)
    }

    fn folder(&mut self) -> Result<String> {
        self.settings.workdir.clone().map_or_else(|| self.home(), Ok)
    }

    fn home(&mut self) -> Result<String> {
        accounts::home(&mut self.files.assembly(self.store)?.builder, self.settings.user.as_deref())
    }
}

/// A backslash is plain text, except before a dollar sign.
fn expanded(text: &str, scope: &Scope) -> Result<String> {
    let escaped = text.replace('\\', r"\\").replace(r"\\$", r"\$");
    expand::document(&escaped, scope)
        .map_err(|error| error.with_remedy(r"write \$ for a dollar sign that is plain text"))
}

/// One line for the log. It leaves out the values of variables.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Run { command, .. } => format!("RUN {command}"),
            Self::Copy { source, destination, .. } => format!("COPY {source} {destination}"),
            Self::Env(pairs) => pairs.iter().fold("ENV".into(), |text, (name, _)| format!("{text} {name}")),
            Self::Workdir(path) => format!("WORKDIR {path}"),
            Self::User(user) => format!("USER {user}"),
        };
        f.write_str(&one_line(&text))
    }
}

impl fmt::Debug for Build<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Build").field("digest", &self.digest()).finish_non_exhaustive()
    }
}
