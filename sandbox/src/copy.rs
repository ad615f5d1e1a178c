//! Copies files into and out of a sandbox.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cinderbox_protocol::tree::{self, Destination, Source, Summary, Trust};
use cinderbox_protocol::{Failure, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SendFlags;

use crate::agent::{Connection, unexpected};
use crate::command::{bytes, path};
use crate::link::Link;
use crate::{Error, ErrorKind, Result, Sandbox, format_size};

/// What a copy did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copied {
    /// Files, folders and symlinks.
    pub entries: u64,
    /// The contents of the files, without holes.
    pub bytes: u64,
    /// How many devices, FIFOs, sockets and mounts of `/proc` or `/sys` were left out.
    pub skipped: u64,
    /// The first few of them, relative to the source. The guest may have chosen these names.
    pub first_skipped: Vec<PathBuf>,
}

impl Copied {
    fn new(Summary { entries, bytes, skipped, first_skipped }: Summary) -> Self {
        Self { entries, bytes, skipped, first_skipped }
    }
}

impl Sandbox {
    /// Copies the host's file, symlink or folder `from` into the sandbox, where it belongs to the default user.
    /// A relative `to` starts at the default working folder.
    ///
    /// If `to` is a folder, the copy goes inside it, or only its contents if `from` ends with `/.`. Otherwise the
    /// copy is named `to`, whose parent must exist. Folders are merged and files are replaced, but neither takes the
    /// place of the other.
    ///
    /// Modes, times, symlinks and holes are kept. Hard links become separate files, special files are
    /// [skipped](Copied::skipped), and folders may nest 512 deep. A file appears whole or not at all; after a
    /// failure, those that were complete remain.
    pub fn copy_in(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Copied> {
        let owner = self.record.terms.user.as_deref().or(self.record.image.user.as_deref());
        copy_in(&*self.link(), from.as_ref(), to.as_ref(), self.workdir(), owner)
    }

    /// Copies the sandbox's `from` to the host, by the rules of [`copy_in`](Self::copy_in).
    ///
    /// The guest cannot make this write outside `to`, or more than its disk, memory and image hold together.
    /// The copy belongs to the caller, and has no setuid or setgid bits. Its symlinks may point anywhere, but no
    /// copy writes through one; even `to` itself is followed only if it ends with a slash.
    pub fn copy_out(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Copied> {
        let (shape, image) = (&self.record.shape, &self.record.image);
        let limit = shape.disk.saturating_add(shape.memory).saturating_add(image.len);
        copy_out(&*self.link(), from.as_ref(), to.as_ref(), self.workdir(), limit)
    }

    /// The working folder of commands that name none.
    pub fn workdir(&self) -> &Path {
        let of_image = Path::new(self.record.image.workdir.as_deref().unwrap_or("/"));
        self.record.terms.workdir.as_ref().map_or(of_image, path)
    }
}

/// A relative `to` starts at `workdir`. What is created belongs to `owner`, a `USER[:GROUP]`.
pub(crate) fn copy_in(link: &dyn Link, from: &Path, to: &Path, workdir: &Path, owner: Option<&str>) -> Result<Copied> {
    let source = Source::open(from).map_err(|error| explain(link, error))?;
    let request = Request::CopyIn {
        destination: bytes(workdir.join(to)),
        name: tree::name_of(from).map(|name| name.to_vec().into()),
        owner: owner.map(String::from),
    };
    let mut channel = Channel::open(link, request)?;
    match source.send(&mut channel) {
        Ok(summary) => channel.confirmation().map(|()| Copied::new(summary)),
        Err(error) if channel.is_answered => {
            channel.confirmation()?;
            Err(explain(link, error))
        }
        Err(error) => Err(explain(link, error)),
    }
}

/// A relative `from` starts at `workdir`. The copy may take `limit` bytes of the host's disk.
pub(crate) fn copy_out(link: &dyn Link, from: &Path, to: &Path, workdir: &Path, limit: u64) -> Result<Copied> {
    let mut channel = Channel::open(link, Request::CopyOut { source: bytes(workdir.join(from)) })?;
    let destination = Destination { path: to, name: tree::name_of(from), trust: Trust::None { limit } };
    tree::receive(&mut channel, &destination).map(Copied::new).map_err(|error| explain(link, error))
}

/// A connection on which each read and each write has its own deadline. A read waits for a whole header or payload,
/// so a trickle cannot stretch it.
pub(crate) struct Channel<'a> {
    link: &'a dyn Link,
    connection: Connection,
    pub patience: Duration,
    /// Whether the agent has spoken, or hung up, while the host was still sending.
    pub is_answered: bool,
}

impl<'a> Channel<'a> {
    pub fn open(link: &'a dyn Link, request: Request) -> Result<Self> {
        let mut connection = link.connect()?;
        let deadline = connection.stream().deadline;
        let patience = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        connection.send([request]).map_err(|symptom| link.explain(&symptom))?;
        let mut channel = Self { link, connection, patience, is_answered: false };
        channel.confirmation().map(|()| channel)
    }

