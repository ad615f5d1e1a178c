//! Errors, in the form in which the host or the console gets them.

use std::fmt::Display;
use std::io;

use cinderbox_protocol::{Failure, Reply};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: Failure,
    pub message: String,
}

impl Error {
    pub fn new(kind: Failure, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn other(message: impl Into<String>) -> Self {
        Self::new(Failure::Other, message)
    }

    /// "cannot `action`: `cause`".
    #[cold]
    pub fn cannot(action: &dyn Display, cause: io::Error) -> Self {
        let cause = cause.to_string();
        let words = cause.split(" (os error").next().unwrap_or(&cause);
        Self::other(format!("cannot {action}: {}", words.to_ascii_lowercase()))
    }
}

impl From<Error> for Reply {
    fn from(Error { kind, message }: Error) -> Self {
        Reply::Failed { kind, message }
    }
}

/// Says what a failed system call was for.
pub trait Context<T> {
    fn or_cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn or_cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::cannot(&action, cause.into()))
    }
}

/// The error of the last call into the C library.
pub fn last_errno() -> rustix::io::Errno {
    rustix::io::Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(rustix::io::Errno::IO)
}

/// The result of a C library call that returns -1 on failure.
pub fn check<T: PartialEq + From<i8>>(returned: T) -> rustix::io::Result<T> {
    if returned == T::from(-1) { Err(last_errno()) } else { Ok(returned) }
}
