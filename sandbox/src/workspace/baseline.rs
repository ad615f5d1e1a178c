//! What both sides last agreed on: each file as it was sent, or as it was applied since.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use cinderbox_protocol::Bytes;
use minicbor::{Decode, Encode};
use ring::digest::{self, SHA256};

use crate::base::{Context, Result};
use crate::store::sealed;

#[derive(Default)]
pub struct Baseline(pub BTreeMap<Vec<u8>, Version>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Version {
    #[n(0)]
    pub kind: Kind,
    /// Of the contents, or of a symlink's target.
    #[cbor(n(1), with = "minicbor::bytes")]
    pub hash: [u8; 32],
}

/// As to git, no other part of a mode is a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Kind {
    #[n(0)]
    File,
    #[n(1)]
    Executable,
    #[n(2)]
    Symlink,
}

impl Kind {
    pub fn of_file(mode: u32) -> Self {
        if mode & 0o100 == 0 { Self::File } else { Self::Executable }
    }
}

pub struct Hasher(digest::Context);

impl Hasher {
    pub fn new() -> Self {
        Self(digest::Context::new(&SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self, kind: Kind) -> Version {
        Version { kind, hash: self.0.finish().as_ref().try_into().expect("SHA-256 has 32 bytes") }
    }
}

impl Version {
    pub fn of(kind: Kind, contents: impl Read) -> io::Result<Self> {
        let mut hasher = Hasher::new();
        digest_all(&mut hasher.0, contents).map(|()| hasher.finish(kind))
    }

    pub fn of_symlink(target: &[u8]) -> Self {
        let mut hasher = Hasher::new();
        hasher.update(target);
        hasher.finish(Kind::Symlink)
    }
}

pub fn digest_all(context: &mut digest::Context, mut contents: impl Read) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    loop {
        match contents.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(len) => context.update(&buffer[..len]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

impl Baseline {
    pub fn has_files_in(&self, folder: &[u8]) -> bool {
        let prefix = [folder, b"/"].concat();
        self.0.range(prefix.clone()..).next().is_some_and(|(path, _)| path.starts_with(&prefix))
    }

    pub fn note(&mut self, path: &[u8], version: Option<Version>) {
        match version {
            Some(version) => self.0.insert(path.into(), version),
            None => self.0.remove(path),
        };
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).on("read", path)?;
        let files: Vec<(Bytes, Version)> = sealed::decode(&bytes).on("read", path)?;
        Ok(Self(files.into_iter().map(|(path, version)| (path.into(), version)).collect()))
    }

    /// Makes a new file, since forks share the old one.
    pub fn write(&self, path: &Path) -> Result<()> {
        let files: Vec<_> = self.0.iter().map(|(path, version)| (Bytes::from(path.clone()), version)).collect();
        let (draft, bytes) = (path.with_extension("new"), sealed::encode(&files));
        std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, path)).on("write", path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A named sandbox keeps its baseline across upgrades. Never change these bytes.
    #[test]
    fn the_file_is_as_recorded() {
        let entry = |name: u8, kind: u8| [&[0x82, 0x41, name, 0x82, kind, 0x58, 32][..], &[name; 32]].concat();
        let recorded = [vec![0x83], entry(b'a', 0), entry(b'b', 1), entry(0xff, 2)].concat();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), &recorded).unwrap();

        let baseline = Baseline::read(file.path()).unwrap();
        let expected = [(b'a', Kind::File), (b'b', Kind::Executable), (0xff, Kind::Symlink)];
        assert_eq!(baseline.0, expected.map(|(name, kind)| (vec![name], Version { kind, hash: [name; 32] })).into());
        baseline.write(file.path()).unwrap();
        let mut written = std::fs::read(file.path()).unwrap();
        assert!(written.starts_with(&recorded));
        written[10] ^= 1;
        std::fs::write(file.path(), written).unwrap();
        assert!(Baseline::read(file.path()).is_err());
    }
}
