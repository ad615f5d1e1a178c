//! Reads an image back as a layer. It knows only the forms that the writer uses, and trusts nothing: a snapshot from
//! elsewhere brings its own image.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;

use super::directory::RECORD_SIZE;
use super::inode::{EXTENDED, WITH_TAIL};
use super::{BLOCK, INODE_SIZE, MAGIC, Range, SLOT, SUPERBLOCK, narrow, xattr};
use crate::entry::{Entry, Kind, Status, Xattrs};
use crate::limits::{MAX_DEPTH, MAX_PATH};
use crate::{Error, Result, tree};

type Add<'a> = dyn FnMut(&Entry, &mut dyn Read) -> Result<()> + 'a;

/// Passes on all that is in `image`, each folder before its contents.
pub fn walk(image: &File, add: &mut Add) -> Result<()> {
    let block: [u8; 44] = read(image, SUPERBLOCK as u64)?;
    if u32::from_le_bytes(field(&block, 0)) != MAGIC || u32::from(block[12]) != BLOCK.ilog2() {
        return Err(foreign());
    }
    let inodes = u64::from(u32::from_le_bytes(field(&block, 40))) * BLOCK;
    let root = u16::from_le_bytes(field(&block, 14)).into();
    Walk { image, inodes, add, first_names: HashMap::new() }.visit(root, Vec::new(), 0)
}

struct Walk<'a, 'b> {
    image: &'a File,
    /// Where they begin.
    inodes: u64,
    add: &'a mut Add<'b>,
    /// Of the files with several names.
    first_names: HashMap<u64, Vec<u8>>,
}

struct Inode {
    file_type: FileType,
    status: Status,
    xattrs: Xattrs,
    links: u32,
    size: u64,
    /// The first block, or a device's number.
    address: u32,
    tail: std::ops::Range<u64>,
}

impl<'a> Walk<'a, '_> {
    /// A folder that is listed twice only costs the builder's budget, and one inside itself ends at the depth's limit.
    fn visit(&mut self, number: u64, path: Vec<u8>, depth: usize) -> Result<()> {
        let inode = self.inode(number)?;
        let mut contents = self.contents(&inode);
        let kind = match inode.file_type {
            _ if depth > MAX_DEPTH => return Err(foreign()),
            _ if let Some(first) = self.first_names.get(&number) => Kind::HardLink { target: first.clone() },
            FileType::RegularFile => Kind::File { size: inode.size },
            FileType::Directory => Kind::Folder,
            FileType::Symlink if inode.size <= MAX_PATH as u64 => {
                Kind::Symlink { target: read_exactly(&mut contents, inode.size)? }
            }
            other => special(other, inode.address).ok_or_else(foreign)?,
        };
        let entry = Entry { path, kind, status: inode.status, xattrs: inode.xattrs };
        (self.add)(&entry, &mut contents)?;
        if entry.kind != Kind::Folder {
            if inode.links > 1 {
                self.first_names.entry(number).or_insert(entry.path);
            }
            return Ok(());
        }
        for start in (0..inode.size).step_by(narrow(BLOCK)) {
            let block = read_exactly(&mut contents, (inode.size - start).min(BLOCK))?;
            let mut children = listing(&block).ok_or_else(foreign)?;
            children.retain(|(name, _)| !matches!(*name, b"." | b".."));
            // Only the first block can have nothing else. So every further block spends some of the budget.
            if children.is_empty() && start > BLOCK {
                return Err(foreign());
            }
            for (name, number) in children {
                let separator: &[u8] = if entry.path.is_empty() { b"" } else { b"/" };
                self.visit(number, [&entry.path, separator, name].concat(), depth + 1)?;
            }
        }
        Ok(())
    }

    fn inode(&self, number: u64) -> Result<Inode> {
        let position = self.inodes + u64::from(u32::try_from(number).map_err(|_| foreign())?) * SLOT;
        let bytes: [u8; 64] = read(self.image, position)?;
        let (half, word) = (|at| u16::from_le_bytes(field(&bytes, at)), |at| u32::from_le_bytes(field(&bytes, at)));
        let (size, xattrs_len) = (u64::from_le_bytes(field(&bytes, 8)), xattr::size(half(2)) as u64);
        let tail_len = match half(0) {
            EXTENDED => 0,
            format if format == EXTENDED | WITH_TAIL => size % BLOCK,
            _ => return Err(foreign()),
        };
        let xattrs = read_exactly(&mut Range { file: self.image, position: position + INODE_SIZE }, xattrs_len)?;
        let (seconds, tail) = (i64::from_le_bytes(field(&bytes, 32)), position + INODE_SIZE + xattrs_len);
        Ok(Inode {
            file_type: FileType::from_raw_mode(half(4).into()),
            status: Status {
                permissions: half(4) & 0o7777,
                uid: word(24),
                gid: word(28),
                seconds,
                nanoseconds: word(40).min(999_999_999),
            },
            xattrs: xattr::decode(&xattrs).ok_or_else(foreign)?,
            links: word(44),
            size,
            address: word(16),
            tail: tail..tail + tail_len,
        })
    }

    fn contents(&self, inode: &Inode) -> impl Read + use<'a> {
        let part = |position, len| Range { file: self.image, position }.take(len);
        let tail_len = inode.tail.end - inode.tail.start;
        part(u64::from(inode.address) * BLOCK, inode.size - tail_len).chain(part(inode.tail.start, tail_len))
    }
}

/// A FIFO, or a device by the kernel's `new_decode_dev`.
pub fn special(file_type: FileType, device: u32) -> Option<Kind> {
    let (major, minor) = (device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xf_ff00);
    match file_type {
        FileType::CharacterDevice => Some(Kind::CharacterDevice { major, minor }),
        FileType::BlockDevice => Some(Kind::BlockDevice { major, minor }),
        FileType::Fifo => Some(Kind::Fifo),
        _ => None,
    }
}

/// The names in one block of a folder, with their inodes' numbers.
fn listing(block: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let name_offset = |record: &[u8; RECORD_SIZE]| usize::from(u16::from_le_bytes(field(record, 8)));
    let (records, _) = block.get(..name_offset(block.first_chunk()?))?.as_chunks();
    let ends = records.iter().skip(1).map(name_offset).chain([block.len()]);
    let item = |(record, end): (&[u8; RECORD_SIZE], usize)| {
        let name = block.get(name_offset(record)..end)?.split(|byte| *byte == 0).next()?;
        let is_plain = !name.is_empty() && !name.contains(&b'/') && !tree::is_whiteout(&[name]);
        is_plain.then(|| (name, u64::from_le_bytes(field(record, 0))))
    };
    records.iter().zip(ends).map(item).collect()
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the field is inside its record")
}

fn read<const N: usize>(image: &File, position: u64) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    image.read_exact_at(&mut bytes, position).map(|()| bytes).map_err(cannot_read)
}

fn read_exactly(from: &mut impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; narrow(len)];
    from.read_exact(&mut bytes).map(|()| bytes).map_err(cannot_read)
}

fn cannot_read(error: io::Error) -> Error {
    Error::io("read the image", &error)
}

fn foreign() -> Error {
    Error::malformed("the image is damaged, or was not made by cinderbox")
}
