//! `RUN --mount`.

use super::graph::Node;
use super::scope::is_known;
use super::state::{State, absolute};
use super::{expand, flags};
use crate::base::{Error, Result, one_line, units};
use crate::build::plan::{FileStatus, Files, RunMount};

/// The stage or image that the mount `text` names.
pub fn origin(text: &str) -> Option<&str> {
    let mut fields = text.rsplit(',').filter_map(|field| field.split_once('='));
    fields.find(|(key, _)| key.eq_ignore_ascii_case("from")).map(|(_, name)| name)
}

pub fn plan(text: &str, node: &Node, state: &State) -> Result<RunMount> {
    // Each mount may copy the WORKDIR.
    state.scope.budget.spend(state.workdir.as_ref().map_or(0, String::len))?;
    let options = Options::parse(text, state)?;
    let kind = options.get("type").unwrap_or("bind").to_ascii_lowercase();
    // As in Docker, some of these have no effect.
    let allow = |keys: &[&str]| options.allow(&kind, keys);
    match kind.as_str() {
        "bind" => {
            allow(&["from", "source", "id"])?;
            Ok(RunMount::Bind {
                from: origin(text).and_then(|name| node.origins.get(name)).cloned().unwrap_or(Files::Context),
                source: absolute("/", options.get("source").unwrap_or_default()),
                target: options.target(state)?,
                is_writable: options.is_writable.unwrap_or(false),
            })
        }
        "cache" => cache(&options, state),
        "tmpfs" => {
            allow(&["size", "id"])?;
            let size = options.parsed("size", "write a size such as 64m", |size| units::size(size).ok())?;
            Ok(RunMount::Tmpfs { target: options.target(state)?, size: size.filter(|size| *size > 0) })
        }
        "secret" => secret(&options, state),
        "ssh" => Err(Error::invalid(
            "RUN --mount=type=ssh is not supported",
            "fetch over HTTPS with --mount=type=secret, or COPY the files in",
        )),
        // This plan is only a check, and the real one will know the type.
        _ if !is_known(&kind) => Ok(RunMount::Tmpfs { target: kind, size: None }),
        _ => Err(Error::invalid(
            format!("no mount has the type {}", one_line(&kind)),
            "use bind, cache, tmpfs or secret",
        )),
    }
}

fn cache(options: &Options, state: &State) -> Result<RunMount> {
    if options.get("from").is_some() || options.get("source").is_some_and(|source| absolute("/", source) != "/") {
        let message = "RUN --mount=type=cache with from or source is not supported";
        return Err(Error::invalid(message, "remove them, or use type=bind"));
    }
    options.allow("cache", &["id", "source", "sharing", "mode", "uid", "gid"])?;
    let is_sharing = |text: &str| matches!(text.to_ascii_lowercase().as_str(), "shared" | "private" | "locked");
    options.parsed("sharing", "write shared, private or locked", |text| is_sharing(text).then_some(()))?;
    let target = options.target(state)?;
    Ok(RunMount::Cache {
        id: options.get("id").unwrap_or(&target).into(),
        target,
        is_writable: options.is_writable.unwrap_or(true),
        status: options.status(0o755)?,
    })
}

fn secret(options: &Options, state: &State) -> Result<RunMount> {
    options.allow("secret", &["id", "source", "env", "required", "mode", "uid", "gid"])?;
    let last_name = |path: &str| path.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
    let id = match (options.get("id"), options.get("source"), options.get("target")) {
        (Some(id), None, _) | (None, Some(id), _) => id.to_owned(),
        (None, None, Some(target)) => last_name(target),
        _ => return Err(Error::invalid("a secret mount needs one id", "write --mount=type=secret,id=NAME")),
    };
    let variable = options.get("env").map(String::from);
    if let Some(name) = variable.as_ref().filter(|name| name.contains('=')) {
        return Err(Error::invalid(format!("a mount's env cannot be {}", one_line(name)), "name a variable"));
    }
    let target = match options.get("target") {
        Some(_) => Some(options.target(state)?),
        None => variable.is_none().then(|| absolute("/run/secrets", &last_name(&id))),
    };
    let is_required = options.parsed("required", "write true or false", |text| flags::boolean("", text).ok())?;
    Ok(RunMount::Secret {
        id,
        target,
        variable,
        is_required: is_required == Some(true),
        status: options.status(0o400)?,
    })
}

struct Options {
    /// Expanded, and under their main names.
    fields: Vec<(String, String)>,
    is_writable: Option<bool>,
}

impl Options {
    fn parse(text: &str, state: &State) -> Result<Self> {
        let mut options = Self { fields: Vec::new(), is_writable: None };
        for field in text.split(',') {
            let (key, value) = field.split_once('=').map_or((field, None), |(key, value)| (key, Some(value)));
            let lower = key.to_ascii_lowercase();
            let key = match lower.as_str() {
                "src" => "source",
                "dst" | "destination" => "target",
                "readonly" => "ro",
                "readwrite" => "rw",
                other => other,
            };
            let value = match value {
                Some(value) => expand::word(value, &state.scope)?,
                None if matches!(key, "ro" | "rw" | "required") => "true".into(),
                None => {
                    let message = format!("the mount option \"{}\" has no value", one_line(field));
                    return Err(Error::invalid(message, "write options as in --mount=type=cache,target=/root/.cache"));
                }
            };
            if !matches!(key, "ro" | "rw") {
                options.fields.push((key.into(), value));
            } else if is_known(&value) {
                options.is_writable = Some(flags::boolean(key, &value)? == (key == "rw"));
            }
        }
        Ok(options)
    }

    /// The last value, unless it is empty.
    fn get(&self, key: &str) -> Option<&str> {
        self.fields.iter().rfind(|field| field.0 == key).map(|field| field.1.as_str()).filter(|value| !value.is_empty())
    }

    /// Refuses all options but `keys` and those of every mount.
    fn allow(&self, kind: &str, keys: &[&str]) -> Result<()> {
        let is_allowed = |key: &str| matches!(key, "type" | "target") || keys.contains(&key);
        let Some((key, _)) = self.fields.iter().find(|(key, _)| !is_allowed(key)) else { return Ok(()) };
        let message = format!("a {kind} mount has no option {}", one_line(key));
        Err(Error::invalid(message, format!("use target, {}", keys.join(", "))))
    }

    fn parsed<T>(&self, key: &str, remedy: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key).filter(|value| is_known(value)) else { return Ok(None) };
        let refusal = || Error::invalid(format!("a mount's {key} cannot be {}", one_line(value)), remedy);
        parse(value).map(Some).ok_or_else(refusal)
    }

    fn target(&self, state: &State) -> Result<String> {
        let target = state.resolve(self.get("target").unwrap_or_default());
        if target == "/" {
            return Err(Error::invalid("a mount needs a target other than /", "add one, as in target=/src"));
        }
        Ok(target)
    }

    fn status(&self, permissions: u16) -> Result<FileStatus> {
        let id = |key| self.parsed(key, "write a number", |text| text.parse().ok());
        Ok(FileStatus {
            permissions: self
                .parsed("mode", "write it in octal, as in 0755", flags::permissions)?
                .unwrap_or(permissions),
            uid: id("uid")?.unwrap_or(0),
            gid: id("gid")?.unwrap_or(0),
        })
    }
}
