//! A folder's contents. Each block has fixed-size records and then their names, sorted for the kernel's binary search.

use rustix::fs::FileType;

use super::plan::Plan;
use super::{BLOCK, SLOT, inode, narrow};
use crate::tree::{NodeId, Tree};

pub const RECORD_SIZE: usize = 12;

type Item<'a> = (&'a [u8], NodeId);

pub fn size(tree: &Tree, id: NodeId) -> u64 {
    let items = items(tree, id, id);
    blocks(&items).fold(0, |size: u64, block| size.next_multiple_of(BLOCK) + block.iter().map(cost).sum::<u64>())
}

pub fn encode(tree: &Tree, plan: &Plan, id: NodeId) -> Vec<u8> {
    let mut bytes = Vec::new();
    for block in blocks(&items(tree, id, plan.places[id].parent)) {
        bytes.resize(bytes.len().next_multiple_of(narrow(BLOCK)), 0);
        let mut name_offset = block.len() * RECORD_SIZE;
        for &(name, id) in block {
            bytes.extend((plan.places[id].offset / SLOT).to_le_bytes());
            bytes.extend(narrow::<u16>(name_offset).to_le_bytes());
            bytes.extend([type_code(inode::file_type(&tree.nodes[id])), 0]);
            name_offset += name.len();
        }
        block.iter().for_each(|(name, _)| bytes.extend_from_slice(name));
    }
    bytes
}

fn items(tree: &Tree, id: NodeId, parent: NodeId) -> Vec<Item<'_>> {
    let mut items: Vec<Item> = tree.children(id).collect();
    // These are not always the first: `-` sorts before them.
    for item in [(&b"."[..], id), (b"..", parent)] {
        items.insert(items.partition_point(|other| other.0 < item.0), item);
    }
    items
}

fn blocks<'a>(mut items: &'a [Item<'a>]) -> impl Iterator<Item = &'a [Item<'a>]> {
    std::iter::from_fn(move || {
        let mut used = 0;
        let fitting = items.iter().take_while(|item| {
            used += cost(item);
            used <= BLOCK
        });
        let count = fitting.count();
        items.split_off(..count).filter(|block| !block.is_empty())
    })
}

fn cost(item: &Item) -> u64 {
    (RECORD_SIZE + item.0.len()) as u64
}

fn type_code(file_type: FileType) -> u8 {
    match file_type {
        FileType::Unknown => 0,
        FileType::RegularFile => 1,
        FileType::Directory => 2,
        FileType::CharacterDevice => 3,
        FileType::BlockDevice => 4,
        FileType::Fifo => 5,
        FileType::Socket => 6,
        FileType::Symlink => 7,
    }
}
