//! Writes and reads uncompressed EROFS, as Linux's `fs/erofs/erofs_fs.h` defines it. In blocks of 4 KiB, an image has:
//!
//! 1. the superblock;
//! 2. the contents of files, in the order of the layers;
//! 3. the inodes, folder by folder, each followed by its extended attributes and by a short last block, its *tail*;
//! 4. the blocks of large folders and long link targets.

mod directory;
mod inode;
mod plan;
mod read;
mod spool;
mod xattr;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

pub use read::{special, walk};
pub use spool::{Spool, Stored};
pub use xattr::{decode as decode_xattrs, encode as encode_xattrs};

use self::plan::Plan;
use crate::Result;
use crate::limits::exceeded;
use crate::tree::{Content, ROOT, Tree};

const BLOCK: u64 = 4096;
const INODE_SIZE: u64 = 64;
/// An inode's number is its offset in these units.
const SLOT: u64 = 32;
const SUPERBLOCK: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;

pub fn finish(tree: Tree, mut spool: Spool) -> Result<()> {
    let plan = Plan::new(&tree);
    // Closing the gaps overwrites the spooled tails, so the metadata is written first, behind everything else.
    let metadata = spool.position();
    write_metadata(&tree, &plan, &mut spool)?;
    let mut moves = plan.moves(&tree);
    moves.push(spool::Move { from: metadata, to: plan.inode_block * BLOCK, len: spool.position() - metadata });
    spool.finish(&moves, &superblock(&plan), plan.end_block * BLOCK)
}

/// Makes the spool a valid image as it is, with all its gaps.
pub fn preview(tree: &Tree, spool: &mut Spool) -> Result<()> {
    let plan = Plan::in_place(tree, spool.position());
    write_metadata(tree, &plan, spool)?;
    spool.publish(&superblock(&plan))
}

fn write_metadata(tree: &Tree, plan: &Plan, spool: &mut Spool) -> Result<()> {
    if u32::try_from(plan.end_block).is_err() {
        return Err(exceeded("the image is larger than the 16 TiB that EROFS can address"));
    }
    let start = spool.position();
    let listing = |id| directory::encode(tree, plan, id);
    for (index, &id) in plan.order.iter().enumerate() {
        let (node, place) = (&tree.nodes[id], &plan.places[id]);
        spool.pad_to(start + place.offset)?;
        spool.append(&inode::encode(node, place, index))?;
        spool.append(&node.xattrs)?;
        match &node.content {
            _ if place.tail == 0 => {}
            Content::File(stored) => spool.append_tail(stored)?,
            Content::Folder(_) => spool.append(place.split(&listing(id)).1)?,
            Content::Symlink(target) => spool.append(place.split(target).1)?,
            Content::Special(..) => {}
        }
    }
    for &id in &plan.order {
        let place = &plan.places[id];
        let blocks = match &tree.nodes[id].content {
            Content::Folder(_) if place.blocks() > 0 => listing(id),
            Content::Symlink(target) if place.blocks() > 0 => target.to_vec(),
            _ => continue,
        };
        spool.pad_to(start + (place.block - plan.inode_block) * BLOCK)?;
        spool.append(place.split(&blocks).0)?;
    }
    spool.pad_to(start + (plan.end_block - plan.inode_block) * BLOCK)
}

fn superblock(plan: &Plan) -> Vec<u8> {
    /// An inode's time is that of the last change to its contents.
    const FEATURE_MTIME: u32 = 2;
    let mut block = vec![0; SUPERBLOCK];
    block.extend(MAGIC.to_le_bytes());
    block.extend([0; 4]); // No checksum: the store keeps one of the whole image.
    block.extend(FEATURE_MTIME.to_le_bytes());
    block.extend([narrow(BLOCK.ilog2()), 0u8]);
    block.extend(narrow::<u16>(plan.places[ROOT].offset / SLOT).to_le_bytes());
    block.extend((plan.order.len() as u64).to_le_bytes());
    block.extend([0; 12]); // The time of the build.
    block.extend(narrow::<u32>(plan.end_block).to_le_bytes());
    block.extend(narrow::<u32>(plan.inode_block).to_le_bytes());
    block
}

/// A file from `position` on.
struct Range<'a> {
    file: &'a File,
    position: u64,
}

impl Read for Range<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.position).inspect(|len| self.position += *len as u64)
    }
}

/// For a value that the limits or the layout keep in range.
fn narrow<T>(value: impl TryInto<T>) -> T {
    value.try_into().ok().expect("the value fits its field")
}
