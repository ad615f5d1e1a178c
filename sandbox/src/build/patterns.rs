//! Docker's wildcards, in `.dockerignore` and in the sources of a copy.

use crate::base::Result;

/// The lines of a `.dockerignore`. Paths start at the context's top, with no slash at either end.
#[derive(Default)]
pub struct Ignore;

impl Ignore {
    /// `name` is what errors call the file.
    pub fn parse(_name: &str, _text: &str) -> Result<Self> {
        Ok(Self)
    }

    pub fn excludes(&self, _path: &[u8]) -> bool {
        false
    }

    /// Whether an exception could bring back something inside `folder`, which is excluded.
    pub fn may_spare_inside(&self, _folder: &[u8]) -> bool {
        false
    }
}

/// One name in a source's path, by the rules of Go's `filepath.Match`.
pub struct NamePattern;

impl NamePattern {
    /// None if it has no wildcard.
    pub fn parse(_name: &str) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn matches(&self, _name: &[u8]) -> bool {
        false
    }
}
