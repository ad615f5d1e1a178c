//! Copies files into and out of a sandbox.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cinderbox_protocol::tree::{self, Destination, Source, Summary, Trust};
use cinderbox_protocol::{Failure, Reply, Request};

use super::{Connection, Frame, Transport, refusal};
use crate::base::{Error, ErrorKind, Result, format_size, to_bytes};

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
    pub(super) fn new(Summary { entries, bytes, skipped, first_skipped }: Summary) -> Self {
        Self { entries, bytes, skipped, first_skipped }
    }

    /// The end of a sentence about a copy that left something out.
    pub(super) fn describe_skipped(&self) -> Option<String> {
        let first = tree::abridge(self.first_skipped.first()?);
        Some(match self.skipped {
            1 => format!("was copied without the special file {first}"),
            count => format!("was copied without {count} special files, such as {first}"),
        })
    }
}

/// A relative `to` starts at `workdir`. What is created belongs to `owner`, a `USER[:GROUP]`.
pub fn copy_in(
    transport: Arc<dyn Transport>,
    from: &Path,
    to: &Path,
    workdir: &Path,
    owner: Option<&str>,
) -> Result<Copied> {
    let request = Request::CopyIn {
        destination: to_bytes(workdir.join(to)),
        name: tree::name_of(from).map(|name| name.to_vec().into()),
        owner: owner.map(String::from),
    };
    send(&transport, from, request)
}

/// Sends the host's `from` as the tree that follows `request`.
pub(super) fn send(transport: &Arc<dyn Transport>, from: &Path, request: Request) -> Result<Copied> {
    let source = Source::open(from).map_err(on_the_host)?;
    let mut connection = begin(transport, request)?;
    let sent = source.send(&mut connection);
    // If the agent has failed, that is the cause.
    if sent.is_ok() || connection.has_spoken() {
        confirm(&mut connection)?;
    }
    sent.map(Copied::new).map_err(|error| explain(&**transport, error))
}

/// A relative `from` starts at `workdir`. The copy may take `limit` bytes of the host's disk.
pub fn copy_out(transport: Arc<dyn Transport>, from: &Path, to: &Path, workdir: &Path, limit: u64) -> Result<Copied> {
    let mut connection = begin(&transport, Request::CopyOut { source: to_bytes(workdir.join(from)) })?;
    let destination = Destination { path: to, name: tree::name_of(from), trust: Trust::None { limit } };
    tree::receive(&mut connection, &destination).map(Copied::new).map_err(|error| explain(&*transport, error))
}

/// A connection that is ready for the tree which follows `request`.
pub fn begin(transport: &Arc<dyn Transport>, request: Request) -> Result<Connection> {
    let mut connection = Connection::request(transport, request)?;
    confirm(&mut connection)?;
    Ok(connection)
}

/// Waits for the agent to say that a copy can begin, or that all of it is stored.
pub fn confirm(connection: &mut Connection) -> Result<()> {
    connection.renew_deadline();
    match connection.frame()? {
        Frame::Reply(Reply::Done) => Ok(()),
        Frame::Reply(Reply::Failed { kind, message }) => Err(in_the_sandbox(kind, &message)),
        other => Err(connection.out_of_turn(other)),
    }
}

/// For a failure with one of the host's files.
pub(super) fn on_the_host(error: tree::Error) -> Error {
    match error {
        tree::Error::File { action, path, cause } if cause.raw_os_error().is_some() => {
            let error = Error::io(format_args!("{action} {}", tree::abridge(&path)), &cause);
            let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            if is_full { error.with_remedy("free some space there, or choose another destination") } else { error }
        }
        other => Error::invalid(other, ""),
    }
}

pub(super) fn explain(transport: &dyn Transport, error: tree::Error) -> Error {
    match error {
        tree::Error::File { .. } => on_the_host(error),
        tree::Error::Stream(symptom) => transport.explain(&symptom),
        tree::Error::Sender(message) => in_the_sandbox(Failure::Other, &message),
        tree::Error::TooLarge(limit) => Error::new(
            ErrorKind::Limit,
            format!("the copy is larger than {}, which is all that the sandbox can hold", format_size(limit)),
            "each hard link counts as a file; copy less at once, or pack it with tar first",
        ),
    }
}

/// A copy has two sides, so its errors say on which they are.
pub fn in_the_sandbox(failure: Failure, message: &str) -> Error {
    let error = refusal(failure, message).prefixed("in the sandbox");
    if failure == Failure::NotFound { error.with_remedy("check the path") } else { error }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::Mutex;
    use std::time::Duration;

    use cinderbox_protocol::frame;

    use super::*;
    use crate::base::lock;

    /// An agent that says this much, and then neither reads nor writes.
    struct Stuck {
        replies: Vec<Reply>,
        sockets: Mutex<Vec<UnixStream>>,
    }

    fn stuck(replies: impl Into<Vec<Reply>>) -> Arc<Stuck> {
        Arc::new(Stuck { replies: replies.into(), sockets: Mutex::default() })
    }

    impl Transport for Stuck {
        fn open_socket(&self) -> Result<UnixStream> {
            let (host, mut agent) = UnixStream::pair().unwrap();
            self.replies.iter().for_each(|reply| frame::write_message(&mut agent, reply).unwrap());
            lock(&self.sockets).push(agent);
            Ok(host)
        }

        fn timeout(&self) -> Duration {
            Duration::from_millis(300)
        }

        fn explain(&self, symptom: &io::Error) -> Error {
            Error::io("talk", symptom)
        }
    }

    #[test]
    fn a_guest_that_goes_silent_fails_the_copy_in_either_direction() {
        let (agent, folder, root) = (stuck([Reply::Done]), tempfile::tempdir().unwrap(), Path::new("/"));
        let file = folder.path().join("f");
        let mut outcomes = vec![copy_out(agent.clone(), Path::new("f"), &file, root, 1 << 20)];
        // The first fits into the socket, and the second does not.
        for len in [1, 8 << 20] {
            std::fs::write(&file, vec![1; len]).unwrap();
            outcomes.push(copy_in(agent.clone(), &file, root, root, None));
        }
        outcomes.into_iter().for_each(|outcome| assert!(outcome.unwrap_err().to_string().contains("timed out")));
    }

    #[test]
    fn the_words_of_a_guest_cannot_steer_the_terminal() {
        let agent = stuck([Reply::Failed { kind: Failure::Other, message: "a\x1b[2J\nb".into() }]);
        let folder = tempfile::tempdir().unwrap();
        let error = copy_out(agent.clone(), Path::new("f"), folder.path(), Path::new("/"), 0).unwrap_err();
        assert_eq!(error.to_string(), "in the sandbox: a\\u{1b}[2J\\nb");
    }
}
