//! The ignore files and git's indexes of a workspace in a snapshot. They come from a guest, so they stay in memory.

use std::collections::{HashMap, HashSet};

use super::git::index;
use super::guest_files::GuestFiles;
use super::{MAX_PATHS, as_path, join, show, split};
use crate::base::{Error, ErrorKind, Result};

const NAMES: [&[u8]; 3] = [b".git", b".gitignore", b".cinderboxignore"];
/// For all ignore files and repositories' settings together.
const MAX_TEXT: usize = 4 << 20;
/// For all indexes and their paths together.
const MAX_INDEXES: usize = 2 * MAX_PATHS;
/// What a path takes in memory besides its bytes.
const PATH_COST: usize = 64;

pub struct SavedRules {
    /// Until the snapshot's tree has been read. Folders that it lacks have no rules.
    guest: Option<GuestFiles>,
    folders: HashMap<Vec<u8>, IgnoreFiles>,
    listing: Option<Listing>,
    text_left: usize,
    indexes_left: usize,
    /// Whether the top repository does.
    pub uses_sha256: bool,
}

/// Where the rules are in the subtree that is being walked. One listing is far quicker than a look into each folder.
struct Listing {
    top: Vec<u8>,
    with_rules: HashSet<Vec<u8>>,
}

/// The texts of one folder's.
#[derive(Default)]
pub struct IgnoreFiles {
    pub git: Vec<Vec<u8>>,
    pub own: Vec<Vec<u8>>,
}

impl SavedRules {
    pub fn new(guest: GuestFiles) -> Self {
        let folders = HashMap::new();
        Self {
            guest: Some(guest),
            folders,
            listing: None,
            text_left: MAX_TEXT,
            indexes_left: MAX_INDEXES,
            uses_sha256: false,
        }
    }

    pub fn release_guest(&mut self) {
        self.guest = None;
    }

    pub fn of(&self, folder: &[u8]) -> Option<&IgnoreFiles> {
        self.folders.get(folder)
    }

    /// Reads the rules of `folder`, and returns the paths that a repository there tracks.
    pub fn read(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(guest) = &self.guest else { return Ok(Vec::new()) };
        let is_listed = |listing: &Listing| as_path(folder).starts_with(as_path(&listing.top));
        // A listing of the top would have all that is ignored.
        if !folder.is_empty() && !self.listing.as_ref().is_some_and(is_listed) {
            self.listing = guest.list(folder, u32::MAX)?.map(|paths| {
                let rules = paths.iter().map(|path| split(path)).filter(|(_, name)| NAMES.contains(name));
                Listing { top: folder.into(), with_rules: rules.map(|(folder, _)| folder.to_vec()).collect() }
            });
        }
        if self.listing.as_ref().is_some_and(|listing| !listing.with_rules.contains(folder)) {
            return Ok(Vec::new());
        }
        let mut text = |name: &[u8]| read_within(guest, &join(folder, name), &mut self.text_left);
        let (mut files, mut tracked) = (IgnoreFiles::default(), Vec::new());
        if let Some(in_git) = guest.list(&join(folder, b".git"), 1)? {
            files.git.extend(text(b".git/info/exclude")?);
            let mut config = text(b".git/config")?.unwrap_or_default().to_ascii_lowercase();
            config.retain(|byte| !b" \t\r\"".contains(byte));
            let uses_sha256 = config.split(|byte| *byte == b'\n').any(|line| line == b"objectformat=sha256");
            self.uses_sha256 |= uses_sha256 && folder.is_empty();
            let is_index = |name: &[u8]| name == b"index" || name.starts_with(b"sharedindex.");
            for file in in_git.iter().filter(|path| is_index(split(path).1)) {
                let index = read_within(guest, file, &mut self.indexes_left)?.unwrap_or_default();
                for path in index::paths(&index, if uses_sha256 { 32 } else { 20 }) {
                    charge(&mut self.indexes_left, folder.len() + path.len() + PATH_COST, file)?;
                    tracked.push(join(folder, &path));
                }
            }
        }
        files.git.extend(text(b".gitignore")?);
        files.own.extend(text(b".cinderboxignore")?);
        if !files.git.is_empty() || !files.own.is_empty() {
            self.folders.insert(folder.into(), files);
        }
        Ok(tracked)
    }
}

fn read_within(guest: &GuestFiles, path: &[u8], left: &mut usize) -> Result<Option<Vec<u8>>> {
    let contents = guest.read(path, *left)?;
    charge(left, contents.as_ref().map_or(0, Vec::len), path).map(|()| contents)
}

fn charge(left: &mut usize, cost: usize, path: &[u8]) -> Result<()> {
    *left = left.checked_sub(cost).ok_or_else(|| {
        let message = format!("with {}, its ignore files or git's indexes are too large", show(path));
        Error::new(ErrorKind::Limit, message, "run `git diff` in the sandbox instead")
    })?;
    Ok(())
}
