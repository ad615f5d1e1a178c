//! Files that a step reads: the context's or an image's. A path starts at the top, and has no slash at either end.

use std::io::{Read, Write};

use cinderbox_protocol::layer::{self, Header, Type, WHITEOUT};
use cinderbox_rootfs::{Builder, Entry, Kind, Status, split_path};

use crate::base::{Error, Result, one_line};

/// As Linux has it.
const MAX_LINKS: usize = 40;

#[derive(Clone)]
pub struct Item {
    pub entry: Entry,
    /// All the names of one file share this.
    pub identity: (u64, u64),
}

/// No method follows a symbolic link, so paths come from [`resolve`] or from `names`.
pub trait Tree {
    fn item(&mut self, path: &[u8]) -> Result<Option<Item>>;
    /// In order. Some may have no item.
    fn names(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>>;
    fn open(&mut self, file: &[u8]) -> Result<Box<dyn Read + '_>>;

    /// What to do about a source that is not there.
    fn remedy_for_missing(&self, _path: &[u8]) -> &'static str {
        "check the path, which starts at the root of that stage or image"
    }
}

impl Tree for Builder {
    fn item(&mut self, path: &[u8]) -> Result<Option<Item>> {
        Ok(self.entry(path).map(|(entry, node)| Item { entry, identity: (0, node as u64) }))
    }

    fn names(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(Builder::names(self, folder))
    }

    fn open(&mut self, file: &[u8]) -> Result<Box<dyn Read + '_>> {
        Ok(self.contents(file)?)
    }
}

/// Where `path` leads, as if the tree's top were the root: no link and no `..` leaves it. That need not exist.
pub fn resolve(tree: &mut dyn Tree, path: &[u8]) -> Result<Vec<u8>> {
    let reversed = |path: &[u8]| path.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
    let (mut resolved, mut pending, mut links) = (Vec::new(), reversed(path), 0);
    while let Some(name) = pending.pop() {
        match &name[..] {
            b"" | b"." => {}
            b".." => resolved.truncate(split_last(&resolved).0.len()),
            _ => match tree.item(&join(&resolved, &name))?.map(|item| item.entry.kind) {
                Some(Kind::Symlink { .. }) if links == MAX_LINKS => {
                    return Err(Error::invalid(format!("{} is a loop of links", shown(path)), "check where they lead"));
                }
                Some(Kind::Symlink { target }) => {
                    links += 1;
                    if target.starts_with(b"/") {
                        resolved.clear();
                    }
                    pending.extend(reversed(&target));
                }
                _ => resolved = join(&resolved, &name),
            },
        }
    }
    Ok(resolved)
}

pub fn kind(tree: &mut dyn Tree, path: &[u8]) -> Result<Option<Kind>> {
    Ok(tree.item(path)?.map(|item| item.entry.kind))
}

pub type Visit<'a> = dyn FnMut(&[u8], Item, &mut dyn Read) -> Result<()> + 'a;

/// Visits `top` and all below it, each folder first, with their paths from `top`.
pub fn walk(tree: &mut dyn Tree, top: &[u8], visit: &mut Visit) -> Result<()> {
    let mut pending = vec![Vec::new()];
    while let Some(below) = pending.pop() {
        let path = join(top, &below);
        let Some(item) = tree.item(&path)? else { continue };
        if item.entry.kind == Kind::Folder {
            pending.extend(tree.names(&path)?.iter().rev().map(|name| join(&below, name)));
        }
        match item.entry.kind {
            Kind::File { .. } => visit(&below, item, &mut tree.open(&path)?)?,
            _ => visit(&below, item, &mut std::io::empty())?,
        }
    }
    Ok(())
}

/// Adds an entry to a layer.
pub fn write(
    layer: &mut dyn Write,
    Entry { path, kind, status, xattrs }: Entry,
    contents: &mut dyn Read,
) -> Result<()> {
    if split_last(&path).1.starts_with(WHITEOUT) {
        let message = format!("an image cannot hold /{}, whose name marks a removal", shown(&path));
        return Err(Error::invalid(message, "rename it, or leave it out"));
    }
    let (kind, size) = match &kind {
        Kind::File { size } => (Type::File, *size),
        Kind::Folder => (Type::Folder, 0),
        Kind::Symlink { target } => (Type::Symlink(target), 0),
        Kind::HardLink { target } => (Type::HardLink(target), 0),
        Kind::CharacterDevice { major, minor } => (Type::CharacterDevice(*major, *minor), 0),
        Kind::BlockDevice { major, minor } => (Type::BlockDevice(*major, *minor), 0),
        Kind::Fifo => (Type::Fifo, 0),
    };
    let (Status { permissions, uid, gid, seconds, .. }, xattrs) = (status, xattrs.into_iter().collect());
    let header =
        Header { path: &path, kind, permissions: permissions.into(), uid, gid, seconds, xattrs, size, parts: None };
    layer::write(layer, &header, contents).map_err(|error| Error::io(format_args!("write /{}", shown(&path)), &error))
}

/// Makes `folder` the root of an archive's entry, and of its hard link. No `..` leaves it.
pub fn move_into(folder: &[u8], entry: &mut Entry) -> Result<()> {
    let inside = |path: &[u8]| split_path(path).map(|names| join(folder, &names.join(&b'/')));
    entry.path = inside(&entry.path)?;
    if let Kind::HardLink { target } = &mut entry.kind {
        *target = inside(target)?;
    }
    Ok(())
}

/// An entry that the build itself makes, now.
pub fn new_entry(path: Vec<u8>, kind: Kind, permissions: u16, (uid, gid): (u32, u32)) -> Entry {
    let seconds = crate::base::now().as_secs().cast_signed();
    Entry { path, kind, status: Status { permissions, uid, gid, seconds, nanoseconds: 0 }, xattrs: Default::default() }
}

pub fn join(folder: &[u8], below: &[u8]) -> Vec<u8> {
    let separator: &[u8] = if folder.is_empty() || below.is_empty() { b"" } else { b"/" };
    [folder, separator, below].concat()
}

/// Its folder and its name.
pub fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

pub fn shown(path: &[u8]) -> String {
    one_line(&String::from_utf8_lossy(path))
}
