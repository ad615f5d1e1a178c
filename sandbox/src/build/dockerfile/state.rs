//! The settings of a stage, as its instructions change them.

use cinderbox_rootfs::source::{self, MAX_SETTINGS};
use cinderbox_snapshot::Image;

use super::scope::{Scope, stored_size};
use super::syntax::Command;
use crate::base::{Error, Result};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub struct State<'a> {
    pub scope: Scope<'a>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub shell: Option<Vec<String>>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub unsplit: Option<Unsplit>,
}

/// The base image does not say which words of its command are the ENTRYPOINT, so all were taken for CMD.
#[derive(Clone)]
pub struct Unsplit {
    pub image: String,
    /// The place of a CMD that has replaced them since.
    pub replaced_at: Option<String>,
}

impl<'a> State<'a> {
    /// The start of a stage from `image`, which the Dockerfile calls `name`.
    pub fn new(name: &str, image: &Image, mut scope: Scope<'a>) -> Self {
        for (name, value) in image.env.iter().filter_map(|entry| entry.split_once('=')) {
            scope.env.set(name, value);
        }
        if scope.get("PATH").is_none() {
            scope.env.set("PATH", DEFAULT_PATH);
        }
        let split = image.split_command();
        let (entrypoint, cmd) = split.unwrap_or((&[], &image.command));
        Self {
            scope,
            user: image.user.clone(),
            workdir: image.workdir.clone(),
            shell: image.shell.clone(),
            entrypoint: entrypoint.to_vec(),
            cmd: cmd.to_vec(),
            unsplit: split.is_none().then(|| Unsplit { image: name.into(), replaced_at: None }),
        }
    }

    pub fn settings(&self) -> Image {
        Image {
            env: self.scope.env.to_list(),
            user: self.user.clone(),
            workdir: self.workdir.clone(),
            command: [&self.entrypoint[..], &self.cmd].concat(),
            entrypoint_len: Some(self.entrypoint.len()),
            shell: self.shell.clone(),
            ..Image::default()
        }
    }

    /// Refuses settings that are too large. Also charges for them, since any instruction may copy them.
    pub fn check_size(&self) -> Result<()> {
        let commands = self.entrypoint.iter().chain(&self.cmd).chain(self.shell.iter().flatten());
        let words = commands.chain(&self.user).chain(&self.workdir);
        let size = self.scope.env.size() + words.map(|word| stored_size(word)).sum::<usize>();
        if size > MAX_SETTINGS || self.scope.args.size() > MAX_SETTINGS {
            return Err(Error::invalid("the variables and the command are over 256 KiB", "keep large data in files"));
        }
        self.scope.budget.spend(size + self.scope.args.size())
    }

    pub fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(words) => words.clone(),
            Command::Shell(text) => self.in_shell(text.clone()),
            Command::Script(document) => self.in_shell(document.contents()),
        }
    }

    pub fn in_shell(&self, text: String) -> Vec<String> {
        let mut argv = self.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
        argv.push(text);
        argv
    }

    /// `path` from the root, if it is relative to the WORKDIR.
    pub fn resolve(&self, path: &str) -> String {
        absolute(self.workdir.as_deref().unwrap_or_default(), path)
    }
}

/// `path` from the root, with no `.` or `..`. A relative one starts at `folder`.
pub fn absolute(folder: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { folder };
    source::absolute(&format!("{start}/{path}"))
}
