//! An error says what failed, on what, and what to do.

use std::fmt::{self, Display};
use std::io;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use minicbor::{Decode, Decoder, Encode, Encoder, decode, encode};

use super::{describe, one_line, printable};

/// The result of all that can fail in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of cinderbox itself. A command that fails is no error: see [`Report`](crate::Report).
///
/// It displays as its [`message`](Self::message) and then its [`remedy`](Self::remedy), on indented lines.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Error {
    #[n(0)]
    kind: ErrorKind,
    #[n(1)]
    message: String,
    #[n(2)]
    remedy: String,
    #[n(3)]
    source: Option<Source>,
}

/// The system's error behind an [`Error`]. Nothing ever changes it, so no panic can leave it broken.
#[derive(Clone, Debug)]
struct Source(Arc<AssertUnwindSafe<io::Error>>);

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or a name is not valid.
    #[n(0)]
    Invalid,
    /// No sandbox, snapshot, image or file has that name.
    #[n(1)]
    NotFound,
    /// The name is taken.
    #[n(2)]
    Exists,
    /// The host lacks something, or refused something.
    #[n(3)]
    Host,
    /// A snapshot is damaged, or cannot run on this host.
    #[n(4)]
    Snapshot,
    /// The guest panicked, stopped answering or broke the rules.
    #[n(5)]
    GuestCrash,
    /// The guest rebooted or powered off.
    #[n(6)]
    GuestShutdown,
    /// A time to live, a time limit or a limit on output was reached.
    #[n(7)]
    Limit,
    /// The sandbox has used up its CPU time.
    #[n(8)]
    CpuTimeLimit,
    /// A registry wants a login, or refused the one that it got.
    #[n(9)]
    Denied,
    /// A registry cannot be reached, or failed. Another try may succeed.
    #[n(10)]
    Network,
    /// A file of a workspace changed both on the host and in the sandbox.
    #[n(11)]
    Conflict,
    /// The sandbox is stopped, and has to be started for this.
    #[n(12)]
    Stopped,
}

impl Error {
    /// `remedy` may be empty.
    pub fn new(kind: ErrorKind, message: impl Display, remedy: impl Display) -> Self {
        Self { kind, message: message.to_string(), remedy: remedy.to_string(), source: None }
    }

    /// A failure to do `action`, such as "read notes.txt", with the usual remedy for its cause.
    pub fn io(action: impl Display, error: &io::Error) -> Self {
        let remedy = match error.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT) => {
                "free some space on the host's disk, or set CINDERBOX_HOME to a folder on a larger one"
            }
            Some(libc::EACCES | libc::EPERM | libc::EROFS) => "check its owner and permissions, or choose another path",
            Some(libc::ENOENT | libc::ENOTDIR | libc::EISDIR) => "check the path",
            Some(libc::EMFILE | libc::ETOOMANYREFS) => "raise the limit on open files (ulimit -n)",
            Some(libc::ENFILE) => "close some files on the host, or raise the sysctl fs.file-max",
            Some(libc::EFBIG) => "raise the limit on file size (ulimit -f)",
            Some(libc::ENOMEM | libc::EAGAIN) => "free some memory or processes on the host, or raise their limits",
            _ => "",
        };
        let kind = if error.kind() == io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Host };
        Self::new(kind, format!("cannot {action}: {}", describe(error)), remedy).caused_by(error)
    }

    /// What failed, on what, and why, without the remedy. It is safe to print, and may have several lines.
    pub fn message(&self) -> String {
        printable(self.message.as_bytes())
    }

    /// What to do about it, safe to print. It is worded for someone on the host, and may name a command or an option
    /// of `cinderbox`.
    pub fn remedy(&self) -> Option<String> {
        (!self.remedy.is_empty()).then(|| printable(self.remedy.as_bytes()))
    }

    /// The class of the failure, for a program to act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(message: impl Display, remedy: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message, remedy)
    }

    /// The guest's `message` becomes one short line, so that it cannot pose as anything else that cinderbox says.
    pub(crate) fn from_guest(kind: ErrorKind, message: &str, remedy: impl Display) -> Self {
        Self::new(kind, one_line(message), remedy)
    }

    /// The first line, safe to print.
    pub(crate) fn summary(&self) -> String {
        printable(self.message.lines().next().unwrap_or_default().as_bytes())
    }

    /// Short enough for one block of any file system.
    pub(crate) fn abridged(&self) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(400)].to_owned();
        Self::new(self.kind, cut(&self.summary()), cut(&self.remedy))
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// A shortage keeps its own remedy, since it says nothing about the thing that was being worked on.
    pub(crate) fn with_remedy(self, remedy: impl Display) -> Self {
        if self.is_shortage() { self } else { Self { remedy: remedy.to_string(), ..self } }
    }

    /// Whether the host has run out of descriptors or memory.
    pub(crate) fn is_shortage(&self) -> bool {
        let errno = self.io_source().and_then(io::Error::raw_os_error);
        matches!(errno, Some(libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS | libc::ENOMEM))
    }

    pub(crate) fn caused_by(self, source: &io::Error) -> Self {
        Self { source: Some(Source::new(source.raw_os_error(), source.kind(), source)), ..self }
    }

    pub(crate) fn io_source(&self) -> Option<&io::Error> {
        self.source.as_ref().map(|source| &**source.0)
    }

    pub(crate) fn prefixed(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

/// Names and messages may come from a guest or a snapshot, so control characters are escaped.
impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.message.lines().chain(self.remedy.lines()).map(|line| printable(line.as_bytes()));
        f.write_str(&lines.next().unwrap_or_default())?;
        lines.try_for_each(|line| write!(f, "\n  {line}"))
    }
}

