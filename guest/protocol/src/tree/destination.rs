//! Where a tree goes, by the rules of `cp`. This is the only place where the receiver resolves a path, and the path
//! is the user's own.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::{Context, Item, Result, as_path, refusal};

pub struct Destination<'a> {
    /// A folder to copy into, or else the path that the copy is to have. Its parent must exist.
    pub path: &'a Path,
    /// What the copy is called if `path` is a folder. Without a name, the source's entries go straight into it.
    pub name: Option<&'a [u8]>,
    pub trust: Trust,
}

/// How far the receiver trusts the sender.
#[derive(Clone, Copy)]
pub enum Trust {
    /// All mode bits are kept, and what is created belongs to this owner.
    Full { uid: Uid, gid: Gid },
    /// Set-id bits are dropped, and the copy may take at most `limit` bytes of disk. A destination that is itself a
    /// symlink is followed only if it ends with a slash, for an earlier copy may have planted it.
    None { limit: u64 },
}

/// The name under which `source` goes into a folder. It has none if it ends with `.` or `..`, or is the root.
pub fn name_of(source: &Path) -> Option<&[u8]> {
    let name = source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|part| !part.is_empty());
    name.filter(|name| is_name(name))
}

/// Whether `name` can only mean an entry of the folder in which it is looked up.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

/// The place of the outermost entry.
pub(super) struct Place {
    pub folder: OwnedFd,
    /// `None` if the entry is merged into `folder`.
    pub name: Option<Vec<u8>>,
    pub path: PathBuf,
}

impl Destination<'_> {
    pub(super) fn resolve(&self, outermost: &Item) -> Result<Place> {
        let is_symlink = matches!(outermost, Item::Symlink(..));
        let followed = match self.trust {
            Trust::Full { .. } if !is_symlink || self.path.is_dir() => self.path.canonicalize().ok(),
            _ => None,
        };
        let path = followed.as_deref().unwrap_or(self.path);
        let errno = match open_folder(path, OFlags::NOFOLLOW) {
            Ok(folder) => {
                let path = self.name.map_or(path.into(), |name| path.join(as_path(name)));
                return Ok(Place { folder, name: self.name.map(Vec::from), path });
            }
            Err(errno) => errno,
        };
        if path.is_symlink() && !is_symlink {
            return refusal("write to", path, "it is a symlink; name its target, or add a slash if that is a folder");
        }
        let may_create = match path.as_os_str().as_bytes().ends_with(b"/") {
            true => errno == Errno::NOENT && matches!(outermost, Item::Folder(_)),
            false => errno == Errno::NOENT || errno == Errno::NOTDIR,
        };
        let (Some(parent), Some(name), true) = (path.parent(), name_of(path), may_create) else {
            return Err(errno).or_cannot("copy into", path);
        };
        let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
        let folder = open_folder(parent, OFlags::empty()).or_cannot("copy into", parent)?;
        Ok(Place { folder, name: Some(name.into()), path: path.into() })
    }
}

fn open_folder(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC | flags, Mode::empty())
}
