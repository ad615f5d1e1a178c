//! Which paths belong to a workspace. Only the host's files have a say, in both directions.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::io::Errno;

use super::git::{self, Repository};
use super::{Workspace, as_path, join, split};
use crate::base::{Context, Result, text_file};

/// Follows a walk, with the rules of each folder that it is in.
pub struct Rules {
    root: PathBuf,
    /// The store, and the repository wherever `.git` leads.
    barred: Vec<PathBuf>,
    tracked: BTreeSet<Vec<u8>>,
    levels: Vec<Level>,
    /// What `.cinderboxignore` has kept out, although git's history holds it too.
    hidden: Vec<Vec<u8>>,
    /// That of the root, which may begin above it.
    pub repository: Option<Repository>,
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
    pub fn new(Workspace { store, root, .. }: &Workspace) -> Result<Self> {
        let found = root.ancestors().find_map(|top| Some((top, Repository::at(top)?)));
        let (top, repository) = found.map_or((root.as_path(), None), |(top, repository)| (top, Some(repository)));
        let mut folders: Vec<_> = root.ancestors().take_while(|folder| folder.starts_with(top)).collect();
        folders.reverse();
        let mut rules = Self {
            root: root.clone(),
            barred: store.root().canonicalize().into_iter().collect(),
            tracked: BTreeSet::new(),
            levels: Vec::new(),
            hidden: Vec::new(),
            repository,
        };
        folders.into_iter().try_for_each(|folder| rules.push_level(folder, Reach::All))?;
        Ok(rules)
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
        let git = patterns(folder, exclude.into_iter().chain([folder.join(".gitignore")]))?;
        self.levels.push(Level { git, own: patterns(folder, [folder.join(".cinderboxignore")])?, reach, repository });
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
        self.push_level(&self.root.join(as_path(path)), reach)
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
fn patterns(folder: &Path, files: impl IntoIterator<Item = PathBuf>) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(folder);
    for file in files {
        let text = match file.metadata().map(|about| about.is_file()).map_err(|error| Errno::from_io_error(&error)) {
            Ok(false) | Err(Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => continue,
            _ => text_file::read(&file)?,
        };
        // A byte of another encoding matches any one byte.
        for line in String::from_utf8_lossy(&text).replace('\u{fffd}', "?").lines() {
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
