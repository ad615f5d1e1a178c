//! An error says what failed, on what, and what to do.

use std::fmt::Display;
use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// May be empty.
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A name, an archive or an image is malformed or damaged.
    Invalid,
    NotFound,
    /// The image exceeds one of the stated limits.
    Limit,
    /// A registry refused the credentials, or wants some.
    Denied,
    Network,
    /// The host lacks something, or refused something.
    Host,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display, remedy: impl Display) -> Self {
        Self { kind, message: message.to_string(), remedy: remedy.to_string() }
    }

    /// A failure to do `action`, such as "read notes.txt". An [`Error`] that a reader wrapped comes out as it went in.
    pub fn io(action: impl Display, error: &io::Error) -> Self {
        use io::ErrorKind as Io;
        if let Some(wrapped) = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return wrapped.clone();
        }
        let (kind, remedy) = match error.kind() {
            Io::StorageFull | Io::QuotaExceeded => (
                ErrorKind::Host,
                "free some space on the host's disk, or set CINDERBOX_HOME to a folder on a larger one",
            ),
            Io::FileTooLarge => (ErrorKind::Host, "raise the limit on file size (ulimit -f)"),
            Io::PermissionDenied => (ErrorKind::Host, "check its owner and permissions"),
            Io::NotFound => (ErrorKind::NotFound, "check the path"),
            // Decompressors report damage with no number from the system.
            _ if error.raw_os_error().is_none() => (ErrorKind::Invalid, REBUILD),
            _ => (ErrorKind::Host, ""),
        };
        let cause = error.to_string();
        Self::new(kind, format!("cannot {action}: {}", cause.split(" (os error").next().unwrap_or_default()), remedy)
    }

    pub(crate) fn malformed(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message, REBUILD)
    }

    /// Names the entry that the error is about.
    pub(crate) fn at(self, path: &[u8]) -> Self {
        Self { message: format!("cannot add {} to the image: {}", quoted(path), self.message), ..self }
    }
}

/// For a reader whose failure is to keep its kind and remedy.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

const REBUILD: &str = "get a fresh copy of the image, or build it again";

/// A name from an image, made short and safe for a terminal.
pub(crate) fn quoted(name: &[u8]) -> String {
    let shown = &name[..name.len().min(200)];
    format!("{:?}{}", String::from_utf8_lossy(shown), if shown.len() < name.len() { "..." } else { "" })
}
