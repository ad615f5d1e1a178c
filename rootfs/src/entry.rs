//! One item of a layer, as a tar stream or a folder describes it. Nothing in it has been checked.

use std::collections::BTreeMap;

#[derive(Clone)]
pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub status: Status,
    pub xattrs: Xattrs,
}

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File { size: u64 },
    Folder,
    Symlink { target: Vec<u8> },
    HardLink { target: Vec<u8> },
    CharacterDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
    Fifo,
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    /// With the set-id and sticky bits, and without the type.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub seconds: i64,
    pub nanoseconds: u32,
}
