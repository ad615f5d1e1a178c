//! A stored image that a sandbox can read.

use std::fmt;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use serde::Serialize;

use crate::base::{Error, Result, one_line};

const MAX_PATH: usize = 1000;

/// A stored image, and where the guest sees its files. It parses from `IMAGE:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Mount {
    /// Its name in the store.
    pub image: String,
    /// An absolute path in the guest.
    pub path: PathBuf,
}

impl Mount {
    /// What a snapshot or a record holds, safe to print.
    pub(crate) fn describe(stored: &cinderbox_snapshot::Mount) -> Self {
        Self { image: one_line(&stored.image), path: one_line(&stored.path).into() }
    }

    /// The path in its shortest spelling, unless no guest could have a mount there.
    pub(crate) fn checked_path(&self) -> Result<String> {
        let path: PathBuf = self.path.components().collect();
        let Some(text) = path.to_str().filter(|text| text.len() <= MAX_PATH && !text.contains(char::is_control)) else {
            let remedy = format!("use at most {MAX_PATH} bytes of UTF-8, with no control characters");
            return Err(self.refusal("the path is not valid", remedy));
        };
        if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
            return Err(self.refusal("the path is not absolute", "give one such as /data, with no .. in it"));
        }
        if cinderbox_protocol::is_reserved_path(&path) {
            let remedy = "choose a folder such as /data: not / or /etc, and none in /dev, /proc or /sys";
            return Err(self.refusal("the guest needs what is there", remedy));
        }
        Ok(text.into())
    }

    pub(crate) fn refusal(&self, problem: impl fmt::Display, remedy: impl fmt::Display) -> Error {
        let (image, path) = (one_line(&self.image), one_line(&self.path.to_string_lossy()));
        Error::invalid(format!("cannot mount {image} at {path}: {problem}"), remedy)
    }
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |problem, remedy| Error::invalid(format!("the mount {} {problem}", one_line(text)), remedy);
        if text.ends_with(":rw") {
            return Err(invalid("cannot be writable", "leave out :rw, and copy the files that have to change"));
        }
        // Docker's users add this out of habit.
        let rest = text.strip_suffix(":ro").unwrap_or(text);
        // An image's name may have colons, but none before a slash.
        match rest.find(":/") {
            Some(colon @ 1..) => Ok(Self { image: rest[..colon].into(), path: rest[colon + 1..].into() }),
            _ => Err(invalid("is not IMAGE:PATH", "give a stored image and an absolute path, such as data:/data")),
        }
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.image, self.path.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<(String, String)> {
        let mount: Mount = text.parse()?;
        Ok((mount.image.clone(), mount.checked_path()?))
    }

    #[test]
    fn names_and_paths_may_have_colons() {
        for (text, image, path) in [
            ("data:/data", "data", "/data"),
            ("localhost:5000/team/data:v1:/a:b/c", "localhost:5000/team/data:v1", "/a:b/c"),
            ("data@sha256:00:/a:/b", "data@sha256:00", "/a:/b"),
            ("data://my data/./é/:ro", "data", "/my data/é"),
            ("data:/etc/data", "data", "/etc/data"),
            ("data:/system", "data", "/system"),
        ] {
            assert_eq!(parse(text).unwrap(), (image.into(), path.into()));
        }
    }

    #[test]
    fn a_bad_mount_is_refused_with_its_cause() {
        let long = format!("data:/{}", "a".repeat(MAX_PATH));
        for (cause, texts) in [
            ("not IMAGE:PATH", &["", "data", "data:", "data:relative", ":/data", "/data", "data:ro"][..]),
            ("writable", &["data:/data:rw"]),
            ("not absolute", &["data:/a/../proc"]),
            ("not valid", &["data:/a\nb", "data:/a\0", &long]),
            ("needs", &["data:/", "data://.", "data:/etc/", "data:/proc", "data:/dev/shm/a", "data:/sys/a"]),
        ] {
            for text in texts {
                assert!(parse(text).unwrap_err().message().contains(cause), "{text}");
            }
        }
    }
}
