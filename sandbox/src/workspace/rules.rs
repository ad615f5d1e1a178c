//! Which paths belong to a workspace. Only the host's files have a say, in both directions.
//! Where the host has no folder, those of the snapshot take their place.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::io::Errno;

use super::git::{self, Repository};
use super::guest_files::GuestFiles;
use super::saved_rules::{IgnoreFiles, SavedRules};
use super::{GUEST_PATH, Workspace, as_path, join, split};
use crate::base::{Context, Result, text_file};

/// Follows a walk, with the rules of each folder that it is in.
pub struct Rules {
    root: PathBuf,
    /// The store, the repository wherever `.git` leads, and the guest's folders that ignore themselves.
    barred: Vec<PathBuf>,
    tracked: BTreeSet<Vec<u8>>,
    levels: Vec<Level>,
    /// What `.cinderboxignore` has kept out, although git's history holds it too.
    hidden: Vec<Vec<u8>>,
    /// That of the root, which may begin above it.
    repository: Option<Repository>,
    /// If present, nothing is read from the host.
    saved: Option<SavedRules>,
}

struct Level {
    git: Gitignore,
    own: Gitignore,
    reach: Reach,
    /// Present if a checkout begins here.
    repository: Option<Repository>,
}

pub enum History<'a> {
    None,
    Of(&'a Repository),
    /// It holds this file, which is kept out.
    WouldReveal(&'a [u8]),
}

/// How much of a file or folder belongs to the workspace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    All,
    /// It is ignored, except for what git tracks.
    Tracked,
    Nothing,
}

impl Rules {
    pub fn new(Workspace { store, root, self_ignored, .. }: &Workspace) -> Result<Self> {
        let found = root.ancestors().find_map(|top| Some((top, Repository::at(top)?)));
        let (top, repository) = found.map_or((root.as_path(), None), |(top, repository)| (top, Some(repository)));
        let mut folders: Vec<_> = root.ancestors().take_while(|folder| folder.starts_with(top)).collect();
        folders.reverse();
        let self_ignored = self_ignored.iter().map(|path| root.join(as_path(path)));
        let mut rules = Self {
            root: root.clone(),
            barred: store.root().canonicalize().into_iter().chain(self_ignored).collect(),
            tracked: BTreeSet::new(),
            levels: Vec::new(),
            hidden: Vec::new(),
            repository,
            saved: None,
        };
        folders.into_iter().try_for_each(|folder| rules.push_level(folder, Reach::All))?;
        Ok(rules)
    }

    /// Those of the snapshot that `guest` was restored from. Walk its tree first, and then release it.
    pub fn of_snapshot(guest: GuestFiles) -> Result<Self> {
        let mut rules = Self {
            root: GUEST_PATH.into(),
            barred: Vec::new(),
            tracked: BTreeSet::new(),
            levels: Vec::new(),
            hidden: Vec::new(),
            repository: None,
            saved: Some(SavedRules::new(guest)),
        };
        rules.enter(b"", Reach::All).map(|()| rules)
    }

    pub fn release_guest(&mut self) {
        if let Some(saved) = &mut self.saved {
            saved.release_guest();
        }
    }

    pub fn uses_sha256(&self) -> bool {
        self.saved.as_ref().is_some_and(|saved| saved.uses_sha256)
            || self.repository.as_ref().is_some_and(Repository::uses_sha256)
    }

    fn push_level(&mut self, folder: &Path, reach: Reach) -> Result<()> {
        let repository = Repository::at(folder);
        if let Some(repository) = &repository {
            self.barred.extend([repository.own.clone(), repository.common.clone()]);
            let inside = |path: Vec<u8>| {
                Some(folder.join(as_path(&path)).strip_prefix(&self.root).ok()?.as_os_str().as_bytes().into())
            };
            self.tracked.extend(repository.tracked().into_iter().filter_map(inside));
        }
        let exclude = repository.as_ref().map(|repository| repository.common.join("info/exclude"));
        let git = patterns(folder, &read_all(exclude.into_iter().chain([folder.join(".gitignore")]))?)?;
        let own = patterns(folder, &read_all([folder.join(".cinderboxignore")])?)?;
        self.levels.push(Level { git, own, reach, repository });
        Ok(())
    }

    /// Whether nothing may be read from `path` or written to it, whatever the ignore files say.
    fn is_barred(&self, path: &[u8]) -> bool {
        git::is_reserved(split(path).1) || self.barred.contains(&self.root.join(as_path(path)))
    }

