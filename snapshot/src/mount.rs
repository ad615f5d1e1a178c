//! The images that a guest has mounted, besides its root.

use minicbor::{Decode, Encode};

/// A read-only disk with an EROFS image. Its place in the guest's list gives its device and its file.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Mount {
    /// What the image was called where it was attached.
    #[n(0)]
    pub image: String,
    #[n(1)]
    pub len: u64,
    #[n(2)]
    pub crc32: u32,
    /// Where the guest has mounted it.
    #[n(3)]
    pub path: String,
    /// `sha256:` and the hash of the image, by which another store finds its own copy. Only in an export or an artifact.
    #[n(4)]
    pub digest: Option<String>,
}

impl Mount {
    /// How many a guest can have.
    pub const MAX: u8 = 8;

    pub fn file_name(index: usize) -> String {
        format!("mount-{index}")
    }
}
