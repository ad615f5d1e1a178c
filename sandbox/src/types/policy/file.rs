//! Grants and limits as a TOML file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::{Grants, ImagePattern, Secret, quoted};
use crate::base::{Context, Error, Result, text_file, units};
use crate::types::Options;

const KEYS: &str =
    "allow, secrets, ports, workspace, cpus, memory, disk, pids, cpu-time, timeout, base-images and sudo";
const MAX_MISTAKES_SHOWN: usize = 100;

/// The grants and limits of a policy file. The limits mean what those of [`Options`] do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Policy {
    /// What a sandbox may reach.
    pub grants: Grants,
    /// As [`Options::cpus`](field@Options::cpus).
    pub cpus: Option<u8>,
    /// As [`Options::memory`](field@Options::memory).
    pub memory: Option<u64>,
    /// As [`Options::disk`](field@Options::disk).
    pub disk: Option<u64>,
    /// As [`Options::pids`](field@Options::pids).
    pub pids: Option<u32>,
    /// As [`Options::cpu_time`](field@Options::cpu_time).
    pub cpu_time: Option<Duration>,
    /// For each command, as [`Command::timeout`](field@crate::Command::timeout).
    pub timeout: Option<Duration>,
    /// The images that a server may pull for its clients' builds. Nothing else reads it.
    #[doc(hidden)]
    pub base_images: Vec<ImagePattern>,
    /// Whether a server lets `user` become root with sudo, without a password. Nothing else reads it.
    pub sudo: bool,
}

type Value<'a> = Spanned<DeValue<'a>>;

/// Each with its offset in the file.
type Mistakes = Vec<(usize, Error)>;
type Located<T> = std::result::Result<T, Mistakes>;

impl Policy {
    /// Reads a file. Its secrets take their values from this process's environment, and a relative workspace starts
    /// at the file's folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = text_file::read(path)?;
        let absolute = std::path::absolute(path).on("find", path)?;
        // A comment may be in any encoding. A value that is not UTF-8 is refused where it is read.
        let text = String::from_utf8_lossy(&bytes);
        Self::parse(&text, absolute.parent().unwrap_or(&absolute)).map_err(|mistakes| summarize(mistakes, path, &text))
    }

    /// Adds the grants to those of `options`, and sets the limits that it leaves unset. `timeout` is left to the caller.
    pub fn apply_to(&self, options: &mut Options) {
        let (ours, theirs) = (self.grants.clone(), &mut options.grants);
        theirs.allow.splice(..0, ours.allow);
        theirs.secrets.splice(..0, ours.secrets);
        let ports: Vec<_> = ours.ports.into_iter().filter(|port| !theirs.ports.contains(port)).collect();
        theirs.ports.splice(..0, ports);
        theirs.workspace = theirs.workspace.take().or(ours.workspace);
        options.cpus = options.cpus.or(self.cpus);
        options.memory = options.memory.or(self.memory);
        options.disk = options.disk.or(self.disk);
        options.pids = options.pids.or(self.pids);
        options.cpu_time = options.cpu_time.or(self.cpu_time);
    }

    fn parse(text: &str, folder: &Path) -> Located<Self> {
        let (table, errors) = DeTable::parse_recoverable(text);
        let mut mistakes: Mistakes = Vec::new();
        for error in errors.iter().take(10 * MAX_MISTAKES_SHOWN) {
            let offset = error.span().map_or(0, |span| span.start);
            mistakes.push((
                offset,
                Error::invalid(format!("it is not TOML: {}", error.message()), syntax_remedy(text, offset)),
            ));
        }
        let mut entries: Vec<_> = table.get_ref().iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut policy = Self::default();
        for (key, value) in entries {
            mistakes.extend(policy.set(key, value, folder).err().unwrap_or_default());
        }
        if mistakes.is_empty() { Ok(policy) } else { Err(mistakes) }
    }

    fn set(&mut self, key: &Spanned<DeString<'_>>, value: &Value<'_>, folder: &Path) -> Located<()> {
        match key.get_ref().as_ref() {
            "allow" => self.grants.allow = list(value, |rule| one(rule, str::parse))?,
            "secrets" => self.grants.secrets = list(value, secret)?,
            "ports" => self.grants.ports = list(value, |port| one(port, str::parse))?,
            "workspace" => self.grants.workspace = Some(one(value, |path| workspace(folder, path))?),
            "cpus" => self.cpus = Some(one(value, |text| count(text, 32))?),
            "memory" => self.memory = Some(one(value, |text| quantity(text, units::size))?),
            "disk" => self.disk = Some(one(value, |text| quantity(text, units::size))?),
            "pids" => self.pids = Some(one(value, |text| count(text, u32::MAX))?),
            "cpu-time" | "cpu_time" if self.cpu_time.is_some() => {
                return Err(mistake(key, "cpu-time is given twice", "remove one"));
            }
            "cpu-time" | "cpu_time" => self.cpu_time = Some(one(value, |text| quantity(text, units::duration))?),
            "timeout" => self.timeout = Some(one(value, |text| quantity(text, units::duration))?),
            "base-images" => self.base_images = list(value, |pattern| one(pattern, str::parse))?,
            "sudo" => self.sudo = boolean(value)?,
            other => {
                let remedy = format!("the keys are {KEYS}, with no [table] above them");
                return Err(mistake(key, &format!("unknown key {}", quoted(other)), &remedy));
            }
        }
        Ok(())
    }
}

