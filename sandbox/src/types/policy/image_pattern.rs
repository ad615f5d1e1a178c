//! Patterns of the images that a server's builds may pull.

use std::str::FromStr;

use cinderbox_rootfs::source::Reference;

use super::quoted;
use crate::base::{Error, Result};

/// Some images in registries. Names are compared as Docker completes them, so `python` is `docker.io/library/python`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePattern(Images);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Images {
    /// `*`
    All,
    /// `ghcr.io/acme/*`. The path is empty, or ends with a slash.
    Below { registry: String, path: String },
    /// `python`, with any tag or digest.
    Repository(Reference),
    /// `python:3.*`. The reference's tag is what precedes the star.
    TagPrefix(Reference),
    /// `python:3.12`, or a name with a digest.
    One(Reference),
}

impl FromStr for ImagePattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |name: &str| {
            Reference::parse(name).map_err(|_| {
                let remedy = "write NAME, NAME:TAG, NAME:PREFIX*, NAME@DIGEST or HOST/PATH/*, as in python:3.*";
                Error::invalid(format!("{} is not a pattern of images", quoted(text)), remedy)
            })
        };
        let text = text.trim();
        let has_version = |name: &str| name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let images = if text == "*" {
            Images::All
        } else if let Some(folder) = text.strip_suffix("/*") {
            // Two more names keep Docker Hub's `library/` from being added.
            let Reference { registry, repository, .. } = parse(&format!("{folder}/a/b"))?;
            Images::Below { registry, path: repository.strip_suffix("a/b").unwrap_or(&repository).into() }
        } else if let Some(name) = text.strip_suffix(":*").filter(|name| !has_version(name)) {
            Images::Repository(parse(name)?)
        } else if let Some(name) = text.strip_suffix('*').filter(|name| has_version(name) && !name.contains('@')) {
            Images::TagPrefix(parse(name)?)
        } else if has_version(text) {
            Images::One(parse(text)?)
        } else {
            Images::Repository(parse(text)?)
        };
        Ok(Self(images))
    }
}

impl ImagePattern {
    /// Whether a pull of `name` fetches one of these images.
    pub fn matches(&self, name: &str) -> bool {
        let Ok(image) = Reference::parse(name) else { return false };
        let is_in = |other: &Reference| image.registry == other.registry && image.repository == other.repository;
        match &self.0 {
            Images::All => true,
            Images::Below { registry, path } => image.registry == *registry && image.repository.starts_with(path),
            Images::Repository(other) => is_in(other),
            // A digest overrules the tag beside it.
            Images::TagPrefix(other) => is_in(other) && image.digest.is_none() && image.tag.starts_with(&other.tag),
            Images::One(other) => image.to_string() == other.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_its_images_in_any_spelling_and_no_others() {
        let digest = format!("sha256:{}", "0".repeat(64));
        let (pinned, disguised) = (format!("python@{digest}"), format!("python:3.12@{digest}"));
        for (pattern, yes, no) in [
            ("*", &["python", "a.test/b:1"][..], &["Not A Name"][..]),
            ("python", &["python:3", "docker.io/library/python", &pinned], &["python2", "a/python", "a.test/python"]),
            ("python:*", &["python", &pinned], &["pythonic"]),
            ("python:3.*", &["python:3.12-slim"], &["python", "python:30", &disguised]),
            ("python:3.12", &["library/python:3.12"], &["python:3.12-slim", &disguised]),
            (&pinned, &[&pinned, &disguised], &["python"]),
            ("docker.io/*", &["python", "a/b:1"], &["docker.io.a.test/b", "a.test/b"]),
            ("library/*", &["python"], &["a/b"]),
            ("a.test/acme/*", &["a.test/acme/b", "A.test/acme/b/c:1"], &["a.test/acme", "a.test/acme2/b", "acme/b"]),
            ("localhost:5000/*", &["localhost:5000/a"], &["localhost:5001/a", "localhost/a"]),
        ] {
            let parsed: ImagePattern = pattern.parse().unwrap();
            yes.iter().for_each(|name| assert!(parsed.matches(name), "{pattern} {name}"));
            no.iter().for_each(|name| assert!(!parsed.matches(name), "{pattern} {name}"));
        }
    }

    #[test]
    fn a_star_stands_only_at_the_end_of_a_path_or_a_tag() {
        for text in ["", "py*", "*/python", "*.a.test/b", "a/*/b", "a/*:1", "python:*-slim", "python:3:*", "/*"] {
            assert!(text.parse::<ImagePattern>().is_err(), "{text}");
        }
    }
}