/// The source is the [`io::Error`] behind the failure, if there is one. The message has its words too.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.io_source()?)
    }
}

impl Source {
    fn new(errno: Option<i32>, kind: io::ErrorKind, text: impl Display) -> Self {
        let error = errno.map_or_else(|| io::Error::new(kind, text.to_string()), io::Error::from_raw_os_error);
        Self(Arc::new(AssertUnwindSafe(error)))
    }
}

/// From a supervisor come its number and its words.
impl<C> Encode<C> for Source {
    fn encode<W: encode::Write>(
        &self,
        encoder: &mut Encoder<W>,
        context: &mut C,
    ) -> std::result::Result<(), encode::Error<W::Error>> {
        (self.0.raw_os_error(), self.0.to_string()).encode(encoder, context)
    }
}

impl<C> Decode<'_, C> for Source {
    fn decode(decoder: &mut Decoder<'_>, context: &mut C) -> std::result::Result<Self, decode::Error> {
        let (errno, text): (Option<i32>, &str) = decoder.decode_with(context)?;
        Ok(Self::new(errno, io::ErrorKind::Other, text))
    }
}

impl From<cinderbox_snapshot::Error> for Error {
    fn from(error: cinderbox_snapshot::Error) -> Self {
        match error {
            cinderbox_snapshot::Error::Io(error) => Self::io("use its files", &error),
            cinderbox_snapshot::Error::TooNew(_) => Self::new(ErrorKind::Snapshot, error, "upgrade cinderbox"),
            cinderbox_snapshot::Error::Architecture(_) => {
                Self::new(ErrorKind::Snapshot, error, "use a host like the one that saved it")
            }
            _ => Self::new(ErrorKind::Snapshot, error, "get a whole copy of it, or save it again"),
        }
    }
}

impl From<cinderbox_rootfs::Error> for Error {
    fn from(error: cinderbox_rootfs::Error) -> Self {
        use cinderbox_rootfs::ErrorKind as Kind;
        let kind = match error.kind {
            Kind::Invalid | Kind::Limit => ErrorKind::Invalid,
            Kind::NotFound => ErrorKind::NotFound,
            Kind::Denied => ErrorKind::Denied,
            Kind::Network => ErrorKind::Network,
            Kind::Host => ErrorKind::Host,
        };
        Self::new(kind, error.message, error.remedy)
    }
}

pub(crate) trait Context<T> {
    /// Says that cinderbox could not do `action`.
    fn to(self, action: &str) -> Result<T>;
    /// Says that cinderbox could not do `action` on `path`.
    fn on(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn to(self, action: &str) -> Result<T> {
        self.map_err(|error| Error::io(action, &error.into()))
    }

    fn on(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(format_args!("{action} {}", path.display()), &error.into()))
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn the_parts_stay_apart_and_printable_from_one_process_to_another() {
        let sent = Error::io("read a\x1b[2J", &io::Error::from_raw_os_error(libc::ENOENT)).prefixed("cannot start");
        let received: Error = minicbor::decode(&minicbor::to_vec(&sent).unwrap()).unwrap();
        for error in [sent, received] {
            assert_eq!(error.message(), "cannot start: cannot read a\\u{1b}[2J: no such file or directory");
            assert_eq!(error.remedy().as_deref(), Some("check the path"));
            assert_eq!(error.source().unwrap().downcast_ref::<io::Error>().unwrap().raw_os_error(), Some(libc::ENOENT));
        }
        let bare = Error::invalid("no", "");
        assert!(bare.remedy().is_none() && bare.source().is_none());
    }
}
