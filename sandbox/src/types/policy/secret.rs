//! A value that a guest may use and never sees.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;

use cinderbox_relay::wire::{PLACEHOLDER_DIGITS, PLACEHOLDER_STEM, Replacement};
use minicbor::{Decode, Encode};
use ring::digest::{SHA256, digest};

use super::rule::{Hosts, Ports};
use super::{Rule, Target, quoted};
use crate::base::{Error, Result};

const MAX_LEN: usize = 16 << 10;
const MAX_PREFIX: usize = 64;

/// A credential for one HTTPS host. The guest's variable holds a placeholder, which the host replaces in the headers
/// of requests to that host. It also allows the host.
#[derive(Clone, Encode, Decode)]
pub struct Secret {
    #[n(0)]
    variable: String,
    #[n(1)]
    rule: Rule,
    #[n(2)]
    value: String,
    #[n(3)]
    in_query: Option<bool>,
    #[n(4)]
    prefix: Option<String>,
}

impl Secret {
    /// `host` is `HOST[:PORT]`, with port 443 if it has none.
    pub fn new(variable: &str, host: &str, value: impl Into<String>) -> Result<Self> {
        let (name, rule) = (checked_variable(variable)?.into(), one_host(host)?);
        let secret = Self { variable: name, rule, value: value.into(), in_query: None, prefix: None };
        let problem = match secret.value.as_str() {
            "" => "is empty",
            value if value.len() > MAX_LEN => "is over the limit of 16 KiB",
            value if value.contains(['\r', '\n']) => "has a line break, which a header cannot carry",
            value if value.contains(char::is_control) => "has a control character, which a header cannot carry",
            value if value.trim() != value => "begins or ends with a space, which a header cannot carry",
            _ => return Ok(secret),
        };
        Err(Error::invalid(format!("the secret {variable} {problem}"), "set it to the credential alone"))
    }

    /// Reads `VAR@HOST[:PORT]`, and takes the value from this process's variable `VAR`.
    pub fn from_env(grant: &str) -> Result<Self> {
        let Some((variable, host)) = grant.trim().split_once('@') else { return Err(misspelt()) };
        one_host(checked_variable(variable).map(|_| host)?)?;
        Self::new(variable, host, value_of(variable)?)
    }

    /// All of it that may be stored.
    pub(crate) fn without_value(&self) -> Self {
        Self { value: String::new(), ..self.clone() }
    }

    /// The same grant, with the value that this process's variable has.
    pub(crate) fn with_value_from_env(&self) -> Result<Self> {
        let Self { value, .. } = Self::new(&self.variable, &self.rule.to_string(), value_of(&self.variable)?)?;
        let mut secret = Self { value, ..self.clone() };
        self.prefix.iter().try_for_each(|prefix| secret.set_prefix(prefix))?;
        Ok(secret)
    }

    /// The name of the variable that holds the placeholder in the guest.
    pub fn variable(&self) -> &str {
        &self.variable
    }

    /// The one host and port that gets the value.
    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    /// Whether the placeholder is replaced in a URL's query too. Servers tend to log those.
    pub(crate) fn set_in_query(&mut self, in_query: bool) {
        self.in_query = in_query.then_some(true);
    }

    /// For clients that check how a credential begins.
    pub(crate) fn set_prefix(&mut self, prefix: &str) -> Result<()> {
        if prefix.len() > MAX_PREFIX
            || !prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        {
            let remedy = format!("use up to {MAX_PREFIX} letters, digits, dashes, dots and underscores");
            return Err(Error::invalid(format!("the prefix of the secret {} is not valid", self.variable), remedy));
        }
        if prefix.contains(&self.value) {
            let message = format!("the prefix of the secret {} holds its value", self.variable);
            return Err(Error::invalid(message, "give only the part that all such credentials share, such as sk-"));
        }
        self.prefix = Some(prefix.into());
        Ok(())
    }

    /// A variable has one placeholder, so the last prefix that it was given holds for all its hosts.
    pub(crate) fn with_one_prefix_each(secrets: &[Self]) -> Vec<Self> {
        let prefix =
            |variable| secrets.iter().rev().find_map(|it| it.prefix.clone().filter(|_| it.variable == variable));
        secrets.iter().map(|secret| Self { prefix: prefix(secret.variable()), ..secret.clone() }).collect()
    }

