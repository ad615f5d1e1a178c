//! Chooses the extended attributes that an image keeps, and encodes them to follow their inode.

use super::narrow;
use crate::Result;
use crate::entry::{Entry, Kind, Xattrs};
use crate::error::quoted;
use crate::limits::{MAX_NAME, exceeded};

const HEADER_SIZE: usize = 12;
const MAX_SIZE: usize = 128 << 10;

pub fn encode(entry: &Entry) -> Result<Box<[u8]>> {
    let mut bytes = Vec::new();
    for (name, value) in &entry.xattrs {
        let Some((namespace, rest)) = classify(name, &entry.kind) else { continue };
        let Some(value_len) = u16::try_from(value.len()).ok().filter(|_| name.len() <= MAX_NAME) else {
            let name = quoted(name);
            return Err(exceeded(format!("its attribute {name} exceeds {MAX_NAME} bytes of name or 65535 of value")));
        };
        bytes.resize(bytes.len().max(HEADER_SIZE), 0);
        bytes.extend([narrow(rest.len()), namespace]);
        bytes.extend(value_len.to_le_bytes());
        bytes.extend_from_slice(rest);
        bytes.extend_from_slice(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    if bytes.len() > MAX_SIZE {
        return Err(exceeded(format!("its attributes take more than {} KiB", MAX_SIZE >> 10)));
    }
    Ok(bytes.into())
}

/// None for what `encode` cannot have written.
pub fn decode(encoded: &[u8]) -> Option<Xattrs> {
    let (mut xattrs, mut rest) = (Xattrs::new(), encoded.get(HEADER_SIZE..).unwrap_or_default());
    let shared_count = encoded.get(4).copied().unwrap_or(0);
    while let Some((&[name_len, namespace, low, high], after)) = rest.split_first_chunk() {
        let prefix: &[u8] = match namespace {
            1 => b"user.",
            2 => b"system.posix_acl_access",
            3 => b"system.posix_acl_default",
            4 => b"trusted.",
            6 => b"security.",
            _ => return None,
        };
        let len = usize::from(name_len) + usize::from(u16::from_le_bytes([low, high]));
        let (name, value) = after.get(..len)?.split_at(name_len.into());
        xattrs.insert([prefix, name].concat(), value.into());
        rest = after.get(len.next_multiple_of(4)..)?;
    }
    (shared_count == 0).then_some(xattrs)
}

/// The inverse of `count`.
pub fn size(count: u16) -> usize {
    count.checked_sub(1).map_or(0, |words| HEADER_SIZE + usize::from(words) * 4)
}

/// The size as an inode states it: in words, of which the header counts as one.
pub fn count(encoded: &[u8]) -> u16 {
    encoded.len().checked_sub(HEADER_SIZE).map_or(0, |len| narrow(len / 4 + 1))
}

/// The number of the namespace and the rest of the name, unless the attribute is dropped.
/// What Linux would not let a file of this kind have is dropped, since overlayfs could not copy such a file up.
fn classify<'a>(name: &'a [u8], kind: &Kind) -> Option<(u8, &'a [u8])> {
    let within = |prefix: &[u8], number| Some((number, name.strip_prefix(prefix).filter(|rest| !rest.is_empty())?));
    match name {
        // The guest's overlayfs would obey these. It is mounted without `userxattr`, so `user.overlay.*` is plain data.
        _ if name.starts_with(b"trusted.overlay.") => None,
        _ if name.contains(&0) => None,
        // A label belongs to the policy of the machine that built the image.
        b"security.selinux" => None,
        b"system.posix_acl_access" if !matches!(kind, Kind::Symlink { .. }) => Some((2, b"")),
        b"system.posix_acl_default" if matches!(kind, Kind::Folder) => Some((3, b"")),
        _ => within(b"user.", 1)
            .filter(|_| matches!(kind, Kind::File { .. } | Kind::Folder))
            .or_else(|| within(b"trusted.", 4))
            .or_else(|| within(b"security.", 6)),
    }
}
