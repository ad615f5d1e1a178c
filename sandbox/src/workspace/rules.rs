//! Which paths belong to a workspace. Only the host's files have a say, in both directions.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::io::Errno;

use super::git::{self, Repository};
use super::{Workspace, as_path, split};
use crate::base::{Context, Result, text_file};

/// Follows a walk, with the rules of each folder that it is in.
pub struct Rules {
    root: PathBuf,
    /// The store, and the repository wherever `.git` leads.
    barred: Vec<PathBuf>,
    tracked: BTreeSet<Vec<u8>>,
    levels: Vec<Level>,
    /// Whether `.cinderboxignore` has kept out something that git's history holds too.
    hid_tracked: bool,
    pub repository: Option<Repository>,
}

struct Level {
    git: Gitignore,
    own: Gitignore,
    reach: Reach,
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
        let within = root.strip_prefix(top).unwrap_or(root);
        let tracked = repository.iter().flat_map(Repository::tracked);
        let tracked =
            tracked.filter_map(|it| Some(as_path(&it).strip_prefix(within).ok()?.as_os_str().as_bytes().into()));
        let of_git = repository.iter().flat_map(|it| [it.own.clone(), it.common.clone()]);
        let mut folders: Vec<_> = root.ancestors().take_while(|folder| folder.starts_with(top)).collect();
        folders.reverse();
        Ok(Self {
            root: root.clone(),
            barred: of_git.chain(store.root().canonicalize()).collect(),
            tracked: tracked.collect(),
            levels: folders.into_iter().map(|folder| Level::read(folder, Reach::All)).collect::<Result<_>>()?,
            hid_tracked: false,
            repository,
        })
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
                self.hid_tracked |= self.is_tracked(path, is_folder);
                Reach::Nothing
            }
            Some(false) => Reach::All,
            None if around == Reach::All && self.ignores(|it| &it.git, path, is_folder) != Some(true) => Reach::All,
            None if self.is_tracked(path, is_folder) => Reach::Tracked,
            None => Reach::Nothing,
        }
    }

    /// Whether `.git` goes in. Ask after the walk.
    pub fn shares_history(&self) -> bool {
        !self.ignores(|level| &level.own, b".git", true).unwrap_or(self.hid_tracked)
    }

    pub fn enter(&mut self, path: &[u8], reach: Reach) -> Result<()> {
        self.levels.push(Level::read(&self.root.join(as_path(path)), reach)?);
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

impl Level {
    fn read(folder: &Path, reach: Reach) -> Result<Self> {
        let exclude = Repository::at(folder).map(|repository| repository.common.join("info/exclude"));
        let git = patterns(folder, exclude.into_iter().chain([folder.join(".gitignore")]))?;
        Ok(Self { git, own: patterns(folder, [folder.join(".cinderboxignore")])?, reach })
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
