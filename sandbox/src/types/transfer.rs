//! A file or a tree that a run copies in or out.

use std::path::PathBuf;

/// One copy between the host and the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// A file or a folder.
    pub source: PathBuf,
    /// Its missing parents are created.
    pub destination: PathBuf,
}
