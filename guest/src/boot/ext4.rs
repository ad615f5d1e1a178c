//! Formats an all-zero disk as ext4 without a journal, in at most two writes.
//!
//! Every block group but the first is flagged as uninitialized, so the kernel makes up its bitmaps on first use.
//! The field offsets are those in the kernel's `Documentation/filesystems/ext4/`.
//!
//! ```text
//! group 0   superblock | descriptors | block bitmap | inode bitmap | folders | inode table | free
//! others    block bitmap | inode bitmap | inode table | free
//! ```

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const BLOCK_SIZE: u16 = 4096;
const BLOCK: usize = BLOCK_SIZE as usize;
const BLOCKS_PER_GROUP: u16 = 8 * BLOCK_SIZE;
const DESCRIPTOR_SIZE: u16 = 32;
const INODE_SIZE: u16 = 256;
const EXTRA_INODE_SIZE: u16 = 32;
const INODES_PER_BLOCK: u16 = BLOCK_SIZE / INODE_SIZE;
/// Twice as many inodes as is usual, for trees of small files.
const BLOCKS_PER_INODE: u16 = 2;
const MIN_BLOCKS: u32 = 256;
const UUID: &[u8; 16] = b"cinderbox-upper\0";

const ROOT_INODE: u16 = 2;
const FIRST_ORDINARY_INODE: u16 = 11;
/// The root's folders, in consecutive inodes: the one that `e2fsck` expects, and the two of overlayfs.
const SUBFOLDERS: [&str; SUBFOLDER_COUNT as usize] = ["lost+found", "upper", "work"];
const SUBFOLDER_COUNT: u16 = 3;
const FOLDER_COUNT: u16 = 1 + SUBFOLDER_COUNT;
const USED_INODES: u16 = FIRST_ORDINARY_INODE - 1 + SUBFOLDER_COUNT;

/// Formats `disk`, which holds `size` zero bytes.
pub fn format(disk: &File, size: u64) -> io::Result<()> {
    let layout = Layout::new(size).ok_or_else(|| io::Error::other(format!("{size} bytes is an unsupported size")))?;
    let first = layout.group(0);
    let mut head = vec![0; (first.inode_table as usize + 1) * BLOCK];
    let at = |block: u32| block as usize * BLOCK;

    let mut free_blocks = 0;
    for (index, descriptor) in (0..layout.groups).zip(head[BLOCK..].chunks_mut(DESCRIPTOR_SIZE.into())) {
        let group = layout.group(index);
        write_descriptor(descriptor, &layout, &group);
        free_blocks += u32::from(group.blocks - group.used_blocks);
    }
    write_superblock(&mut head[1024..], &layout, free_blocks);
    write_bitmap(&mut head[at(first.block_bitmap)..], first.used_blocks, first.blocks);
    write_bitmap(&mut head[at(first.block_bitmap + 1)..], USED_INODES, layout.inodes_per_group);

    let subfolders = (FIRST_ORDINARY_INODE..).zip(SUBFOLDERS);
    let inodes = [ROOT_INODE].into_iter().chain(FIRST_ORDINARY_INODE..=USED_INODES);
    for (inode, block) in inodes.zip(first.block_bitmap + 2..) {
        let mut entries = vec![(inode, "."), (ROOT_INODE, "..")];
        let mut links = 2;
        if inode == ROOT_INODE {
            entries.extend(subfolders.clone());
            links += SUBFOLDER_COUNT;
        }
        write_folder_entries(&mut head[at(block)..], &entries);
        write_folder_inode(&mut head[at(first.inode_table) + usize::from((inode - 1) * INODE_SIZE)..], block, links);
    }
    disk.write_all_at(&head, 0)?;

    if layout.groups > 1 {
        let last = layout.group(layout.groups - 1);
        let mut bitmap = vec![0; BLOCK];
        write_bitmap(&mut bitmap, last.used_blocks, last.blocks);
        disk.write_all_at(&bitmap, at(last.block_bitmap) as u64)?;
    }
    Ok(())
}

struct Layout {
    blocks: u32,
    groups: u32,
    descriptor_blocks: u16,
    inodes_per_group: u16,
}

struct Group {
    index: u32,
    blocks: u16,
    /// The used blocks are the first ones.
    used_blocks: u16,
    /// The inode bitmap is the next block.
    block_bitmap: u32,
    inode_table: u32,
}

impl Layout {
    fn new(size: u64) -> Option<Self> {
        let mut blocks = u32::try_from(size / u64::from(BLOCK_SIZE)).ok().filter(|&blocks| blocks >= MIN_BLOCKS)?;
        let table_blocks = group_size(blocks) / BLOCKS_PER_INODE / INODES_PER_BLOCK;
        // A last group with no room beyond its own tables is left out.
        let remainder = blocks % u32::from(BLOCKS_PER_GROUP);
        if remainder <= u32::from(table_blocks + 2) {
            blocks -= remainder;
        }
        let groups = blocks.div_ceil(BLOCKS_PER_GROUP.into());
        let descriptor_blocks = u16::try_from(groups.div_ceil((BLOCK_SIZE / DESCRIPTOR_SIZE).into())).ok()?;
        Some(Self { blocks, groups, descriptor_blocks, inodes_per_group: table_blocks * INODES_PER_BLOCK })
    }

