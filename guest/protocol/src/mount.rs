//! Images on further disks, and where they may go.

use std::path::Path;

use minicbor::{Decode, Encode};

/// An EROFS image to mount read-only.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Mount {
    /// Which of the slots for mounts has its disk, from 0.
    #[n(0)]
    pub slot: u8,
    /// An absolute path. Missing folders are created.
    #[n(1)]
    pub path: String,
}

/// Whether a mount at `path`, which is absolute, would hide what the agent and every command need.
pub fn is_reserved_path(path: &Path) -> bool {
    ["/", "/etc"].iter().any(|folder| path == Path::new(folder))
        || ["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder))
}
