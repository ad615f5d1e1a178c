//! Takes the guest's observations into the log. The guest may flood, lie or fall silent.

use std::convert::Infallible;
use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cinderbox_protocol::{Failure, Observation, Reply, Request, frame};

use super::{Event, Log, Text};
use crate::agent::{Connection, Frame, TimedSocket, refusal};
use crate::base::{Context, Error, ErrorKind, Result, lock};

pub struct Feed {
    /// How long the guest gets to confirm that it has reported everything.
    grace: Duration,
    socket: TimedSocket,
    progress: Arc<Progress>,
    /// How many times the guest was asked to catch up. Requests take turns on its lock.
    asked: Mutex<u64>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    answered: u64,
    has_ended: bool,
}

impl Feed {
    /// Returns once the guest watches.
    pub fn subscribe(mut connection: Connection, log: Arc<Log>) -> Result<Self> {
        connection.send(&[Request::Watch])?;
        match connection.frame()? {
            // The sandbox goes on if its reports break off.
            Frame::Reply(Reply::Done) => Self::follow(connection.undiagnosed(), log),
            Frame::Reply(Reply::Failed { kind, message }) => Err(cannot_watch(kind, &message)),
            other => Err(connection.out_of_turn(other)),
        }
    }

    fn follow(mut connection: Connection, log: Arc<Log>) -> Result<Self> {
        connection.clear_deadline();
        let (grace, socket) = (connection.grace(), connection.socket().clone());
        let progress = Arc::new(Progress::default());
        let shared = Arc::clone(&progress);
        let reader = std::thread::Builder::new().name("audit".into()).spawn(move || {
            let Err(error) = read(&mut connection, &log, &shared);
            if let Some(symptom) = error.io_source().filter(|symptom| symptom.kind() == io::ErrorKind::InvalidData) {
                let message = format!("the guest reports no more, because its agent broke the protocol: {symptom}");
                log.note(&Event::Failure { message: Text::new(message) });
            }
            let _ = connection.socket().socket.shutdown(Shutdown::Both);
            lock(&shared.state).has_ended = true;
            shared.changed.notify_all();
        });
        Ok(Self {
            grace,
            socket,
            progress,
            asked: Mutex::default(),
            reader: Mutex::new(Some(reader.to("start a thread")?)),
        })
    }

    /// Whether the guest confirmed, in time, that all it has seen so far has been sent.
    pub fn catch_up(&self) -> bool {
        let deadline = Instant::now() + self.grace;
        let mut asked = lock(&self.asked);
        let mut socket = TimedSocket { deadline: Some(deadline), ..self.socket.clone() };
        if frame::write_message(&mut socket, &Request::CatchUp).is_err() {
            return false;
        }
        *asked += 1;
        let turn = *asked;
        drop(asked);
        let (state, left) = (lock(&self.progress.state), deadline.saturating_duration_since(Instant::now()));
        let waited = self.progress.changed.wait_timeout_while(state, left, |it| it.answered < turn && !it.has_ended);
        waited.unwrap_or_else(PoisonError::into_inner).0.answered >= turn
    }

    /// Logs what has reached the host already, and takes no more.
    pub fn finish(&self) {
        let _ = self.socket.socket.shutdown(Shutdown::Read);
        let _ = lock(&self.reader).take().map(JoinHandle::join);
    }
}

fn read(connection: &mut Connection, log: &Log, progress: &Progress) -> Result<Infallible> {
    loop {
        let frame = connection.frame()?;
        let Frame::Reply(reply) = frame else { return Err(connection.out_of_turn(frame)) };
        match reply {
            Reply::Observed(Observation::Spawned(process)) => log.note(&process.into()),
            Reply::Observed(Observation::Limit { limit, count }) => {
                log.note(&Event::Limit { limit: limit.into(), count });
            }
            Reply::Observed(Observation::Dropped { count }) => log.count_dropped_in_guest(count),
            Reply::Done => {
                lock(&progress.state).answered += 1;
                progress.changed.notify_all();
            }
            other => return Err(connection.out_of_turn(Frame::Reply(other))),
        }
    }
}

fn cannot_watch(kind: Failure, message: &str) -> Error {
    if kind == Failure::Unsupported {
        let remedy = "leave out --audit, or make the snapshot again from an image with this version of cinderbox";
        return Error::new(ErrorKind::Snapshot, "its agent is too old to report processes for an audit log", remedy);
    }
    let remedy = "leave out --audit, or use a kernel with CONFIG_PROC_EVENTS, such as the default";
    refusal(kind, message)
        .with_kind(ErrorKind::Invalid)
        .with_remedy(remedy)
        .prefixed("the guest cannot report its processes")
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use cinderbox_protocol::Spawned;

    use super::*;
    use crate::agent::Transport;
    use crate::audit::log::tests::Fixture;

    struct NoSandbox;

    impl Transport for NoSandbox {
        fn open_socket(&self) -> Result<UnixStream> {
            unreachable!()
        }

        fn timeout(&self) -> Duration {
            Duration::from_secs(60)
        }
    }

    /// Subscribes to a mock agent that has sent `replies`.
    fn subscribe(fixture: &Fixture, replies: &[Reply]) -> (Result<Feed>, UnixStream) {
        let (ours, mut agent) = UnixStream::pair().unwrap();
        replies.iter().for_each(|reply| frame::write_message(&mut agent, reply).unwrap());
        let connection = Connection::new(ours, Arc::new(NoSandbox));
        (Feed::subscribe(connection, Arc::clone(&fixture.log)), agent)
    }

    #[test]
    fn an_agent_that_does_not_know_the_request_is_refused() {
        let unknown = Reply::Failed { kind: Failure::Unsupported, message: "unknown variant".into() };
        let error = subscribe(&Fixture::new(), &[unknown]).0.err().unwrap().to_string();
        assert!(error.contains("too old") && error.contains("leave out --audit"), "{error}");
    }

    #[test]
    fn what_has_arrived_is_logged_although_the_guest_never_confirms() {
        let fixture = Fixture::new();
        let (feed, mut agent) = subscribe(&fixture, &[Reply::Done]);
        let process = Reply::Observed(Observation::Spawned(Spawned { pid: 7, ..Spawned::default() }));
        frame::write_message(&mut agent, &process).unwrap();
        feed.unwrap().finish();
        assert_eq!(fixture.lines()[0]["pid"], 7);
    }

    #[test]
    fn a_garbled_stream_is_a_failure_and_never_catches_up() {
        let fixture = Fixture::new();
        let (feed, mut agent) = subscribe(&fixture, &[Reply::Done]);
        agent.write_all(&[0xff; 16]).unwrap();
        let feed = feed.unwrap();
        assert!(!feed.catch_up());
        feed.finish();
        assert_eq!(fixture.lines()[0]["event"], "failure");
    }
}