    pub fn confirmation(&mut self) -> Result<()> {
        self.renew();
        match self.connection.reply() {
            Ok(Reply::Done) => Ok(()),
            Ok(Reply::Failed { kind, message }) => Err(refusal(kind, &message)),
            Ok(other) => Err(self.link.explain(&unexpected(&other))),
            Err(symptom) => Err(self.link.explain(&symptom)),
        }
    }

    /// Tells the sender of a tree, if that takes no waiting, that it may cut the entry with this number short.
    pub fn decliner(&mut self) -> impl Fn(u64) + use<> {
        let socket = std::sync::Arc::clone(&self.connection.stream().socket);
        move |number| {
            let mut message = Vec::new();
            cinderbox_protocol::frame::encode(&tree::Item::Unwanted(number), &mut message);
            let _ = rustix::net::send(&socket, &message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    fn renew(&mut self) {
        self.connection.stream().deadline = Instant::now().checked_add(self.patience);
    }
}

impl Read for Channel<'_> {
    fn read(&mut self, mut buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len();
        self.renew();
        self.connection.copy(len, &mut buffer)?.map(|()| len)
    }
}

impl Write for Channel<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.renew();
        let stream = self.connection.stream();
        let answer = &mut [PollFd::new(&stream.socket, PollFlags::IN)];
        self.is_answered = rustix::event::poll(answer, Some(&Timespec::default())) == Ok(1);
        if self.is_answered {
            return Err(unexpected(&"an answer"));
        }
        stream.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn explain(link: &dyn Link, error: tree::Error) -> Error {
    match error {
        tree::Error::File { ref cause, .. } if cause.raw_os_error().is_none() => Error::invalid(error, ""),
        tree::Error::File { action, path, cause } => {
            let error = Error::io(format_args!("{action} {}", tree::abridge(&path)), &cause);
            let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            if is_full { error.with_remedy("free some space there, or choose another destination") } else { error }
        }
        tree::Error::Stream(symptom) => link.explain(&symptom),
        tree::Error::Sender(message) => refusal(Failure::Other, &message),
        tree::Error::TooLarge(limit) => Error::new(
            ErrorKind::Limit,
            format!("the copy is larger than {}, which is all that the sandbox can hold", format_size(limit)),
            "each hard link counts as a file; copy less at once, or pack it with tar first",
        ),
    }
}

fn refusal(failure: Failure, message: &str) -> Error {
    let (kind, remedy) = match failure {
        Failure::NotFound => (ErrorKind::NotFound, "check the path"),
        Failure::Unsupported => (ErrorKind::Invalid, "its agent may be too old to copy files"),
        _ => (ErrorKind::Invalid, ""),
    };
    Error::from_guest(kind, message, remedy).prefixed("in the sandbox")
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::Mutex;

    use cinderbox_protocol::frame;

    use super::*;
    use crate::{Usage, lock};

    /// An agent that says this much, and then neither reads nor writes.
    struct Stuck {
        replies: Vec<Reply>,
        sockets: Mutex<Vec<UnixStream>>,
    }

    fn stuck(replies: impl Into<Vec<Reply>>) -> Stuck {
        Stuck { replies: replies.into(), sockets: Mutex::default() }
    }

    impl Link for Stuck {
        fn connect(&self) -> Result<Connection> {
            let (host, mut agent) = UnixStream::pair().unwrap();
            self.replies.iter().for_each(|reply| frame::write_message(&mut agent, reply).unwrap());
            lock(&self.sockets).push(agent);
            Ok(Connection::new(host, Duration::from_millis(300)))
        }

        fn explain(&self, symptom: &io::Error) -> Error {
            Error::io("talk", symptom)
        }

        fn kill(&self, _: u64) {}

        fn usage(&self) -> Option<Usage> {
            None
        }
    }

    #[test]
    fn a_guest_that_goes_silent_fails_the_copy_in_either_direction() {
        let (link, folder, root) = (stuck([Reply::Done]), tempfile::tempdir().unwrap(), Path::new("/"));
        let file = folder.path().join("f");
        let mut outcomes = vec![copy_out(&link, Path::new("f"), &file, root, 1 << 20)];
        // The first fits into the socket, and the second does not.
        for len in [1, 8 << 20] {
            std::fs::write(&file, vec![1; len]).unwrap();
            outcomes.push(copy_in(&link, &file, root, root, None));
        }
        outcomes.into_iter().for_each(|outcome| assert!(outcome.unwrap_err().to_string().contains("timed out")));
    }

    #[test]
    fn the_words_of_a_guest_cannot_steer_the_terminal() {
        let link = stuck([Reply::Failed { kind: Failure::Other, message: "a\x1b[2J\nb".into() }]);
        let folder = tempfile::tempdir().unwrap();
        let error = copy_out(&link, Path::new("f"), folder.path(), Path::new("/"), 0).unwrap_err();
        assert_eq!(error.to_string(), "in the sandbox: a\\u{1b}[2J\\nb");
    }
}
