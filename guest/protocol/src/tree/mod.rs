//! A file or a tree of files as a stream of frames, and the code that sends and stores one on either side.
//!
//! The stream is one entry: a symlink, a file with its contents up to an [`Item::End`], or a folder with its entries
//! up to an `End`. It holds no paths, only names within the current folder, and the receiver names the outermost
//! entry itself.
//!
//! Modes, times, symlinks and holes are kept. Hard links become separate files. Owners and extended attributes are
//! not sent. Devices, FIFOs, sockets and the mounts of `/proc` and `/sys` are skipped, and named in the [`Summary`].

mod destination;
mod draft;
mod receive;
mod send;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use minicbor::{Decode, Encode};

use crate::Bytes;
pub use destination::{Destination, Trust, is_name, name_of};
pub use draft::{Draft, TemporaryName};
pub use receive::receive;
pub use send::Source;

/// How deep folders may nest. Each level holds a descriptor, and a process often has only 1024.
pub const MAX_DEPTH: usize = 512;
/// The longest payload of a frame in a tree.
pub const MAX_CHUNK: usize = 64 << 10;
const MAX_LISTED: usize = 20;

/// The messages of a tree.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Item {
    /// Followed by frames of [contents](crate::frame::Kind::Contents), and holes.
    #[n(0)]
    File(#[n(0)] Entry),
    #[n(1)]
    Folder(#[n(0)] Entry),
    /// With its target.
    #[n(2)]
    Symlink(#[n(0)] Entry, #[n(1)] Bytes),
    /// The name of something that cannot be copied.
    #[n(3)]
    Skipped(#[n(0)] Bytes),
    /// So many zeros in the current file.
    #[n(4)]
    Hole(#[n(0)] u64),
    /// The current file or folder is complete.
    #[n(5)]
    End,
    /// Why the sender gives up.
    #[n(6)]
    Failed(#[n(0)] String),
    /// From the receiver: it discards this file or folder, so the sender may end it early. Files, folders and
    /// symlinks count from 1, in the order in which they begin.
    #[n(48)]
    Unwanted(#[n(0)] u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub name: Bytes,
    /// The permission bits.
    #[n(1)]
    pub mode: u32,
    #[n(2)]
    pub accessed: Time,
    #[n(3)]
    pub modified: Time,
}

/// Since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Time {
    #[n(0)]
    pub seconds: i64,
    #[n(1)]
    pub nanoseconds: u32,
}

/// What a copy did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Files, folders and symlinks.
    pub entries: u64,
    /// The contents of the files, without holes.
    pub bytes: u64,
    pub skipped: u64,
    /// The first few that were skipped, relative to the source.
    pub first_skipped: Vec<PathBuf>,
}

impl Summary {
    fn skip(&mut self, path: &Path, root: &Path) {
        self.skipped += 1;
        if self.first_skipped.len() < MAX_LISTED {
            self.first_skipped.push(path.strip_prefix(root).unwrap_or(path).into());
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// This side cannot do `action` on `path`.
    File { action: &'static str, path: PathBuf, cause: io::Error },
    /// The connection failed, or what came over it is no tree.
    Stream(io::Error),
    /// The sender gave up, in these words.
    Sender(String),
    /// The tree takes more room than this limit.
    TooLarge(u64),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { action, path, cause } => {
                let cause = cause.to_string().to_ascii_lowercase();
                write!(f, "cannot {action} {}: {}", abridge(path), cause.split(" (os error").next().unwrap_or(&cause))
            }
            Self::Stream(cause) => write!(f, "the copy was cut short: {cause}"),
            Self::Sender(message) => f.write_str(message),
            Self::TooLarge(limit) => write!(f, "the copy is larger than {limit} bytes"),
        }
    }
}

impl std::error::Error for Error {}

/// `path` as one line that leaves room for the rest of a message.
pub fn abridge(path: &Path) -> String {
    const KEPT: usize = 150;
    let bytes = path.as_os_str().as_bytes();
    let text = |bytes| String::from_utf8_lossy(bytes).replace('\n', "\\n");
    match bytes.len() {
        len if len > 2 * KEPT => format!("{}...{}", text(&bytes[..KEPT]), text(&bytes[len - KEPT..])),
        _ => text(bytes),
    }
}

trait Context<T> {
    fn or_cannot(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn or_cannot(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File { action, path: path.into(), cause: cause.into() })
    }
}

fn refusal<T>(action: &'static str, path: &Path, reason: &str) -> Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidInput, reason)).or_cannot(action, path)
}

fn too_deep<T>(path: &Path) -> Result<T> {
    refusal("copy", path, &format!("folders may nest at most {MAX_DEPTH} deep"))
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