    /// It does not depend on the value, so that a process in a snapshot works under a new grant.
    pub(crate) fn placeholder(&self) -> String {
        self.prefix.clone().unwrap_or_default() + &placeholder(self.variable.as_bytes())
    }

    pub(crate) fn replacement(&self) -> Replacement {
        Replacement {
            placeholder: self.placeholder(),
            value: self.value.clone(),
            in_query: self.in_query == Some(true),
        }
    }

    pub(crate) fn is_for(&self, target: &Target, port: u16) -> bool {
        let hosts = match target {
            Target::Name(name) => Hosts::Name(name.clone()),
            Target::Address(address) => Hosts::Range((*address).into()),
        };
        self.rule == Rule { hosts, ports: Ports::One(port) }
    }
}

fn value_of(variable: &str) -> Result<String> {
    std::env::var(variable).map_err(|error| {
        let problem = if error == std::env::VarError::NotPresent { "is not set" } else { "is not UTF-8 text" };
        let remedy = "export that variable with the credential as its value";
        Error::invalid(format!("the secret {variable} {problem} in cinderbox's environment"), remedy)
    })
}

fn placeholder(variable: &[u8]) -> String {
    let mut text = String::from(PLACEHOLDER_STEM);
    digest(&SHA256, variable).as_ref()[..PLACEHOLDER_DIGITS / 2].iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
    text
}

/// Whether any secret's placeholder is part of `value`.
pub(crate) fn holds_placeholder(value: &OsStr) -> bool {
    memchr::memmem::find_iter(value.as_bytes(), PLACEHOLDER_STEM).any(|at| {
        let digits = value.as_bytes()[at + PLACEHOLDER_STEM.len()..].get(..PLACEHOLDER_DIGITS);
        digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    })
}

/// `env` without whatever would replace a placeholder in it. A file of variables often has the real value too.
pub(crate) fn keeping_placeholders<'a>(
    env: impl IntoIterator<Item = &'a (OsString, OsString)>,
) -> impl Iterator<Item = &'a (OsString, OsString)> {
    let mut secrets = Vec::new();
    env.into_iter().filter(move |(name, value)| {
        let is_kept = !secrets.contains(name);
        let has_stem = memchr::memmem::find(value.as_bytes(), PLACEHOLDER_STEM.as_bytes()).is_some();
        if has_stem && value.as_bytes().ends_with(placeholder(name.as_bytes()).as_bytes()) {
            secrets.push(name.clone());
        }
        is_kept
    })
}

/// The text is not quoted, because it may be the value itself.
fn misspelt() -> Error {
    let remedy = "give the name of a variable and not its value, such as API_TOKEN@api.example.org";
    Error::invalid("a secret is written VAR@HOST[:PORT]", remedy)
}

fn checked_variable(name: &str) -> Result<&str> {
    let fits = name.len() <= 255 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if fits && name.starts_with(|first: char| !first.is_ascii_digit()) { Ok(name) } else { Err(misspelt()) }
}

fn one_host(text: &str) -> Result<Rule> {
    let Rule { hosts, ports } = text.parse()?;
    let is_one = match &hosts {
        Hosts::Name(_) => true,
        Hosts::Range(range) => range.prefix_len() == range.max_prefix_len(),
        Hosts::Public | Hosts::Below(_) | Hosts::Domain(_) => false,
    };
    let scheme = text.trim().split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    let (problem, remedy) = match ports {
        _ if matches!(scheme.as_deref(), Some("http" | "ws")) => ("has no TLS", "a secret is sent only over HTTPS"),
        Ports::Web if is_one => return Ok(Rule { hosts, ports: Ports::One(443) }),
        Ports::One(_) if is_one => return Ok(Rule { hosts, ports }),
        _ => ("is more than one host and port", "give the secret once for each"),
    };
    Err(Error::invalid(format!("a secret cannot go to {}, which {problem}", quoted(text)), remedy))
}

/// `VAR@HOST:PORT`, and never the value.
impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.variable, self.rule)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret({self})")
    }
}
