//! Layers of an image, as builds and commits make them: tar with PAX records and OCI's whiteouts.
//!
//! The agent's program also serves as an ordinary command, with one of these words as its first argument. The host
//! always runs its own copy, so this interface may change freely.

use std::io::{self, Read, Write};
use std::ops::Range;

/// Kills all other processes, and writes what differs from the image as a layer. A second argument is a CA, in PEM,
/// to leave out.
pub const CHANGES: &str = "changes";
/// Writes all of the folder in the second argument, which lies under [`HIDDEN`].
pub const FOLDER: &str = "folder";
/// Each further three arguments are `ro` or `rw`, a path under [`HIDDEN`] and a target; or `tmpfs`, options and a target.
pub const MOUNT: &str = "mount";
/// A folder of the image that commands cannot see, because sysfs covers it.
pub const HIDDEN: &str = "sys/cinderbox";

pub const WHITEOUT: &[u8] = b".wh.";
pub const OPAQUE: &[u8] = b".wh..wh..opq";

const RECORD: usize = 512;
const MAX_NAME: usize = 100;

#[derive(Clone, Copy, Default)]
pub enum Type<'a> {
    #[default]
    File,
    HardLink(&'a [u8]),
    Symlink(&'a [u8]),
    CharacterDevice(u32, u32),
    BlockDevice(u32, u32),
    Folder,
    Fifo,
}

#[derive(Default)]
pub struct Header<'a> {
    pub path: &'a [u8],
    pub kind: Type<'a>,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub seconds: i64,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    pub size: u64,
    /// If the file has holes, what lies between them. Only these parts are then its contents.
    pub parts: Option<&'a [Range<u64>]>,
}

/// Writes one entry. `contents` may hold more than it needs.
pub fn write(to: &mut dyn Write, header: &Header, contents: &mut dyn Read) -> io::Result<()> {
    let (flag, target, (major, minor)): (_, &[u8], _) = match header.kind {
        Type::File => (b'0', b"", (0, 0)),
        Type::HardLink(target) => (b'1', target, (0, 0)),
        Type::Symlink(target) => (b'2', target, (0, 0)),
        Type::CharacterDevice(major, minor) => (b'3', b"", (major, minor)),
        Type::BlockDevice(major, minor) => (b'4', b"", (major, minor)),
        Type::Folder => (b'5', b"", (0, 0)),
        Type::Fifo => (b'6', b"", (0, 0)),
    };
    let extensions = extensions(header, target);
    if !extensions.is_empty() {
        let len = extensions.len() as u64;
        write_record(to, record(b'x', len), len, &mut &extensions[..])?;
    }
    let len = header.parts.map_or(header.size, |parts| parts.iter().map(|part| part.end - part.start).sum());
    let mut bytes = record(flag, len);
    for (at, text) in [(0, header.path), (157, target)] {
        let len = text.len().min(MAX_NAME);
        bytes[at..at + len].copy_from_slice(&text[..len]);
    }
    for (at, value) in [(100, header.permissions), (108, header.uid), (116, header.gid), (329, major), (337, minor)] {
        put_number(&mut bytes[at..at + 8], value.into());
    }
    put_number(&mut bytes[136..148], header.seconds.into());
    write_record(to, bytes, len, contents)
}

fn extensions(header: &Header, target: &[u8]) -> Vec<u8> {
    let mut records = Vec::new();
    let mut add = |key: &[u8], value: &[u8]| {
        // The length counts its own digits, so it always has eight.
        let len = format!("{:08} ", key.len() + value.len() + 11);
        records.extend([len.as_bytes(), key, b"=", value, b"\n"].concat());
    };
    for (key, text) in [(&b"path"[..], header.path), (b"linkpath", target)] {
        if text.len() > MAX_NAME {
            add(key, text);
        }
    }
    for (name, value) in &header.xattrs {
        add(&[b"SCHILY.xattr.", &name[..]].concat(), value);
    }
    if let Some(parts) = header.parts {
        let map: Vec<_> = parts.iter().map(|part| format!("{},{}", part.start, part.end - part.start)).collect();
        add(b"GNU.sparse.size", header.size.to_string().as_bytes());
        add(b"GNU.sparse.map", map.join(",").as_bytes());
    }
    records
}

fn record(flag: u8, len: u64) -> [u8; RECORD] {
    let mut bytes = [0; RECORD];
    bytes[156] = flag;
    bytes[257..265].copy_from_slice(b"ustar\x0000");
    put_number(&mut bytes[124..136], len.into());
    bytes
}

/// In GNU's base 256, which holds any id, size and time.
fn put_number(field: &mut [u8], value: i128) {
    field.copy_from_slice(&value.to_be_bytes()[16 - field.len()..]);
    field[0] |= 0x80;
}

fn write_record(to: &mut dyn Write, mut bytes: [u8; RECORD], len: u64, contents: &mut dyn Read) -> io::Result<()> {
    bytes[148..156].fill(b' ');
    let sum: u32 = bytes.iter().copied().map(u32::from).sum();
    bytes[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    to.write_all(&bytes)?;
    if io::copy(&mut contents.take(len), to)? < len {
        return Err(io::Error::other("it shrank while it was read"));
    }
    io::copy(&mut io::repeat(0).take(len.wrapping_neg() % RECORD as u64), to).map(drop)
}
