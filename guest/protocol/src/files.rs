//! Single operations on the guest's files.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::Bytes;
use crate::tree::Time;

/// A file's metadata is those of its extended attributes whose names begin so. The name is the one that E2B uses.
pub const METADATA_PREFIX: &str = "user.e2b.";

/// The keys lack the [prefix](METADATA_PREFIX).
pub type Metadata = BTreeMap<String, String>;

/// What [`Request::Files`](crate::Request::Files) does with its path. `Failed` may come in place of any frame, and
/// is then the last.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum FileAction {
    /// Answered with `File`.
    #[n(0)]
    Describe,
    /// Answered with a `File` for each entry down to `depth`, and then `Done`.
    #[n(1)]
    List {
        #[n(0)]
        depth: u32,
    },
    /// Answered with `Done`, and then frames of contents, of which the last is empty.
    #[n(2)]
    Read,
    /// Answered with `Done`. The host sends frames of contents, of which the last is empty, and gets `File`.
    #[n(3)]
    Write,
    /// Answered with `File`.
    #[n(4)]
    MakeFolder,
    /// Answered with `File`.
    #[n(5)]
    Move {
        #[n(0)]
        to: Bytes,
    },
    /// Answered with `Done`.
    #[n(6)]
    Remove,
    /// Answered with `Done`, and then `Changed` until the connection closes. It takes no request but `CatchUp`.
    #[n(7)]
    Watch {
        #[n(0)]
        recursive: bool,
    },
    /// Like `Read`, for at most `len` bytes. The first released agent does not know it.
    #[n(8)]
    ReadRange {
        #[n(0)]
        offset: u64,
        #[n(1)]
        len: u64,
    },
    /// Like `Write`, and replaces the file's metadata. From version 4.
    #[n(9)]
    WriteWithMetadata(#[n(0)] Metadata),
}

/// A file, folder or other entry. All but `path` and `link_target` describe what a symlink leads to, if that exists.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct FileFacts {
    #[n(0)]
    pub path: Bytes,
    /// The type and the permissions, as in `st_mode`.
    #[n(1)]
    pub mode: u32,
    #[n(2)]
    pub size: u64,
    #[n(3)]
    pub owner: String,
    #[n(4)]
    pub group: String,
    #[n(5)]
    pub modified: Time,
    #[n(6)]
    pub link_target: Option<Bytes>,
    /// Where a symlink leads in the end, if that exists. From version 4, as is the next.
    #[n(7)]
    pub resolved_target: Option<Bytes>,
    #[n(8)]
    pub metadata: Option<Metadata>,
}

/// What happened to an entry of a watched folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
#[non_exhaustive]
pub enum FileEventKind {
    /// It was created, or moved to this name.
    #[n(0)]
    Created,
    #[n(1)]
    Written,
    #[n(2)]
    Removed,
    /// It was moved away from this name.
    #[n(3)]
    Moved,
    /// Its mode, owner or times were changed.
    #[n(4)]
    Attributes,
}