fn mistake<T>(place: &Spanned<T>, message: &str, remedy: &str) -> Mistakes {
    vec![(place.span().start, Error::invalid(message, remedy))]
}

/// One error that names every bad line, and has each remedy once.
fn summarize(mut mistakes: Mistakes, path: &Path, text: &str) -> Error {
    let starts: Vec<_> = text.match_indices('\n').map(|(at, _)| at + 1).collect();
    let line = |offset: usize| 1 + starts.partition_point(|start| *start <= offset);
    // What follows bad syntax on a line is only its consequence.
    let is_syntax = |error: &Error| error.message().starts_with("it is not TOML");
    mistakes.sort_by_key(|(offset, _)| line(*offset));
    mistakes.dedup_by(|later, first| line(later.0) == line(first.0) && is_syntax(&first.1));
    let (mut messages, mut remedies) = (Vec::new(), Vec::new());
    for (offset, error) in mistakes.iter().take(MAX_MISTAKES_SHOWN) {
        messages.push(format!("{}, line {}: {}", path.display(), line(*offset), error.message()));
        remedies.extend(error.remedy().filter(|remedy| !remedies.contains(remedy)));
    }
    messages.extend((mistakes.len() > MAX_MISTAKES_SHOWN).then(|| "further mistakes are not shown".into()));
    Error::invalid(messages.join("\n"), remedies.join("\n"))
}

fn syntax_remedy(text: &str, offset: usize) -> &'static str {
    let start = text[..text.floor_char_boundary(offset)].rfind('\n').map_or(0, |at| at + 1);
    match text[start..].lines().next().unwrap_or_default() {
        line if line.contains(['“', '”', '‘', '’']) => "replace the curly quotes with straight ones",
        line if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) => "remove the no-break or invisible space",
        _ => "write lines such as allow = [\"example.org\"] and memory = \"1G\"",
    }
}

/// A value is read as its flag's text would be, so a number needs no quotes.
fn one<T>(value: &Value<'_>, read: impl Fn(&str) -> Result<T>) -> Located<T> {
    let result = match value.get_ref() {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err(Error::invalid("the value is not UTF-8", "save the file as UTF-8"))
        }
        DeValue::String(text) => read(text),
        DeValue::Integer(number) => read(&number.to_string()),
        DeValue::Float(number) => read(number.as_str()),
        other => Err(Error::invalid(format!("unexpected {}", other.type_str()), "write a string or a number")),
    };
    result.map_err(|error| vec![(value.span().start, error)])
}

fn boolean(value: &Value<'_>) -> Located<bool> {
    match value.get_ref() {
        DeValue::Boolean(is_on) => Ok(*is_on),
        other => {
            Err(mistake(value, &format!("unexpected {}", other.type_str()), "write true or false, without quotes"))
        }
    }
}

/// One item needs no brackets.
fn list<T>(value: &Value<'_>, read: impl Fn(&Value<'_>) -> Located<T>) -> Located<Vec<T>> {
    let DeValue::Array(items) = value.get_ref() else { return Ok(vec![read(value)?]) };
    let mut mistakes = Mistakes::new();
    let good = items.iter().filter_map(|item| read(item).map_err(|more| mistakes.extend(more)).ok()).collect();
    if mistakes.is_empty() { Ok(good) } else { Err(mistakes) }
}

/// `VAR@HOST`, or a table that has the same under `secret`, beside its options.
fn secret(value: &Value<'_>) -> Located<Secret> {
    const EXAMPLE: &str =
        "write { secret = \"VAR@HOST\", query = true, prefix = \"sk-\" }, where the last two are optional";
    let DeValue::Table(table) = value.get_ref() else { return one(value, Secret::from_env) };
    let grant = table.get("secret").ok_or_else(|| mistake(value, "the table names no secret", EXAMPLE))?;
    let mut secret = one(grant, Secret::from_env)?;
    for (key, value) in table {
        match (key.get_ref().as_ref(), value.get_ref()) {
            ("secret", _) => {}
            ("query", DeValue::Boolean(in_query)) => secret.set_in_query(*in_query),
            ("prefix", DeValue::String(prefix)) => {
                secret.set_prefix(prefix).map_err(|error| vec![(value.span().start, error)])?
            }
            (name @ ("query" | "prefix"), other) => {
                return Err(mistake(value, &format!("unexpected {} for {name}", other.type_str()), EXAMPLE));
            }
            (other, _) => return Err(mistake(key, &format!("unknown key {} in a secret", quoted(other)), EXAMPLE)),
        }
    }
    Ok(secret)
}

fn quantity<T>(text: &str, read: fn(&str) -> std::result::Result<T, String>) -> Result<T> {
    read(text).map_err(|remedy| Error::invalid(format!("{} is not valid here", quoted(text)), remedy))
}

fn count<T: std::str::FromStr + Ord + From<u8> + Copy + std::fmt::Display>(text: &str, most: T) -> Result<T> {
    let number = text.trim().parse().ok().filter(|number| (T::from(1)..=most).contains(number));
    let remedy = || format!("write a whole number from 1 to {most}");
    number.ok_or_else(|| Error::invalid(format!("{} is not valid here", quoted(text)), remedy()))
}

fn workspace(folder: &Path, path: &str) -> Result<PathBuf> {
    match (path, path.strip_prefix("~/").zip(std::env::home_dir())) {
        ("", _) => Err(Error::invalid("the workspace is empty", "write \".\" for the policy file's folder")),
        (_, Some((rest, home))) => Ok(home.join(rest)),
        _ => Ok(folder.join(path)),
    }
}
