//! Inodes, always in the extended form: the compact one has no time of its own.

use rustix::fs::FileType;

use super::plan::Place;
use super::{INODE_SIZE, narrow, xattr};
use crate::tree::{Content, Node};

pub const EXTENDED: u16 = 1;
pub const WITH_TAIL: u16 = 2 << 1;

pub fn encode(node: &Node, place: &Place, index: usize) -> Vec<u8> {
    let status = &node.status;
    let address = match node.content {
        Content::Special(_, device) => device,
        _ => narrow(place.block),
    };
    let mut bytes = Vec::with_capacity(narrow(INODE_SIZE));
    bytes.extend(if place.tail == 0 { EXTENDED } else { EXTENDED | WITH_TAIL }.to_le_bytes());
    bytes.extend(xattr::count(&node.xattrs).to_le_bytes());
    bytes.extend((narrow::<u16>(file_type(node).as_raw_mode()) | status.permissions).to_le_bytes());
    bytes.extend([0; 2]);
    bytes.extend(place.size.to_le_bytes());
    bytes.extend(address.to_le_bytes());
    bytes.extend(narrow::<u32>(index + 1).to_le_bytes());
    bytes.extend(status.uid.to_le_bytes());
    bytes.extend(status.gid.to_le_bytes());
    bytes.extend(status.seconds.to_le_bytes());
    bytes.extend(status.nanoseconds.to_le_bytes());
    bytes.extend(place.links.to_le_bytes());
    bytes.extend([0; 16]);
    bytes
}

pub fn file_type(node: &Node) -> FileType {
    match node.content {
        Content::File(_) => FileType::RegularFile,
        Content::Folder(_) => FileType::Directory,
        Content::Symlink(_) => FileType::Symlink,
        Content::Special(file_type, _) => file_type,
    }
}
