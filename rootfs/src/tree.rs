//! The image's files in memory, and the rules by which a layer changes them. No path here ever reaches the host.

use std::collections::BTreeMap;
use std::mem;

use rustix::fs::FileType;

use crate::entry::Status;
use crate::erofs::Stored;
use crate::error::quoted;
use crate::limits::{Budget, MAX_DEPTH, MAX_NAME, MAX_PATH, exceeded};
use crate::{Error, Result};

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const SET_GID: u16 = 0o2000;

#[derive(Clone)]
pub struct Tree {
    /// A node that has lost its last name stays here, out of reach of the root.
    pub nodes: Vec<Node>,
    layer: u32,
}

#[derive(Clone)]
pub struct Node {
    pub status: Status,
    /// As EROFS stores them.
    pub xattrs: Box<[u8]>,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    File(Stored),
    Folder(Folder),
    Symlink(Box<[u8]>),
    /// With its device number.
    Special(FileType, u32),
}

#[derive(Clone, Default)]
pub struct Folder {
    children: BTreeMap<Box<[u8]>, Child>,
    /// Nothing below is older than this layer, so repeated markers need not search again.
    cleared_in: u32,
    /// The last layer that had an entry for the folder itself.
    described_in: u32,
}

#[derive(Clone, Copy)]
struct Child {
    node: NodeId,
    /// The last layer that wrote this name or one below it. A whiteout spares what its own layer wrote.
    layer: u32,
}

/// The names in `path`, from the root. `..` is resolved as text, and stops at the root.
pub fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    if path.len() > MAX_PATH {
        return Err(exceeded(format!("a path is longer than {MAX_PATH} bytes")));
    }
    if path.contains(&0) {
        return Err(Error::malformed("a path has a zero byte"));
    }
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names)
}

