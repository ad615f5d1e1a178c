//! The `--name=value` flags of an instruction.

use super::words;
use crate::base::{Error, Result, one_line};

/// Without their quotes, but not yet expanded.
#[derive(Default)]
pub struct Flags(Vec<(String, String)>);

/// These need no value.
const SWITCHES: [&str; 4] = ["link", "parents", "keep-git-dir", "unpack"];
const REPEATABLE: [&str; 3] = ["mount", "exclude", "device"];

/// What Docker knows, whether or not it is supported here.
fn known(keyword: &str) -> &'static [&'static str] {
    match keyword {
        "FROM" => &["platform"],
        "RUN" => &["mount", "network", "security", "device"],
        "COPY" => &["from", "chown", "chmod", "link", "parents", "exclude"],
        "ADD" => &["chown", "chmod", "link", "unpack", "checksum", "keep-git-dir", "exclude"],
        "HEALTHCHECK" => &["interval", "timeout", "start-period", "start-interval", "retries"],
        _ => &[],
    }
}

impl Flags {
    /// Each of `written` starts with two dashes.
    pub fn parse<'a>(keyword: &str, written: impl Iterator<Item = &'a str>, escape: char) -> Result<Self> {
        let mut flags = Self::default();
        for word in written.filter(|word| *word != "--") {
            let word = words::unquote(&word[2..], escape);
            let (name, value) = word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            if !known(keyword).contains(&name) {
                let message = format!("{keyword} has no flag --{}", one_line(name));
                return Err(Error::invalid(message, "check its spelling, or remove it"));
            }
            if !REPEATABLE.contains(&name) && flags.get(name).is_some() {
                return Err(Error::invalid(format!("{keyword} has --{name} twice"), "remove one"));
            }
            let Some(value) = value.or(SWITCHES.contains(&name).then_some("true")) else {
                return Err(Error::invalid(format!("--{name} has no value"), format!("write --{name}=VALUE")));
            };
            if SWITCHES.contains(&name) {
                boolean(&format!("--{name}"), value)?;
            }
            flags.0.push((name.into(), value.into()));
        }
        Ok(flags)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |flag| flag.0 == name).map(|flag| flag.1.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn switch(&self, name: &str) -> Option<bool> {
        boolean(name, self.get(name)?).ok()
    }
}

pub fn boolean(name: &str, value: &str) -> Result<bool> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(Error::invalid(format!("{name} cannot be {}", one_line(value)), "write true or false")),
    }
}

pub fn permissions(octal: &str) -> Option<u16> {
    u16::from_str_radix(octal, 8).ok().filter(|bits| *bits <= 0o7777 && !octal.starts_with('+'))
}
