//! What a workspace knows of git. Nothing that a repository names is ever run, and nothing under `.git` is written.
//!
//! [`repository`] finds a checkout's repository and decides whether to believe it. [`export`] says what the guest's
//! `.git` is made of. An ordinary repository is copied. For the others, the host's git works in a [`scratch`] one.

mod config;
mod export;
pub mod index;
mod patterns;
mod repository;
mod scratch;
mod settings;

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

pub use self::export::{Export, Selection};
pub use self::repository::Repository;
use crate::base::{path_from_bytes, to_bytes};

/// The variables by which the user's git and its settings are found. A supervisor has none of its own.
#[derive(Clone, Debug, Default, Encode, Decode)]
#[cbor(transparent)]
pub struct GitEnvironment(#[n(0)] Vec<(String, ByteVec)>);

impl GitEnvironment {
    pub fn capture() -> Self {
        const NAMES: [&str; 11] = [
            "PATH",
            "HOME",
            "XDG_CONFIG_HOME",
            "GIT_CONFIG_GLOBAL",
            "GIT_CONFIG_SYSTEM",
            "GIT_CONFIG_NOSYSTEM",
            "GIT_AUTHOR_NAME",
            "GIT_AUTHOR_EMAIL",
            "GIT_COMMITTER_NAME",
            "GIT_COMMITTER_EMAIL",
            "EMAIL",
        ];
        Self::new(NAMES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
    }

    pub fn new<'a>(variables: impl IntoIterator<Item = (&'a str, OsString)>) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), to_bytes(value))).collect())
    }

    fn get(&self, wanted: &str) -> Option<&Path> {
        let (_, value) = self.0.iter().find(|(name, value)| name == wanted && !value.is_empty())?;
        Some(path_from_bytes(value))
    }
}

/// Whether some file system takes `name` for `.git`.
pub fn is_reserved(name: &[u8]) -> bool {
    let is_unseen = |it: &char| matches!(it, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String = String::from_utf8_lossy(name).chars().filter(|it| !is_unseen(it)).collect();
    name.split('\\').any(|part| {
        let stem = part.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']);
        stem.eq_ignore_ascii_case(".git") || stem.eq_ignore_ascii_case("git~1")
    })
}

/// The SHA-256 of the file that `contents` of `len` bytes stand for, if they are a pointer of Git LFS.
pub fn lfs_pointer(contents: impl Read, len: u64) -> Option<[u8; 32]> {
    let text = (100..1024).contains(&len).then(|| std::io::read_to_string(contents))?.ok()?;
    let text = text.strip_prefix("version https://git-lfs.github.com/spec/")?;
    parse_sha256(text.lines().find_map(|line| line.strip_prefix("oid sha256:"))?.as_bytes())
}

pub fn parse_sha256(hex: &[u8]) -> Option<[u8; 32]> {
    let pairs = Some(hex).filter(|hex| is_object_id(hex))?.chunks(2);
    let bytes = pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok());
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// Where Git LFS keeps the file whose SHA-256 is `id`, within its folder of objects.
pub fn lfs_object(id: &str) -> String {
    format!("{}/{}/{id}", &id[..2], &id[2..4])
}

pub fn is_object_id(word: &[u8]) -> bool {
    matches!(word.len(), 40 | 64) && word.iter().all(u8::is_ascii_hexdigit)
}

/// A regular file of a repository, and not a link to one of the user's. Opening a FIFO must not wait.
fn read(path: &Path) -> Option<Vec<u8>> {
    const LIMIT: u64 = 1 << 30;
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.metadata().ok().filter(|about| about.is_file())?;
    file.take(LIMIT).read_to_end(&mut bytes).ok().map(|_| bytes)
}
