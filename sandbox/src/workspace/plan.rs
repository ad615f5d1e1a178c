//! Holds the guest's changes against the host's folder as it is now.

use std::io;

use rustix::fs::{FileType, Stat};

use super::baseline::{Baseline, Kind, Version};
use super::bases::Bases;
use super::fetch::{Blob, Fetched};
use super::folder::{Folder, Found, Node};
use super::merge::merge;
use super::{Changes, as_path, failure, git, join};
use crate::base::Result;

pub struct Plan<'a> {
    pub folder: Folder,
    pub fetched: &'a Fetched,
    /// In the order of their paths.
    pub steps: Vec<Step<'a>>,
}

pub struct Step<'a> {
    pub path: &'a [u8],
    /// The host's file or symlink.
    pub old: Option<(Stat, Version)>,
    pub new: Option<&'a Blob>,
    pub verdict: Verdict,
    /// What is written in place of the guest's file.
    pub merged: Option<(Version, Vec<u8>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pending,
    /// The host has made the same change.
    Settled,
    Conflict,
    /// A conflict that no patch can express: something of the host's is in the way that is no file.
    Blocked,
    /// The guest has only a pointer of Git LFS, which must not replace the host's real file.
    OnlyPointer,
}

impl<'a> Plan<'a> {
    pub fn new(folder: Folder, baseline: &Baseline, fetched: &'a Fetched) -> Result<Self> {
        let mut plan = Self { folder, fetched, steps: Vec::new() };
        for (path, new) in &fetched.files {
            let step = plan.step(path, baseline.0.get(path).copied(), new.as_ref());
            plan.steps.push(step.map_err(failure("read", path))?);
        }
        Ok(plan)
    }

    fn step(&self, path: &'a [u8], base: Option<Version>, new: Option<&'a Blob>) -> io::Result<Step<'a>> {
        let (old, is_clear) = match self.folder.find(path)? {
            Found::Nothing => (None, true),
            Found::Obstacle(obstacle) => (None, self.is_removed(obstacle)),
            Found::Node(_, Node::Folder(folder)) => (None, self.is_emptied(&folder, path)?),
            Found::Node(stat, node) => match node.contents(&stat) {
                Some((kind, contents)) => (Some((stat, Version::of(kind, contents)?)), true),
                None => (None, false),
            },
        };
        let verdict = match old.map(|(_, version)| version) {
            host if host == new.map(|blob| blob.version) => Verdict::Settled,
            _ if !is_clear => Verdict::Blocked,
            Some(_) if self.would_lose_contents(path, new)? => Verdict::OnlyPointer,
            host if host == base => Verdict::Pending,
            _ => Verdict::Conflict,
        };
        Ok(Step { path, old, new, verdict, merged: None })
    }

    fn would_lose_contents(&self, path: &[u8], new: Option<&Blob>) -> io::Result<bool> {
        if new.and_then(|blob| self.fetched.lfs_pointer(blob)).is_none() {
            return Ok(false);
        }
        let Found::Node(stat, Node::File(file)) = self.folder.find(path)? else { return Ok(false) };
        Ok(git::lfs_pointer(file, stat.st_size.unsigned_abs()).is_none())
    }

    /// Settles the conflicts between text files whose changes do not overlap.
    pub fn merge(&mut self, bases: &Bases, baseline: &Baseline) -> io::Result<()> {
        for index in 0..self.steps.len() {
            let step = &self.steps[index];
            let (Some((_, ours)), Some(theirs), Some(&base)) = (step.old, step.new, baseline.0.get(step.path)) else {
                continue;
            };
            let kinds = [base.kind, ours.kind, theirs.version.kind];
            if step.verdict != Verdict::Conflict || kinds.contains(&Kind::Symlink) {
                continue;
            }
            let Some((our_text, their_text)) = self.change(step).texts()? else { continue };
            let Some(text) = bases.text(base).and_then(|base| merge(&base, &our_text, &their_text)) else { continue };
            let kind = if ours.kind == base.kind { theirs.version.kind } else { ours.kind };
            let version = Version::of(kind, text.as_slice())?;
            self.steps[index].verdict = if version == ours { Verdict::Settled } else { Verdict::Pending };
            self.steps[index].merged = Some((version, text));
        }
        Ok(())
    }

    /// Whether the guest removed it. If the host has changed it, that is a conflict of its own.
    fn is_removed(&self, path: &[u8]) -> bool {
        matches!(self.fetched.files.get(path), Some(None))
    }

    /// Whether only folders will be left in `folder`.
    fn is_emptied(&self, folder: &Folder, at: &[u8]) -> io::Result<bool> {
        for name in folder.names()? {
            let (path, Some(stat)) = (join(at, &name), folder.stat(&name)?) else { continue };
            let goes = match FileType::from_raw_mode(stat.st_mode) {
                _ if git::is_reserved(&name) || path.len() > super::MAX_PATH => false,
                FileType::Directory => self.is_emptied(&folder.descend(&name, false)?, &path)?,
                _ => self.is_removed(&path),
            };
            if !goes {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn changes(&self) -> Changes {
        let mut changes = Changes::default();
        for step in &self.steps {
            let list = match step.verdict {
                Verdict::Settled => continue,
                Verdict::Conflict | Verdict::Blocked | Verdict::OnlyPointer => &mut changes.conflicts,
                Verdict::Pending if step.old.is_none() => &mut changes.added,
                Verdict::Pending if step.new.is_none() => &mut changes.removed,
                Verdict::Pending => &mut changes.changed,
            };
            list.push(as_path(step.path).into());
            changes.merged.extend(step.merged.as_ref().map(|_| as_path(step.path).into()));
        }
        changes
    }
}
