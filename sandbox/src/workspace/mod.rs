//! A folder of the host's, copied into the guest, whose changes come back only when asked for.
//!
//! `send` copies it in and notes a `baseline`. `fetch` reads the guest's tree and keeps what differs from that.
//! `plan` holds those changes against the host's `folder`, and then they become a `patch`, or `apply` writes them.
//! `git` makes the copy a repository, and `bundle` brings its commits back.
//! `update` sends only what a `survey` of a snapshot's copy calls for, and `saved` compares with such a copy.
//! Paths are bytes, relative to the folder, and made of checked names only.

mod apply;
mod baseline;
mod bases;
pub mod bundle;
mod conclude;
mod fetch;
mod folder;
pub mod git;
mod guest_copy;
mod guest_files;
mod journal;
mod merge;
mod named;
mod patch;
mod plan;
mod rules;
mod saved;
mod saved_rules;
mod send;
mod stream;
mod survey;
#[cfg(test)]
mod tests;
mod update;

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cinderbox_snapshot::Image;

use crate::agent::Transport;
use crate::base::{Context, Error, ErrorKind, Result, format_size, printable};
use crate::store::Store;
use crate::types::{Applied, Options};
pub use git::GitEnvironment;
pub use guest_copy::{GuestCopy, starting_there};
pub use named::NamedWorkspace;
pub use saved::{Comparison, SavedWorkspace};

/// Where the copy is in the guest.
pub const GUEST_PATH: &str = "/workspace";
/// These bound the host's memory.
const MAX_ENTRIES: usize = 500_000;
const MAX_PATH: usize = 2048;
const MAX_PATHS: usize = 128 << 20;
/// Reading the whole tree, or its commits, may take this many times as long as one answer.
const TIMEOUTS: u32 = 20;

/// What a sandbox changed in its workspace, and the host's folder did not have yet. The guest chose these names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// Files and symlinks that are new, relative to the workspace.
    pub added: Vec<PathBuf>,
    /// Those with other contents, another type or another executable bit.
    pub changed: Vec<PathBuf>,
    /// Those that are gone.
    pub removed: Vec<PathBuf>,
    /// Files that changed on both sides, differently. They are in none of the other lists.
    pub conflicts: Vec<PathBuf>,
    /// Those among the changed files in which both sides' changes were merged.
    pub merged: Vec<PathBuf>,
}

/// How much a sandbox has changed one file, against the host's as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileStat {
    /// Relative to the workspace. The guest may have chosen it.
    pub path: PathBuf,
    /// How many lines are added and how many removed, unless the file is binary.
    pub lines: Option<(usize, usize)>,
    /// Whether it has changed on the host too.
    pub is_conflict: bool,
}

pub struct Workspace {
    store: Store,
    /// Absolute, and free of symlinks.
    root: PathBuf,
    /// The size of the guest's disk, which the files may not exceed together.
    room: u64,
    /// Where else to look for the guest's git: folders, each followed by a colon.
    search_path: Vec<u8>,
    /// Folders that an update has kept although the host's rules do not ignore them. They never come back.
    self_ignored: Vec<Vec<u8>>,
}

impl Workspace {
    pub fn new(store: &Store, root: &Path, room: u64) -> Self {
        Self { store: store.clone(), root: root.into(), room, search_path: Vec::new(), self_ignored: Vec::new() }
    }

    /// Has the guest's git found where the sandbox's commands find it: on their `own` PATH, or on the image's.
    pub fn with_search_path(mut self, own: Option<&[u8]>, image: &Image) -> Self {
        let of_image = image.env.iter().filter_map(|variable| variable.as_bytes().strip_prefix(b"PATH="));
        self.search_path = own.into_iter().chain(of_image).flat_map(|path| [path, b":"].concat()).collect();
        self
    }
}

/// The folder that `options` grant, as a [`Workspace`] needs it.
pub fn granted(store: &Store, options: &Options) -> Result<Option<PathBuf>> {
    if options.update_workspace && options.grants.workspace.is_none() {
        return Err(Error::invalid("there is no folder to update the workspace from", "add --workspace DIR"));
    } else if options.update_workspace && options.snapshot.is_none() {
        let remedy = "add --from SNAP, or leave out --update-workspace";
        return Err(Error::invalid("only a snapshot has a workspace to update", remedy));
    }
    options.grants.workspace.as_deref().map(|path| resolve(store, path)).transpose()
}

