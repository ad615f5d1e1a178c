//! The host's folder. Every call names one entry of an open folder and follows no symlink, so no path leads outside.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::iter::successors;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, FlockOperation, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::baseline::Kind;
use super::split;
use crate::base::{Context, Error, Result};

/// Each level of a walk holds a descriptor.
pub const MAX_DEPTH: usize = 256;

pub struct Folder(pub OwnedFd);

pub enum Node {
    File(File),
    Symlink(Vec<u8>),
    Folder(Folder),
    Special,
}

/// What a path leads to.
pub enum Found<'a> {
    Nothing,
    /// This beginning of it is no folder.
    Obstacle(&'a [u8]),
    Node(Stat, Node),
}

impl Folder {
    /// `path` had no symlinks when it was granted, and must have none now.
    pub fn open(path: &Path) -> Result<Self> {
        if path.canonicalize().on("open the workspace", path)? != path {
            let message = format!("the workspace {} has been replaced by a symlink", path.display());
            return Err(Error::invalid(message, "move the folder back"));
        }
        open_folder(rustix::fs::CWD, path).on("open the workspace", path)
    }

    /// Makes applies to one folder take turns, where its file system has such locks.
    pub fn lock(&self) {
        while rustix::fs::flock(&self.0, FlockOperation::LockExclusive) == Err(Errno::INTR) {}
    }

    /// Makes what was written or removed at `paths` survive a loss of power.
    pub fn sync(&self, paths: &[&[u8]]) -> io::Result<()> {
        /// For more, to sync the whole file system at once is quicker.
        const FEW: usize = 64;
        if paths.len() > FEW {
            return Ok(rustix::fs::syncfs(&self.0)?);
        }
        let folders =
            paths.iter().flat_map(|path| successors(Some(*path), |path| (!path.is_empty()).then(|| split(path).0)));
        for path in folders.collect::<BTreeSet<_>>() {
            let synced = match self.find(if path.is_empty() { b"." } else { path })? {
                Found::Node(_, Node::File(file)) => rustix::fs::fsync(file),
                Found::Node(_, Node::Folder(folder)) => rustix::fs::fsync(folder.0),
                _ => Ok(()),
            };
            // Some file systems cannot sync a folder.
            synced.or_else(|errno| if errno == Errno::INVAL { Ok(()) } else { Err(errno) })?;
        }
        Ok(())
    }

    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let names = Dir::read_from(&self.0)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| name != b"." && name != b"..");
        names.sort();
        Ok(names)
    }

    pub fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match rustix::fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    /// Opens the entry that `stat` described. Merely to open a special file could block, or set off a device.
    pub fn node(&self, name: &[u8], stat: Stat) -> io::Result<(Stat, Node)> {
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => (stat, Node::Folder(open_folder(&self.0, name)?)),
            FileType::Symlink => (stat, Node::Symlink(rustix::fs::readlinkat(&self.0, name, Vec::new())?.into_bytes())),
            FileType::RegularFile => {
                let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let fd = rustix::fs::openat(&self.0, name, flags, Mode::empty())?;
                // It may have been replaced meanwhile.
                let stat = rustix::fs::fstat(&fd)?;
                let is_file = FileType::from_raw_mode(stat.st_mode).is_file();
                (stat, if is_file { Node::File(fd.into()) } else { Node::Special })
            }
            _ => (stat, Node::Special),
        })
    }

    pub fn find<'a>(&self, path: &'a [u8]) -> io::Result<Found<'a>> {
        let mut inner = None;
        for (slash, _) in path.iter().enumerate().filter(|(_, byte)| **byte == b'/') {
            match open_folder(&inner.as_ref().unwrap_or(self).0, split(&path[..slash]).1) {
                Err(Errno::NOENT) => return Ok(Found::Nothing),
                Err(Errno::NOTDIR | Errno::LOOP) => return Ok(Found::Obstacle(&path[..slash])),
                other => inner = Some(other?),
            }
        }
        let (parent, name) = (inner.as_ref().unwrap_or(self), split(path).1);
        let Some(stat) = parent.stat(name)? else { return Ok(Found::Nothing) };
        parent.node(name, stat).map(|(stat, node)| Found::Node(stat, node))
    }

    /// Opens the folder at `path`. With `create`, it makes what is missing.
    pub fn descend(&self, path: &[u8], create: bool) -> io::Result<Self> {
        let mut folder = Self(self.0.try_clone()?);
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            folder = match open_folder(&folder.0, name) {
                Err(Errno::NOENT) if create => {
                    rustix::fs::mkdirat(&folder.0, name, Mode::from(0o777))?;
                    open_folder(&folder.0, name)?
                }
                other => other?,
            };
        }
        Ok(folder)
    }
}

impl Node {
    /// Of a file or a symlink.
    pub fn contents(self, stat: &Stat) -> Option<(Kind, Box<dyn Read>)> {
        match self {
            Self::File(file) => Some((Kind::of_file(stat.st_mode), Box::new(file))),
            Self::Symlink(target) => Some((Kind::Symlink, Box::new(io::Cursor::new(target)))),
            Self::Folder(_) | Self::Special => None,
        }
    }
}

fn open_folder(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<Folder> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty()).map(Folder)
}
