//! Applies layers to a tree in memory, while the contents of their files go straight to the output.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::FileType;

use crate::entry::{Entry, Kind, Status};
use crate::erofs::{self, Spool};
use crate::limits::{Budget, MAX_PATH, exceeded};
use crate::tree::{self, Content, Node, Tree};
use crate::{Error, Limits, Result, folder, layer};

/// For a file that is read back, which is then held in memory.
const MAX_READ: u64 = 4 << 20;

/// Turns layers into an uncompressed EROFS image. After an error, the output is of no use.
pub struct Builder {
    pub(crate) tree: Tree,
    pub(crate) spool: Spool,
    budget: Budget,
}

impl Builder {
    /// `output` is an empty file, open for reading and writing.
    pub fn new(output: File) -> Self {
        Self::with_limits(output, Limits::default())
    }

    pub fn with_limits(output: File, limits: Limits) -> Self {
        Self { tree: Tree::new(), spool: Spool::new(output), budget: Budget::new(limits) }
    }

    /// Adds an uncompressed tar stream above the layers so far. What follows the archive's end may be left unread.
    pub fn add_layer(&mut self, tar: &mut dyn Read) -> Result<()> {
        self.tree.start_layer();
        let mut reader = layer::Reader::new(tar);
        while let Some(entry) = reader.next_entry(&mut self.budget)? {
            self.add(&entry, &mut reader).map_err(|error| error.at(&entry.path))?;
        }
        Ok(())
    }

    /// Adds a folder of the host as one layer, and follows no symbolic link inside it.
    pub fn add_folder(&mut self, root: &Path) -> Result<()> {
        self.tree.start_layer();
        let output = self.spool.identity()?;
        folder::walk(root, output, &mut |entry, data| self.add(entry, data))
    }

    /// Adds all that is in an image which a builder has made. It is no more trusted than a layer.
    pub fn add_image(&mut self, image: &File) -> Result<()> {
        self.tree.start_layer();
        erofs::walk(image, &mut |entry, data| self.add(entry, data).map_err(|error| error.at(&entry.path)))
    }

    /// Makes the output an image of the layers so far and of what `extend` adds, until the next change. It moves no
    /// contents, so it is quick. The additions are then forgotten, and `finish` leaves no trace of them.
    pub fn preview<E: From<Error>>(
        &mut self,
        extend: impl FnOnce(&mut Self) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let before = (self.tree.clone(), self.budget.clone());
        extend(self)?;
        erofs::preview(&self.tree, &mut self.spool)?;
        (self.tree, self.budget) = before;
        Ok(())
    }

    /// Completes the image. It is the caller who syncs the file.
    pub fn finish(self) -> Result<()> {
        erofs::finish(self.tree, self.spool)
    }

    /// Like `mkdir -p`, but where a file or a loop of links is in the way, nothing happens.
    pub fn make_folder(&mut self, path: &[u8]) -> Result<()> {
        let path = tree::split(path)?;
        self.tree.make_folder(&path, &mut self.budget)
    }

    /// The regular file that `path` leads to in the layers so far.
    pub(crate) fn read_file(&mut self, path: &[u8]) -> Result<Option<(Status, Vec<u8>)>> {
        let node = self.tree.find(&tree::split(path)?)?.map(|id| &self.tree.nodes[id]);
        let Some(Node { status, content: Content::File(stored), .. }) = node else { return Ok(None) };
        if stored.size > MAX_READ {
            return Err(exceeded(format!("it is larger than {} MiB", MAX_READ >> 20)));
        }
        Ok(Some((*status, self.spool.load(stored)?)))
    }

    pub(crate) fn add(&mut self, entry: &Entry, data: &mut dyn Read) -> Result<()> {
        let path = tree::split(&entry.path)?;
        let xattrs = erofs::encode_xattrs(entry)?;
        let mut held = path.last().map_or(0, |name| name.len()) + xattrs.len();
        match &entry.kind {
            Kind::File { size } => self.budget.spend_bytes(*size)?,
            Kind::Symlink { target } => held += target.len(),
            _ => {}
        }
        self.budget.spend_file(held)?;
        if tree::is_whiteout(&path) {
            return self.tree.white_out(&path);
        }
        let content = match &entry.kind {
            Kind::HardLink { target } => return self.tree.link(&path, target, &mut self.budget),
            Kind::File { size } => Content::File(self.spool.store(data, *size, xattrs.len())?),
            Kind::Folder => Content::Folder(Default::default()),
            Kind::Symlink { target } => symlink(target)?,
            Kind::CharacterDevice { major, minor } => device(FileType::CharacterDevice, *major, *minor)?,
            Kind::BlockDevice { major, minor } => device(FileType::BlockDevice, *major, *minor)?,
            Kind::Fifo => Content::Special(FileType::Fifo, 0),
        };
        let mut status = entry.status;
        if let Content::Symlink(_) = content {
            status.permissions = 0o777;
        }
        self.tree.insert(&path, Node { status, xattrs, content }, &mut self.budget)
    }
}

fn symlink(target: &[u8]) -> Result<Content> {
    if target.len() > MAX_PATH {
        return Err(exceeded(format!("its target is longer than {MAX_PATH} bytes")));
    }
    if target.is_empty() || target.contains(&0) {
        return Err(Error::malformed("its target is empty or has a zero byte"));
    }
    Ok(Content::Symlink(target.into()))
}

fn device(file_type: FileType, major: u32, minor: u32) -> Result<Content> {
    if major >= 1 << 12 || minor >= 1 << 20 {
        return Err(Error::malformed(format!("Linux has no device number {major}:{minor}")));
    }
    // The kernel's `new_encode_dev`.
    Ok(Content::Special(file_type, minor & 0xff | major << 8 | (minor & !0xff) << 12))
}