fn resolve(store: &Store, path: &Path) -> Result<PathBuf> {
    let root = path.canonicalize().on("open the workspace", path)?;
    let problem = if !root.is_dir() {
        "is not a folder"
    } else if root.iter().any(|name| git::is_reserved(name.as_bytes())) {
        "is part of a .git folder"
    } else if store.root().canonicalize().is_ok_and(|store| root.starts_with(store)) {
        "is part of cinderbox's store"
    } else {
        return Ok(root);
    };
    Err(Error::invalid(format!("the workspace {} {problem}", path.display()), "give --workspace your project's folder"))
}

/// For fuzzers: a diff and an apply, as if the guest behind `transport` had just been sent `root`.
pub fn rehearse(
    transport: Arc<dyn Transport>,
    store: &Store,
    root: &Path,
    room: u64,
    patch: &mut dyn Write,
) -> Result<Changes> {
    let workspace = Workspace::new(store, &resolve(store, root)?, room);
    let explain = |symptom| transport.explain(&symptom);
    let mut baseline =
        workspace.write_tree(&mut std::io::sink(), &explain, &GitEnvironment::default(), None, None)?.baseline;
    let fetched = workspace.fetch(transport, &baseline)?;
    workspace.diff(&fetched, &baseline, patch)?;
    workspace.apply(&fetched, &mut baseline, &mut Applied::default())
}

/// Counts a tree against the limits, which are the same in both directions.
pub struct Allowance {
    room: u64,
    bytes: u64,
    entries: usize,
    paths: usize,
}

impl Allowance {
    fn new(room: u64) -> Self {
        Self { room, bytes: 0, entries: 0, paths: 0 }
    }

    fn entry(&mut self, path: &[u8]) -> Result<()> {
        (self.entries, self.paths) = (self.entries + 1, self.paths + path.len());
        let problem = if self.entries > MAX_ENTRIES || self.paths > MAX_PATHS {
            format!("has more than {MAX_ENTRIES} files and folders, or 128M of paths")
        } else if path.len() > MAX_PATH || path.split(|&byte| byte == b'/').count() > folder::MAX_DEPTH {
            format!("has a path of over {MAX_PATH} bytes or {} names: {}", folder::MAX_DEPTH, show(path))
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Limit, format!("the workspace {problem}"), "list some of it in .cinderboxignore"))
    }

    fn contents(&mut self, path: &[u8], len: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(len);
        if self.bytes <= self.room {
            return Ok(());
        }
        let room = format_size(self.room);
        let message = format!("with {}, the workspace is larger than the sandbox's disk of {room}", show(path));
        Err(Error::new(ErrorKind::Limit, message, "list large files in .cinderboxignore, or give a larger --disk"))
    }
}

impl Changes {
    /// Names the first few conflicts, if there are any.
    pub fn describe_conflicts(&self) -> Option<String> {
        const LISTED: usize = 20;
        let names = self.conflicts.iter().take(LISTED).map(|path| show(path.as_os_str().as_bytes()));
        let more = (self.conflicts.len() > LISTED).then(|| format!("and {} more", self.conflicts.len() - LISTED));
        let list = names.chain(more).collect::<Vec<_>>().join(", ");
        (!list.is_empty()).then(|| format!("conflict: both the host and the sandbox changed {list}"))
    }
}

fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.into() } else { [folder, b"/", name].concat() }
}

/// The folder and the name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|&byte| byte == b'/').map_or((&[], path), |slash| (&path[..slash], &path[slash + 1..]))
}

/// `path` for a message.
fn show(path: &[u8]) -> String {
    printable(cinderbox_protocol::tree::abridge(as_path(path)).as_bytes())
}

fn failure<E: Into<std::io::Error>>(action: &str, path: &[u8]) -> impl FnOnce(E) -> Error {
    move |error| Error::io(format_args!("{action} {} in the workspace", show(path)), &error.into())
}
