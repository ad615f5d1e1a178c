//! The template that E2B's code interpreter SDKs ask for. Its sandboxes start with the interpreter loaded.

use cinderbox_sandbox::{Command, ErrorKind};

use super::error::Result;
use super::records::Defaults;
use super::start::{Origin, Source};
use super::{Fleet, Size};
use crate::envd::code::code_defaults;

pub const CODE_INTERPRETER: &str = "code-interpreter-v1";

#[derive(Clone, PartialEq, Eq)]
pub struct Preloaded {
    pub image: String,
    user: Option<String>,
    workdir: Option<String>,
}

impl Preloaded {
    pub fn defaults(&self) -> Command {
        code_defaults(self.user.as_deref(), self.workdir.as_deref(), &Default::default())
    }
}

impl Fleet {
    /// The store's image of that name, or else the default one.
    pub(super) fn resolve_interpreter(&self, size: Size) -> Result<(Source, Defaults)> {
        let (image, user, workdir) = match self.store.image_settings(CODE_INTERPRETER) {
            Ok(settings) => (CODE_INTERPRETER, settings.user, settings.workdir),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ("default", Some("user".into()), Some("/home/user".into()))
            }
            Err(error) => return Err(error.into()),
        };
        let defaults = Defaults { user: user.clone(), workdir: workdir.clone(), ..Defaults::default() };
        let origin = Origin::Interpreter(Preloaded { image: image.into(), user, workdir });
        Ok((Source { origin, machine: self.ceiling.machine(size)? }, defaults))
    }
}
