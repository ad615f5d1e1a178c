//! A file's metadata, which is some of its extended attributes.

use std::fs::File;
use std::io;
use std::path::Path;

use cinderbox_protocol::{METADATA_PREFIX, Metadata};
use rustix::buffer::{SpareCapacity, spare_capacity};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

/// More than ext4 keeps for one file. Of a file in memory that has more, only some is reported.
const MAX_SIZE: usize = 8 << 10;
/// The most bytes of names that Linux lists.
const MAX_NAMES: usize = 64 << 10;

/// Follows a symlink. It leaves out what cannot be read, or is not text.
pub fn read(path: &Path) -> Metadata {
    let (mut metadata, mut room) = (Metadata::new(), MAX_SIZE);
    for key in keys(|list| rustix::fs::listxattr(path, list)) {
        let mut value = Vec::with_capacity(MAX_SIZE);
        if rustix::fs::getxattr(path, name(&key), spare_capacity(&mut value)).is_ok()
            && let Ok(value) = str::from_utf8(&value)
            && let Some(left) = room.checked_sub(key.len() + value.len())
        {
            room = left;
            metadata.insert(key, value.into());
        }
    }
    metadata
}

pub fn replace(file: &File, metadata: &Metadata) -> io::Result<()> {
    for key in keys(|list| rustix::fs::flistxattr(file, list)) {
        rustix::fs::fremovexattr(file, name(&key))?;
    }
    for (key, value) in metadata {
        rustix::fs::fsetxattr(file, name(key), value.as_bytes(), XattrFlags::empty()).map_err(|errno| match errno {
            Errno::NOSPC => io::Error::new(io::ErrorKind::StorageFull, "there is no room for so much metadata"),
            Errno::OPNOTSUPP => io::Error::other("its file system keeps no metadata"),
            errno => errno.into(),
        })?;
    }
    Ok(())
}

fn name(key: &str) -> String {
    format!("{METADATA_PREFIX}{key}")
}

fn keys(list: impl FnOnce(SpareCapacity<'_, u8>) -> rustix::io::Result<usize>) -> Vec<String> {
    let mut names = Vec::with_capacity(MAX_NAMES);
    let _ = list(spare_capacity(&mut names));
    let key = |name| str::from_utf8(name).ok()?.strip_prefix(METADATA_PREFIX).map(String::from);
    names.split(|byte| *byte == 0).filter_map(key).collect()
}
