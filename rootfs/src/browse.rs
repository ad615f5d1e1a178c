//! Reads the layers so far back, as one tree.

use std::io::Read;

use rustix::fs::FileType;

use crate::entry::{Entry, Kind};
use crate::tree::{self, Content, NodeId, ROOT};
use crate::{Builder, Result, erofs};

impl Builder {
    /// What has that path, and a number that all its hard links share. No symbolic link is followed.
    pub fn entry(&self, path: &[u8]) -> Option<(Entry, usize)> {
        let id = self.node(path)?;
        let node = &self.tree.nodes[id];
        let kind = match &node.content {
            Content::File(stored) => Kind::File { size: stored.size },
            Content::Folder(_) => Kind::Folder,
            Content::Symlink(target) => Kind::Symlink { target: target.to_vec() },
            Content::Special(FileType::CharacterDevice, 0) => return None,
            Content::Special(file_type, device) => erofs::special(*file_type, *device)?,
        };
        Some((Entry { path: path.into(), kind, status: node.status, xattrs: erofs::decode_xattrs(&node.xattrs)? }, id))
    }

    /// Those in a folder, in order.
    pub fn names(&self, path: &[u8]) -> Vec<Vec<u8>> {
        self.node(path).into_iter().flat_map(|id| self.tree.children(id)).map(|(name, _)| name.into()).collect()
    }

    /// Those of a regular file. Anything else has none.
    pub fn contents(&mut self, path: &[u8]) -> Result<Box<dyn Read + '_>> {
        Ok(match self.node(path).map(|id| &self.tree.nodes[id].content) {
            Some(Content::File(stored)) => Box::new(self.spool.open(stored)?),
            _ => Box::new(std::io::empty()),
        })
    }

    fn node(&self, path: &[u8]) -> Option<NodeId> {
        tree::split(path).ok()?.into_iter().try_fold(ROOT, |parent, name| self.tree.child(parent, name))
    }
}