    /// `path` is an entry of the current folder.
    pub fn judge(&mut self, path: &[u8], is_folder: bool) -> Reach {
        let around = self.levels.last().map_or(Reach::All, |level| level.reach);
        if around == Reach::Nothing || self.is_barred(path) {
            return Reach::Nothing;
        }
        match self.ignores(|level| &level.own, path, is_folder) {
            Some(true) => {
                if self.is_tracked(path, is_folder) {
                    self.hidden.push(path.into());
                }
                Reach::Nothing
            }
            Some(false) => Reach::All,
            None if around == Reach::All && self.ignores(|it| &it.git, path, is_folder) != Some(true) => Reach::All,
            None if self.is_tracked(path, is_folder) => Reach::Tracked,
            None => Reach::Nothing,
        }
    }

    /// Whether the current folder, which is `at`, gets a `.git`. Ask after its entries.
    pub fn history(&self, at: &[u8]) -> History<'_> {
        let here =
            if at.is_empty() { &self.repository } else { self.levels.last().map_or(&None, |level| &level.repository) };
        let Some(repository) = here else { return History::None };
        let hidden = self.hidden.iter().find(|path| as_path(path).starts_with(as_path(at)));
        let hidden = hidden.or_else(|| self.hidden_in_main_checkout(repository));
        match (self.ignores(|level| &level.own, &join(at, b".git"), true), hidden) {
            (Some(true), _) => History::None,
            (None, _) if self.is_kept_out(&repository.common, true) => History::None,
            (None, Some(path)) => History::WouldReveal(path),
            (Some(false), _) | (None, None) => History::Of(repository),
        }
    }

    /// A worktree inside the folder shares its history with a checkout around it, whose walk is not over yet.
    fn hidden_in_main_checkout(&self, repository: &Repository) -> Option<&Vec<u8>> {
        let mut around = self.levels.iter().filter_map(|level| level.repository.as_ref());
        around.find(|other| other.common == repository.common && other.own != repository.own)?;
        self.tracked.iter().find(|path| self.is_kept_out(&self.root.join(as_path(path)), false))
    }

    /// Whether a `.cinderboxignore` on the way here lists the absolute `path`, or a folder above it.
    fn is_kept_out(&self, path: &Path, is_folder: bool) -> bool {
        let files = self.levels.iter().rev().map(|level| &level.own).filter(|file| path.starts_with(file.path()));
        let mut matches = files.map(|file| file.matched_path_or_any_parents(path, is_folder));
        matches.find(|found| !found.is_none()).is_some_and(|found| found.is_ignore())
    }

    pub fn enter(&mut self, path: &[u8], reach: Reach) -> Result<()> {
        let folder = self.root.join(as_path(path));
        let Some(saved) = &mut self.saved else { return self.push_level(&folder, reach) };
        self.tracked.extend(saved.read(path)?);
        let none = IgnoreFiles::default();
        let IgnoreFiles { git, own } = saved.of(path).unwrap_or(&none);
        self.levels.push(Level { git: patterns(&folder, git)?, own: patterns(&folder, own)?, reach, repository: None });
        Ok(())
    }

    pub fn leave(&mut self) {
        self.levels.pop();
    }

    /// The word of the innermost file that has one.
    fn ignores(&self, file: impl Fn(&Level) -> &Gitignore, path: &[u8], is_folder: bool) -> Option<bool> {
        let path = self.root.join(as_path(path));
        let mut matches = self.levels.iter().rev().map(|level| file(level).matched(&path, is_folder));
        matches.find(|found| !found.is_none()).map(|found| found.is_ignore())
    }

    fn is_tracked(&self, path: &[u8], is_folder: bool) -> bool {
        let prefix = [path, b"/"].concat();
        self.tracked.contains(path)
            || is_folder && self.tracked.range(prefix.clone()..).next().is_some_and(|it| it.starts_with(&prefix))
    }
}

/// A file that cannot be used is an error, for its secrets would go in otherwise.
fn read_all(files: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Vec<u8>>> {
    let mut texts = Vec::new();
    for file in files {
        match file.metadata().map(|about| about.is_file()).map_err(|error| Errno::from_io_error(&error)) {
            Ok(false) | Err(Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {}
            _ => texts.push(text_file::read(&file)?),
        }
    }
    Ok(texts)
}

fn patterns(folder: &Path, texts: &[Vec<u8>]) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(folder);
    for text in texts {
        // A byte of another encoding matches any one byte.
        for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').replace('\u{fffd}', "?").lines() {
            // As to git, a malformed pattern matches nothing.
            let _ = builder.add_line(None, &escape_braces(line));
        }
    }
    builder.build().map_err(std::io::Error::other).on("use the ignore files in", folder)
}

/// To the `ignore` crate braces hold alternatives, and to git they are ordinary.
fn escape_braces(line: &str) -> String {
    let (mut escaped, mut is_escaped) = (String::new(), false);
    for character in line.chars() {
        if matches!(character, '{' | '}') && !is_escaped {
            escaped.push('\\');
        }
        is_escaped = character == '\\' && !is_escaped;
        escaped.push(character);
    }
    escaped
}