pub fn is_whiteout(path: &[&[u8]]) -> bool {
    path.last().is_some_and(|name| name.starts_with(WHITEOUT))
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![implied_folder(Status::default())], layer: 0 }
    }

    pub fn start_layer(&mut self) {
        self.layer += 1;
    }

    /// Replaces what has that path. Only a folder over a folder keeps what is inside.
    pub fn insert(&mut self, path: &[&[u8]], node: Node, budget: &mut Budget) -> Result<()> {
        let is_folder = matches!(node.content, Content::Folder(_));
        let id = match path.split_last() {
            None if is_folder => ROOT,
            None => return Err(root_is_no_folder()),
            Some((name, parents)) => {
                let parent = self.make_parents(parents, name, budget)?;
                let kept = self.child(parent, name).filter(|&old| is_folder && self.folder(old).is_some());
                let id = kept.unwrap_or(self.nodes.len());
                self.name(parent, name, id);
                id
            }
        };
        match self.nodes.get_mut(id) {
            Some(old) => (old.status, old.xattrs) = (node.status, node.xattrs),
            None => self.nodes.push(node),
        }
        if let Content::Folder(folder) = &mut self.nodes[id].content {
            folder.described_in = self.layer;
        }
        Ok(())
    }

    /// Adds the folders that `path` lacks, and replaces nothing.
    pub fn make_folder(&mut self, path: &[&[u8]], budget: &mut Budget) -> Result<()> {
        let is_free = |step: &(&[u8], Option<NodeId>)| step.1.is_none_or(|id| self.folder(id).is_some());
        if self.resolve(path).is_ok_and(|steps| steps.iter().all(is_free)) {
            self.make_parents(path, b"", budget)?;
        }
        Ok(())
    }

    /// Gives a further name to what is at `target` now.
    pub fn link(&mut self, path: &[&[u8]], target: &[u8], budget: &mut Budget) -> Result<()> {
        let found = match split(target)?.split_last() {
            Some((name, parents)) => self.find(parents)?.and_then(|parent| self.child(parent, name)),
            None => Some(ROOT),
        };
        let bad_target = |what| Error::malformed(format!("it is a hard link to {}, which {what}", quoted(target)));
        let id = found.ok_or_else(|| bad_target("does not exist"))?;
        if self.folder(id).is_some() {
            return Err(bad_target("is a folder"));
        }
        let (name, parents) = path.split_last().ok_or_else(root_is_no_folder)?;
        let parent = self.make_parents(parents, name, budget)?;
        self.name(parent, name, id);
        Ok(())
    }

    /// Applies a whiteout or an opaque marker to the layers below this one.
    pub fn white_out(&mut self, path: &[&[u8]]) -> Result<()> {
        let (&marker, parents) = path.split_last().expect("a whiteout has a name");
        let name = &marker[WHITEOUT.len()..];
        if matches!(name, b"" | b"." | b"..") {
            return Err(Error::malformed("it is a whiteout that names no file"));
        }
        let Some(parent) = self.find(parents)? else { return Ok(()) };
        let layer = self.layer;
        let Content::Folder(folder) = &mut self.nodes[parent].content else { return Ok(()) };
        match folder.children.get(name).copied() {
            _ if marker == OPAQUE => self.clear(parent),
            Some(child) if child.layer == layer => {
                self.forget_status(parent, child.node);
                self.clear(child.node);
            }
            _ => drop(folder.children.remove(name)),
        }
        Ok(())
    }

    /// The names in a folder, in byte order. A character device 0:0 is left out: overlayfs takes it for a whiteout.
    pub fn children(&self, id: NodeId) -> impl Iterator<Item = (&[u8], NodeId)> {
        let all = self.folder(id).into_iter().flat_map(|folder| &folder.children);
        all.map(|(name, child)| (&**name, child.node))
            .filter(|&(_, id)| !matches!(self.nodes[id].content, Content::Special(FileType::CharacterDevice, 0)))
    }

    /// Removes everything below `top` that this layer did not write.
    fn clear(&mut self, top: NodeId) {
        let mut pending = vec![top];
        while let Some(id) = pending.pop() {
            if let Content::Folder(folder) = &mut self.nodes[id].content
                && mem::replace(&mut folder.cleared_in, self.layer) != self.layer
            {
                folder.children.retain(|_, child| child.layer == self.layer);
                let first = pending.len();
                pending.extend(folder.children.values().map(|child| child.node));
                pending[first..].iter().for_each(|&child| self.forget_status(id, child));
            }
        }
    }

    /// A hidden folder that this layer only implies becomes what it would be had the marker come first.
    fn forget_status(&mut self, parent: NodeId, id: NodeId) {
        if self.folder(id).is_some_and(|folder| folder.described_in != self.layer) {
            let implied = implied_folder(self.nodes[parent].status);
            (self.nodes[id].status, self.nodes[id].xattrs) = (implied.status, implied.xattrs);
        }
    }

    pub fn find(&self, path: &[&[u8]]) -> Result<Option<NodeId>> {
        Ok(self.resolve(path)?.last().map_or(Some(ROOT), |step| step.1))
    }

    /// Follows symbolic links as if the image's root were the machine's. Each step is a name, and its node if any.
    fn resolve<'a>(&'a self, path: &[&'a [u8]]) -> Result<Vec<(&'a [u8], Option<NodeId>)>> {
        let mut steps: Vec<(&[u8], Option<NodeId>)> = Vec::with_capacity(path.len());
        let mut pending: Vec<&[u8]> = path.iter().rev().copied().collect();
        let mut followed_bytes = 0;
        while let Some(name) = pending.pop() {
            match name {
                b"" | b"." => continue,
                b".." => {
                    steps.pop();
                    continue;
                }
                _ => {}
            }
            let id = steps.last().map_or(Some(ROOT), |step| step.1).and_then(|parent| self.child(parent, name));
            let Some(Content::Symlink(target)) = id.map(|id| &self.nodes[id].content) else {
                steps.push((name, id));
                continue;
            };
            // Bytes rather than links, which bounds the work as well.
            followed_bytes += target.len();
            if followed_bytes > MAX_PATH {
                return Err(Error::malformed("its path leads through a loop or too long a chain of symbolic links"));
            }
            if target.starts_with(b"/") {
                steps.clear();
            }
            pending.extend(target.rsplit(|&byte| byte == b'/'));
        }
        Ok(steps)
    }

    /// Returns the folder that is to hold `last`, and marks the way there as written by this layer.
    fn make_parents(&mut self, parents: &[&[u8]], last: &[u8], budget: &mut Budget) -> Result<NodeId> {
        let steps: Vec<_> = self.resolve(parents)?.into_iter().map(|(name, id)| (name.to_vec(), id)).collect();
        if steps.len() >= MAX_DEPTH {
            return Err(exceeded(format!("its path is more than {MAX_DEPTH} names deep")));
        }
        if last.len() > MAX_NAME || steps.iter().any(|(name, _)| name.len() > MAX_NAME) {
            return Err(exceeded(format!("a name in its path is longer than {MAX_NAME} bytes")));
        }
        let mut parent = ROOT;
        for (name, found) in steps {
            // A lower layer's file gives way, as the entry that removes or replaces it may be yet to come.
            let is_own = || self.folder(parent).is_some_and(|folder| folder.children[&*name].layer == self.layer);
            let found = found.filter(|&id| self.folder(id).is_some() || is_own());
            let id = found.unwrap_or(self.nodes.len());
            if found.is_none() {
                budget.spend_file(name.len())?;
                self.nodes.push(implied_folder(self.nodes[parent].status));
            } else if self.folder(id).is_none() {
                return Err(Error::malformed(format!("{} in its path is not a folder", quoted(&name))));
            }
            self.name(parent, &name, id);
            parent = id;
        }
        Ok(parent)
    }

    fn name(&mut self, parent: NodeId, name: &[u8], node: NodeId) {
        let Content::Folder(folder) = &mut self.nodes[parent].content else { unreachable!("parents are folders") };
        let child = Child { node, layer: self.layer };
        match folder.children.get_mut(name) {
            Some(old) => *old = child,
            None => drop(folder.children.insert(name.into(), child)),
        }
    }

    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.folder(parent)?.children.get(name)?.node)
    }

    fn folder(&self, id: NodeId) -> Option<&Folder> {
        match &self.nodes[id].content {
            Content::Folder(folder) => Some(folder),
            _ => None,
        }
    }
}

/// What root's `mkdir` would make, but at time zero, so that the image does not depend on the clock.
fn implied_folder(parent: Status) -> Node {
    let inherited = parent.permissions & SET_GID;
    let gid = if inherited == 0 { 0 } else { parent.gid };
    let status = Status { permissions: 0o755 | inherited, gid, ..Status::default() };
    Node { status, xattrs: Box::default(), content: Content::Folder(Folder::default()) }
}

fn root_is_no_folder() -> Error {
    Error::malformed("the root has to be a folder")
}
