//! A stored image that a sandbox can read.

use std::path::PathBuf;

/// A stored image, and where the guest sees its files.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    /// Its name in the store.
    pub image: String,
    /// An absolute path in the guest.
    pub path: PathBuf,
}
