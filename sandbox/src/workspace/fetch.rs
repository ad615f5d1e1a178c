//! Reads the guest's tree, which may be hostile, and keeps the files that differ from the baseline.
//!
//! Their contents go into one file that has no name, so nothing that the guest names is created here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use cinderbox_protocol::Bytes;
use cinderbox_protocol::tree::Entry;

use super::baseline::{Baseline, Version};
use super::rules::{Reach, Rules};
use super::stream::{Begun, Form, Stream};
use super::{Workspace, git, split};
use crate::agent::Transport;
use crate::base::{Context, Error, ErrorKind, Result};

/// Each costs a command in the guest.
const MAX_REPOSITORIES: usize = 1024;

/// How the guest's copy differs from the baseline.
pub struct Fetched {
    /// `None` for a file that is gone.
    pub files: BTreeMap<Vec<u8>, Option<Blob>>,
    /// All that the guest has, changed or not.
    pub present: BTreeSet<Vec<u8>>,
    /// The folders that have a `.git` in the guest.
    pub repositories: BTreeSet<Vec<u8>>,
    pub uses_sha256: bool,
    spool: File,
}

/// A file's contents or a symlink's target, in the spool.
#[derive(Clone, Copy)]
pub struct Blob {
    pub version: Version,
    pub mode: u32,
    pub len: u64,
    offset: u64,
}

impl Fetched {
    pub fn read(&self, blob: &Blob) -> impl Read {
        Spooled(&self.spool, blob.offset).take(blob.len)
    }

    pub fn has_all_repositories(&self) -> Result<()> {
        if self.repositories.len() <= MAX_REPOSITORIES {
            return Ok(());
        }
        let message = format!("the workspace has more than {MAX_REPOSITORIES} repositories");
        Err(Error::new(ErrorKind::Limit, message, "list some of them in .cinderboxignore"))
    }

    pub fn lfs_pointer(&self, blob: &Blob) -> Option<[u8; 32]> {
        git::lfs_pointer(self.read(blob), blob.len)
    }
}

struct Spooled<'a>(&'a File, u64);

impl Read for Spooled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|len| self.1 += *len as u64)
    }
}

impl Workspace {
    pub fn fetch(&self, transport: Arc<dyn Transport>, baseline: &Baseline) -> Result<Fetched> {
        self.read_copy(&transport, |stream| self.read_tree(stream, &mut Rules::new(self)?, baseline))
    }

    pub(super) fn read_tree(&self, mut stream: Stream<'_>, rules: &mut Rules, baseline: &Baseline) -> Result<Fetched> {
        let fetched = Fetched {
            files: BTreeMap::new(),
            present: BTreeSet::new(),
            repositories: BTreeSet::new(),
            uses_sha256: rules.uses_sha256(),
            spool: self.store.scratch_file()?,
        };
        stream.enter_top()?;
        let mut reader = Reader { stream, rules, baseline, files_seen: BTreeSet::new(), fetched, spooled: 0 };
        reader.entries(b"")?;
        let gone = baseline.0.keys().filter(|path| !reader.files_seen.contains(path.as_slice()));
        reader.fetched.files.extend(gone.map(|path| (path.clone(), None)));
        Ok(reader.fetched)
    }
}

struct Reader<'a, 'b> {
    stream: Stream<'b>,
    rules: &'a mut Rules,
    baseline: &'a Baseline,
    /// Those of the baseline.
    files_seen: BTreeSet<&'a [u8]>,
    fetched: Fetched,
    spooled: u64,
}

impl Reader<'_, '_> {
    fn entries(&mut self, at: &[u8]) -> Result<()> {
        while let Some(Begun { path, form }) = self.stream.next_in(at)? {
            let is_folder = match form {
                Form::Special => continue,
                Form::File(..) => false,
                Form::Folder => true,
            };
            if split(&path).1 == b".git" && self.fetched.repositories.len() <= MAX_REPOSITORIES {
                self.fetched.repositories.insert(at.into());
            }
            // What went in comes back, even if it has been ignored since.
            let went_in =
                if is_folder { self.baseline.has_files_in(&path) } else { self.baseline.0.contains_key(&path) };
            let reach = self.rules.judge(&path, is_folder);
            if reach == Reach::Nothing && !went_in {
                self.stream.discard(&form)?;
                continue;
            }
            self.stream.allowance.entry(&path)?;
            if !self.fetched.present.insert(path.clone()) {
                return Err(self.stream.malformed("one name twice"));
            }
            if let Form::File(entry, target) = form {
                self.file(path, &entry, target.as_ref())?;
            } else {
                self.rules.enter(&path, reach)?;
                self.entries(&path)?;
                self.rules.leave();
            }
        }
        Ok(())
    }

    fn file(&mut self, path: Vec<u8>, entry: &Entry, target: Option<&Bytes>) -> Result<()> {
        let offset = self.spooled;
        let version = self.stream.contents(&path, entry, target, &mut |piece| {
            self.fetched.spool.write_all_at(piece, self.spooled).to("store the workspace's changes")?;
            self.spooled += piece.len() as u64;
            Ok(())
        })?;
        let before = self.baseline.0.get_key_value(&path);
        self.files_seen.extend(before.map(|(path, _)| path.as_slice()));
        let blob = Blob { version, mode: entry.mode & 0o777, offset, len: self.spooled - offset };
        // A checkout without Git LFS leaves a pointer to the very file that was there.
        let is_same = |before: &Version| *before == version || self.fetched.lfs_pointer(&blob) == Some(before.hash);
        if before.is_some_and(|(_, before)| is_same(before)) {
            self.spooled = offset;
        } else {
            self.fetched.files.insert(path, Some(blob));
        }
        Ok(())
    }
}
