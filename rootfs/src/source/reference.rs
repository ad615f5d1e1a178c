//! Names of images, by Docker's rules.
//!
//! Every run of a named image parses one, so this uses no regular expression, which would take milliseconds to compile.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use super::{Digest, invalid, quoted};
use crate::Result;

pub(super) const DOCKER_HUB: &str = "docker.io";

/// `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`. It prints as its shortest spelling, which all equivalent ones share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub tag: String,
    /// Overrules the tag.
    pub digest: Option<Digest>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_where(text, means_host)
    }

    /// For a name that is known to begin with a host, though that may have no dot.
    pub(super) fn parse_with_host(text: &str) -> Result<Self> {
        match text.contains('/') {
            true => Self::parse_where(text, |_| true),
            false => Err(invalid(format!("\"{}\" names no repository", quoted(text)), "write HOST/NAME")),
        }
    }

    fn parse_where(text: &str, means_host: fn(&str) -> bool) -> Result<Self> {
        let refusal = || {
            let remedy = "write [HOST[:PORT]/]NAME[:TAG][@DIGEST] with NAME in lower case, as in python:3.12-slim";
            invalid(format!("\"{}\" cannot name an image", quoted(text)), remedy)
        };
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(Digest::parse(digest)?)),
            None => (text, None),
        };
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let (host, path) = name.split_once('/').filter(|(first, _)| means_host(first)).unwrap_or((DOCKER_HUB, name));
        if name.len() > 255 || !is_host(host) || !path.split('/').all(is_component) || !is_tag(tag) {
            return Err(refusal());
        }
        let registry = canonical_host(host);
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self { registry, repository: format!("{library}{path}"), tag: tag.into(), digest })
    }

    /// The digest, or else the tag.
    pub(super) fn manifest_name(&self) -> String {
        self.digest.as_ref().map_or_else(|| self.tag.clone(), Digest::to_string)
    }

    /// Where its registry answers.
    pub(super) fn server(&self) -> &str {
        if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry }
    }
}

impl Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let official = self.repository.strip_prefix("library/").filter(|rest| !rest.contains('/'));
        if self.registry != DOCKER_HUB || self.repository.split('/').next().is_some_and(means_host) {
            write!(f, "{}/{}", self.registry, self.repository)?;
        } else {
            f.write_str(official.unwrap_or(&self.repository))?;
        }
        match &self.digest {
            Some(digest) => write!(f, "@{digest}"),
            None if self.tag == "latest" => Ok(()),
            None => write!(f, ":{}", self.tag),
        }
    }
}

pub(super) fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase() {
        host if host == "index.docker.io" || host == "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host,
    }
}

fn means_host(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':'])
}

fn is_host(text: &str) -> bool {
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok();
    let host = text.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(text, |(host, _)| host);
    let is_label = |label: &str| {
        label.split('-').all(|part| part.bytes().all(|byte| byte.is_ascii_alphanumeric()))
            && !label.is_empty()
            && label.trim_matches('-') == label
    };
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    }
}

fn is_component(text: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_spellings_print_alike_and_parse_as_oci_client_does() {
        let digest = Digest::of(b"");
        let (pinned, tagged_too) = (format!("a/b@{digest}"), format!("docker.io/a/b:1@{digest}"));
        for spellings in [
            &["python:3.12", "library/python:3.12", "docker.io/python:3.12", "index.docker.io/library/python:3.12"][..],
            &["alpine", "alpine:latest", "docker.io/library/alpine"],
            &["localhost:5000/a__b/c--d", "localhost:5000/a__b/c--d:latest"],
            &["ghcr.io/library/x:V_1"],
            &["docker.io/a.b/c"],
            &["library/a/b"],
            &[&pinned, &tagged_too],
        ] {
            for text in spellings {
                let (ours, theirs) = (Reference::parse(text).unwrap(), text.parse::<oci_client::Reference>().unwrap());
                assert_eq!(ours.to_string(), spellings[0]);
                assert_eq!((&*ours.registry, &*ours.repository), (theirs.registry(), theirs.repository()));
            }
        }
        assert_eq!(Reference::parse("[::1]:5000/x").unwrap().server(), "[::1]:5000");
        assert_eq!(Reference::parse("x").unwrap().server(), "registry-1.docker.io");
    }

    #[test]
    fn what_could_change_a_url_is_refused() {
        for text in
            ["", "A", "../x", "a/../b", "a//b", "a:", "a:b?c", "a b", "u:p@h/x", "h:99999/x", "http://h/x", "a@b"]
        {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }
}
