//! An image's configuration: its platform, and how commands start in it.

use serde::Deserialize;

use super::{damaged, manifest, parse};
use crate::{Builder, Error, ErrorKind, Result};

/// Every snapshot of the image holds these settings, and every command's request.
pub const MAX_SETTINGS: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub env: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// ENTRYPOINT, and then CMD.
    pub command: Vec<String>,
    pub entrypoint_len: usize,
    pub shell: Option<Vec<String>>,
    /// It has ONBUILD lines.
    pub has_triggers: bool,
    /// The digests of the uncompressed layers.
    pub(super) diff_ids: Vec<String>,
}

/// Builders write `null` and leave fields out as they please.
#[derive(Deserialize)]
struct Document {
    architecture: Option<String>,
    os: Option<String>,
    config: Option<Settings>,
    rootfs: Option<RootFs>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Config {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let Document { architecture, os, config, rootfs } = parse("configuration", json)?;
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let platform =
            format!("{}/{}", given(os).unwrap_or("linux".into()), given(architecture).unwrap_or("amd64".into()));
        if platform != manifest::PLATFORM {
            return Err(manifest::wrong_platform(&[platform]));
        }
        let Settings { env, user, working_dir, entrypoint, cmd, shell, on_build } = config.unwrap_or_default();
        // Docker reads an ENTRYPOINT of one empty word as none.
        let entrypoint = entrypoint.filter(|words| words != &[""]);
        let config = Self {
            env: env.into_iter().flatten().filter(|entry| entry.find('=').is_some_and(|at| at > 0)).collect(),
            user: given(user),
            workdir: given(working_dir).map(|path| absolute(&path)),
            entrypoint_len: entrypoint.as_ref().map_or(0, Vec::len),
            has_triggers: on_build.is_some_and(|lines| !lines.is_empty()),
            shell: shell.filter(|words| !words.is_empty()),
            command: entrypoint.into_iter().chain(cmd).flatten().collect(),
            diff_ids: rootfs.and_then(|rootfs| rootfs.diff_ids).unwrap_or_default(),
        };
        let commands = || config.command.iter().chain(config.shell.iter().flatten());
        let words = || config.env.iter().chain(&config.user).chain(&config.workdir).chain(commands());
        if words().any(|word| word.contains('\0')) {
            return Err(damaged("its configuration holds a NUL byte"));
        }
        if words().map(|word| word.len() + 8).sum::<usize>() > MAX_SETTINGS {
            let message = "its variables and its command are over 256 KiB";
            return Err(Error::new(ErrorKind::Limit, message, "build it with large data in files"));
        }
        Ok(config)
    }

    /// A WORKDIR need not be in any layer. Call this after the last one.
    pub(super) fn add_workdir(&self, builder: &mut Builder) -> Result<()> {
        let Some(path) = self.workdir.as_deref().map(str::as_bytes) else { return Ok(()) };
        builder.make_folder(path).map_err(|error| error.at(path))
    }
}

/// `path` from the root, with no `.` or `..`.
pub fn absolute(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nulls_and_empty_words_mean_nothing() {
        let json =
            br#"{"config":{"Env":["A","=b"],"User":"","WorkingDir":"","Entrypoint":[""],"Cmd":null},"rootfs":{}}"#;
        assert_eq!(Config::parse(json).unwrap(), Config::default());
    }

    #[test]
    fn the_entrypoint_leads_the_command_and_the_workdir_starts_at_the_root() {
        let config =
            Config::parse(br#"{"config":{"Cmd":["c"],"Entrypoint":["a","b"],"WorkingDir":"../x/./y/"}}"#).unwrap();
        assert_eq!((config.command.join(" "), config.workdir), ("a b c".into(), Some("/x/y".into())));
    }

    #[test]
    fn settings_that_no_command_could_start_with_are_refused() {
        let refusal =
            |value: &str| Config::parse(format!(r#"{{"config":{{"Env":["A={value}"]}}}}"#).as_bytes()).unwrap_err();
        assert!(refusal("\\u0000").message.contains("NUL"));
        assert!(refusal(&"x".repeat(MAX_SETTINGS)).message.contains("256 KiB"));
    }
}