    fn group(&self, index: u32) -> Group {
        let start = index * u32::from(BLOCKS_PER_GROUP);
        let (before_bitmaps, folders) = if index == 0 { (1 + self.descriptor_blocks, FOLDER_COUNT) } else { (0, 0) };
        let before_table = before_bitmaps + 2 + folders;
        Group {
            index,
            blocks: group_size(self.blocks - start),
            used_blocks: before_table + self.inodes_per_group / INODES_PER_BLOCK,
            block_bitmap: start + u32::from(before_bitmaps),
            inode_table: start + u32::from(before_table),
        }
    }
}

fn group_size(blocks_left: u32) -> u16 {
    u16::try_from(blocks_left).unwrap_or(u16::MAX).min(BLOCKS_PER_GROUP)
}

fn write_superblock(to: &mut [u8], layout: &Layout, free_blocks: u32) {
    const EXT_ATTR: u32 = 0x8;
    const DIR_INDEX: u32 = 0x20;
    const SPARSE_SUPER2: u32 = 0x200;
    const FILETYPE: u32 = 0x2;
    const EXTENTS: u32 = 0x40;
    const SPARSE_SUPER: u32 = 0x1;
    const LARGE_FILE: u32 = 0x2;
    const HUGE_FILE: u32 = 0x8;
    const UNINIT_BG: u32 = 0x10;
    const DIR_NLINK: u32 = 0x20;
    const EXTRA_ISIZE: u32 = 0x40;

    let inodes = layout.groups * u32::from(layout.inodes_per_group);
    put32(to, 0x00, inodes);
    put32(to, 0x04, layout.blocks);
    put32(to, 0x0c, free_blocks);
    put32(to, 0x10, inodes - u32::from(USED_INODES));
    put32(to, 0x18, BLOCK_SIZE.ilog2() - 10);
    put32(to, 0x1c, BLOCK_SIZE.ilog2() - 10); // a cluster is a block
    put32(to, 0x20, BLOCKS_PER_GROUP.into());
    put32(to, 0x24, BLOCKS_PER_GROUP.into());
    put32(to, 0x28, layout.inodes_per_group.into());
    put16(to, 0x36, u16::MAX); // no check after some number of mounts
    put16(to, 0x38, 0xef53); // magic
    put16(to, 0x3a, 1); // cleanly unmounted
    put16(to, 0x3c, 1); // continue after errors
    put32(to, 0x4c, 1); // the revision with feature flags
    put32(to, 0x54, FIRST_ORDINARY_INODE.into());
    put16(to, 0x58, INODE_SIZE);
    put32(to, 0x5c, EXT_ATTR | DIR_INDEX | SPARSE_SUPER2);
    put32(to, 0x60, FILETYPE | EXTENTS);
    put32(to, 0x64, SPARSE_SUPER | LARGE_FILE | HUGE_FILE | UNINIT_BG | DIR_NLINK | EXTRA_ISIZE);
    put(to, 0x68, UUID);
    put(to, 0xfc, &[1]); // names are hashed with half MD4
    put32(to, 0x100, 0xc); // user attributes and ACLs are on
    put16(to, 0x15c, EXTRA_INODE_SIZE); // required
    put16(to, 0x15e, EXTRA_INODE_SIZE); // wanted
    put32(to, 0x160, 1); // names are hashed as signed bytes
}

fn write_descriptor(to: &mut [u8], layout: &Layout, group: &Group) {
    const INODES_UNINITIALIZED: u16 = 1;
    const BLOCKS_UNINITIALIZED: u16 = 2;
    const TABLE_ZEROED: u16 = 4;

    let (used_inodes, folders, flags) = match group.index {
        0 => (USED_INODES, FOLDER_COUNT, 0),
        // The format requires a real block bitmap in the last group.
        index if index == layout.groups - 1 => (0, 0, INODES_UNINITIALIZED),
        _ => (0, 0, INODES_UNINITIALIZED | BLOCKS_UNINITIALIZED),
    };
    put32(to, 0x00, group.block_bitmap);
    put32(to, 0x04, group.block_bitmap + 1);
    put32(to, 0x08, group.inode_table);
    put16(to, 0x0c, group.blocks - group.used_blocks);
    put16(to, 0x0e, layout.inodes_per_group - used_inodes); // free
    put16(to, 0x10, folders);
    put16(to, 0x12, flags | TABLE_ZEROED);
    put16(to, 0x1c, layout.inodes_per_group - used_inodes); // never used
    let checksum = [UUID.as_slice(), &group.index.to_le_bytes(), &to[..0x1e]].into_iter().fold(u16::MAX, crc16);
    put16(to, 0x1e, checksum);
}

