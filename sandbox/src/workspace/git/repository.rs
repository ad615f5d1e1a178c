//! Where a checkout's repository is, and whether the checkout may have it.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::{index, read};
use crate::base::path_from_bytes;
use crate::store::entries;

#[derive(Clone)]
pub struct Repository {
    /// Where the working tree begins.
    pub top: PathBuf,
    /// Holds HEAD and the index.
    pub own: PathBuf,
    /// Holds the rest. It is another folder only for a linked worktree.
    pub common: PathBuf,
}

impl Repository {
    /// The repository that the folder `top` names. A stranger's folder can name any: see [`Self::belongs_to_checkout`].
    pub fn at(top: &Path) -> Option<Self> {
        let git = top.join(".git");
        let own = if git.is_dir() { git.canonicalize().ok()? } else { follow(top, ".git", b"gitdir:")? };
        let common = follow(&own, "commondir", b"").unwrap_or_else(|| own.clone());
        Some(Self { top: top.into(), own, common })
    }

    /// Whether it lies in its checkout, or else points back to it. Only its owner can make it do that.
    pub fn belongs_to_checkout(&self) -> bool {
        let Self { top, own, common } = self;
        let has_it_as_worktree = || {
            let named = read(&own.join("gitdir")).map(|text| own.join(path_from_bytes(text.trim_ascii_end())));
            named.and_then(|named| named.parent()?.canonicalize().ok()).is_some_and(|named| named == *top)
        };
        // This is how a submodule's does.
        let has_it_as_working_tree = || {
            let named = Config::local(self).get("core.worktree").map(|path| own.join(path_from_bytes(path)));
            named.and_then(|named| named.canonicalize().ok()).is_some_and(|named| named == *top)
        };
        let owns = own.starts_with(top) || has_it_as_worktree() || has_it_as_working_tree();
        owns && (common == own || common.starts_with(top) || own.parent() == Some(&common.join("worktrees")))
    }

    pub fn uses_sha256(&self) -> bool {
        Config::local(self).get("extensions.objectformat").is_some_and(|format| format.eq_ignore_ascii_case(b"sha256"))
    }

    /// The names of the files that make up the index.
    pub fn index_files(&self) -> Vec<PathBuf> {
        let names = fs::read_dir(&self.own).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| name == "index" || name.as_bytes().starts_with(b"sharedindex.")).map(Into::into).collect()
    }

    /// The paths in the index, relative to the top.
    pub fn tracked(&self) -> Vec<Vec<u8>> {
        let hash_len = if self.uses_sha256() { 32 } else { 20 };
        let files = self.index_files().into_iter().filter_map(|name| read(&self.own.join(name)));
        files.flat_map(|file| index::paths(&file, hash_len)).collect()
    }

    /// The other stores of objects that it borrows from, as `git clone --shared` and `--reference` arrange.
    pub fn alternates(&self) -> Vec<PathBuf> {
        /// As far as git follows them.
        const DEPTH: usize = 6;
        let (mut all, mut level) = (Vec::new(), vec![self.common.join("objects")]);
        for _ in 0..DEPTH {
            let mut next = Vec::new();
            for objects in level {
                // git would follow a symlink here.
                let text = objects.join("info/alternates").canonicalize().ok().and_then(|file| read(&file));
                let lines = text.iter().flat_map(|text| text.split(|byte| *byte == b'\n'));
                for line in lines.filter(|line| !line.is_empty() && !line.starts_with(b"#")) {
                    let named = objects.join(path_from_bytes(line)).canonicalize();
                    if let Some(named) = named.ok().filter(|named| !all.contains(named)) {
                        all.push(named.clone());
                        next.push(named);
                    }
                }
            }
            level = next;
        }
        all
    }

    /// A symlink that git would follow to read objects. A repository that points back is the user's, and may have any.
    pub fn link_among_objects(&self) -> Option<PathBuf> {
        let own = self.common.starts_with(&self.top).then(|| self.common.join("objects"));
        own.into_iter().chain(self.alternates()).flat_map(object_files).find(|path| path.is_symlink())
    }

    /// What its own objects take.
    pub fn size(&self) -> u64 {
        let files = object_files(self.common.join("objects"));
        files.iter().filter_map(|path| path.symlink_metadata().ok()).map(|about| about.len()).sum()
    }

    /// Whether the object `id` is in a file of its own here, as it is after `git add`.
    pub fn has_loose(&self, id: &[u8]) -> bool {
        let (folder, name) = id.split_at(id.len().min(2));
        self.common.join("objects").join(path_from_bytes(folder)).join(path_from_bytes(name)).is_file()
    }
}

/// A store of objects, its folders, and their entries.
fn object_files(objects: PathBuf) -> Vec<PathBuf> {
    let inside = |folder: &PathBuf| entries(folder).ok().filter(|_| !folder.is_symlink()).unwrap_or_default();
    let folders = inside(&objects);
    let files: Vec<_> = folders.iter().flat_map(inside).collect();
    [vec![objects], folders, files].concat()
}

/// The folder that `file` in `from` names after `label`.
fn follow(from: &Path, file: &str, label: &[u8]) -> Option<PathBuf> {
    from.join(path_from_bytes(read(&from.join(file))?.strip_prefix(label)?.trim_ascii())).canonicalize().ok()
}
