//! Decides where everything that is still in the tree goes.

use std::collections::VecDeque;

use super::spool::Move;
use super::{BLOCK, INODE_SIZE, SLOT, directory, narrow};
use crate::tree::{Content, NodeId, ROOT, Tree};

/// How many blocks of inodes may still be filled up. More would pack tighter, and scatter a folder's inodes.
const OPEN_BLOCKS: usize = 8;

pub struct Plan {
    /// The nodes that have a name, in the order of their inodes.
    pub order: Vec<NodeId>,
    /// One for each node of the tree.
    pub places: Vec<Place>,
    pub inode_block: u64,
    pub end_block: u64,
}

#[derive(Clone, Default)]
pub struct Place {
    /// Of the inode, in bytes from `inode_block`.
    pub offset: u64,
    pub size: u64,
    /// The first block of the contents.
    pub block: u64,
    /// How many of the last bytes follow the inode instead.
    pub tail: u16,
    pub links: u32,
    pub parent: NodeId,
}

impl Place {
    pub fn blocks(&self) -> u64 {
        (self.size - u64::from(self.tail)).div_ceil(BLOCK)
    }

    /// Into what has blocks of its own, and the tail.
    pub fn split<'a>(&self, contents: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        contents.split_at(contents.len() - usize::from(self.tail))
    }
}

impl Plan {
    /// With the files side by side.
    pub fn new(tree: &Tree) -> Self {
        Self::with(tree, None)
    }

    /// With the files where they were spooled, which is before `end`.
    pub fn in_place(tree: &Tree, end: u64) -> Self {
        Self::with(tree, Some(end))
    }

    fn with(tree: &Tree, spooled_end: Option<u64>) -> Self {
        let places = vec![Place::default(); tree.nodes.len()];
        let mut plan = Self { order: vec![ROOT], places, inode_block: 0, end_block: 1 };
        plan.count_links(tree);
        let inode_blocks = plan.place_inodes(tree);
        // Nodes were made in the order in which their contents were spooled, so no file moves towards the end.
        for (id, node) in tree.nodes.iter().enumerate() {
            match &node.content {
                Content::File(stored) if spooled_end.is_some() => plan.places[id].block = stored.position / BLOCK,
                Content::File(_) => plan.place_blocks(id),
                _ => {}
            }
        }
        plan.end_block = spooled_end.map_or(plan.end_block, |end| end / BLOCK);
        plan.inode_block = plan.end_block;
        plan.end_block += inode_blocks;
        for index in 0..plan.order.len() {
            if !matches!(tree.nodes[plan.order[index]].content, Content::File(_)) {
                plan.place_blocks(plan.order[index]);
            }
        }
        plan
    }

    /// What takes the files from where they were spooled to their places, with neighbours joined.
    pub fn moves(&self, tree: &Tree) -> Vec<Move> {
        let mut moves: Vec<Move> = Vec::new();
        for (node, place) in tree.nodes.iter().zip(&self.places).filter(|(_, place)| place.blocks() > 0) {
            let Content::File(stored) = &node.content else { continue };
            let len = place.blocks() * BLOCK;
            match moves.last_mut() {
                Some(last) if last.from + last.len == stored.position => last.len += len,
                _ => moves.push(Move { from: stored.position, to: place.block * BLOCK, len }),
            }
        }
        moves
    }

    /// Breadth first, which puts the inodes of a folder side by side.
    fn count_links(&mut self, tree: &Tree) {
        self.places[ROOT].links = 2;
        let mut next = 0;
        while let Some(&parent) = self.order.get(next) {
            next += 1;
            for (_, id) in tree.children(parent) {
                if self.places[id].links == 0 {
                    self.order.push(id);
                }
                self.places[id].links += 1;
                if let Content::Folder(_) = tree.nodes[id].content {
                    self.places[id].parent = parent;
                    self.places[id].links += 1;
                    self.places[parent].links += 1;
                }
            }
        }
    }

    /// Returns the number of blocks. Only an inode with large attributes, and then no tail, crosses a block's end.
    fn place_inodes(&mut self, tree: &Tree) -> u64 {
        // The next free byte of each open block. Programs take the inode number 0 for a deleted file.
        let (mut open, mut blocks) = (VecDeque::from([SLOT]), 1);
        for &id in &self.order {
            let (node, place) = (&tree.nodes[id], &mut self.places[id]);
            let head = INODE_SIZE + node.xattrs.len() as u64;
            let with_tail = |size| (size, if head + size % BLOCK <= BLOCK { narrow(size % BLOCK) } else { 0 });
            (place.size, place.tail) = match &node.content {
                Content::File(stored) => (stored.size, stored.tail),
                Content::Folder(_) => with_tail(directory::size(tree, id)),
                Content::Symlink(target) => with_tail(target.len() as u64),
                Content::Special(..) => (0, 0),
            };
            let len = (head + u64::from(place.tail)).next_multiple_of(SLOT);
            if let Some(free) = open.iter_mut().find(|free| **free + len <= free.next_multiple_of(BLOCK)) {
                place.offset = *free;
                *free += len;
                continue;
            }
            place.offset = blocks * BLOCK;
            blocks += len.div_ceil(BLOCK);
            if open.len() == OPEN_BLOCKS {
                open.pop_front();
            }
            open.push_back(place.offset + len);
        }
        self.order.sort_unstable_by_key(|&id| self.places[id].offset);
        blocks
    }

    fn place_blocks(&mut self, id: NodeId) {
        let place = &mut self.places[id];
        if place.blocks() > 0 {
            place.block = self.end_block;
            self.end_block += place.blocks();
        }
    }
}