/// Marks the first `used` bits, and as padding all from `len` to the end of the block.
fn write_bitmap(to: &mut [u8], used: u16, len: u16) {
    let low_bits = |count: u16| (1u8 << (count % 8)) - 1;
    let (used_bytes, len_bytes) = (usize::from(used / 8), usize::from(len / 8));
    to[..used_bytes].fill(0xff);
    to[len_bytes..BLOCK].fill(0xff);
    if len_bytes < BLOCK {
        to[len_bytes] = !low_bits(len);
    }
    to[used_bytes] |= low_bits(used);
}

fn write_folder_inode(to: &mut [u8], block: u32, links: u16) {
    put16(to, 0x00, 0o040_755);
    put32(to, 0x04, BLOCK_SIZE.into());
    put16(to, 0x1a, links);
    put32(to, 0x1c, (BLOCK_SIZE / 512).into());
    put32(to, 0x20, 0x8_0000); // uses extents
    put16(to, 0x28, 0xf30a); // the extent header's magic
    put16(to, 0x2a, 1); // extents in use
    put16(to, 0x2c, 4); // extents that fit
    put16(to, 0x38, 1); // blocks in the extent
    put32(to, 0x3c, block);
    put16(to, 0x80, EXTRA_INODE_SIZE);
}

fn write_folder_entries(to: &mut [u8], entries: &[(u16, &str)]) {
    const FOLDER_TYPE: u8 = 2;
    let mut offset = 0;
    for (index, &(inode, name)) in entries.iter().enumerate() {
        let name_len = u8::try_from(name.len()).expect("the names are short constants");
        let is_last = index == entries.len() - 1;
        let len = if is_last { BLOCK_SIZE - offset } else { 8 + u16::from(name_len).next_multiple_of(4) };
        let entry = &mut to[offset.into()..];
        put32(entry, 0, inode.into());
        put16(entry, 4, len);
        put(entry, 6, &[name_len, FOLDER_TYPE]);
        put(entry, 8, name.as_bytes());
        offset += len;
    }
}

/// CRC-16 with the polynomial 0x8005, reflected. The largest disk has 8,192 descriptors, hence the table.
fn crc16(crc: u16, bytes: &[u8]) -> u16 {
    static TABLE: [u16; 256] = {
        let mut table = [0; 256];
        let mut byte = 0;
        while byte < 256 {
            let (mut crc, mut bit) = (byte, 0);
            while bit < 8 {
                crc = (crc >> 1) ^ ((crc & 1) * 0xa001);
                bit += 1;
            }
            table[byte as usize] = crc;
            byte += 1;
        }
        table
    };
    bytes.iter().fold(crc, |crc, &byte| (crc >> 8) ^ TABLE[usize::from((crc ^ u16::from(byte)) & 0xff)])
}

fn put(to: &mut [u8], offset: usize, bytes: &[u8]) {
    to[offset..][..bytes.len()].copy_from_slice(bytes);
}

fn put16(to: &mut [u8], offset: usize, value: u16) {
    put(to, offset, &value.to_le_bytes());
}

fn put32(to: &mut [u8], offset: usize, value: u32) {
    put(to, offset, &value.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use rustix::fs::MemfdFlags;

    use super::*;

    fn formatted(mib: u64) -> io::Result<File> {
        let disk = File::from(rustix::fs::memfd_create("disk", MemfdFlags::CLOEXEC)?);
        disk.set_len(mib << 20)?;
        format(&disk, mib << 20)?;
        Ok(disk)
    }

    #[test]
    fn e2fsck_finds_nothing_to_fix_at_any_size() {
        // One group, a last group that is dropped or just kept, several descriptor blocks, and the largest disk.
        for mib in [16, 17, 127, 128, 129, 132, 133, 256, 1000, 4096, 16_385, 20_000, 1 << 20] {
            let output = Command::new("e2fsck")
                .env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default()))
                .args(["-fn", "/proc/self/fd/0"])
                .stdin(formatted(mib).unwrap())
                .output()
                .expect("e2fsck, from e2fsprogs, is installed");
            let report = String::from_utf8_lossy(&output.stdout);
            // Wrong totals in the superblock only prompt a question, and leave the status at 0.
            assert!(output.status.success() && !report.contains('?'), "{mib} MiB: {report} {output:?}");
        }
    }

    #[test]
    fn the_default_disk_takes_ten_blocks() {
        assert_eq!(formatted(4096).unwrap().metadata().unwrap().blocks() * 512 / 4096, 10);
    }

    #[test]
    fn an_empty_disk_is_refused() {
        assert_eq!(formatted(0).unwrap_err().to_string(), "0 bytes is an unsupported size");
    }
}
