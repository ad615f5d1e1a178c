//! The way to a sandbox that another process supervises.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_vmm::control;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal};

use super::stop;
use crate::agent::{Notice, Transport, describe_symptom};
use crate::base::{Error, ErrorKind, Result};
use crate::store::Store;
use crate::supervisor::folder::Folder;
use crate::supervisor::wire::{Answer, HostId, Request, Status, Stopped};

/// How long a supervisor gets for an answer that needs no work.
pub const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Remote {
    pub name: String,
    pub folder: Folder,
    pub host: HostId,
    /// How long the guest may take to answer.
    pub timeout: Duration,
    /// Nothing is then known of its terms, so it can only be removed.
    pub has_lost_record: bool,
    /// Its store, if it stops when idle. It then starts for a command even if it has lost its supervisor.
    pub starts_on_demand: Option<Store>,
}

impl Remote {
    pub fn for_calls(self: &Arc<Self>) -> Arc<dyn Transport> {
        Arc::new(ForCalls(Arc::clone(self)))
    }

    pub fn ask(&self, request: &Request) -> Result<Answer> {
        self.receive(&self.send(request, &[])?)
    }

    /// For work that may take any time. It waits for as long as the supervisor still answers other questions.
    pub fn ask_and_watch(&self, request: &Request, files: &[BorrowedFd<'_>]) -> Result<Answer> {
        self.watch(&self.send(request, files)?)
    }

    /// The answer to what was sent on `socket`, likewise.
    pub fn watch(&self, socket: &UnixStream) -> Result<Answer> {
        let interval = Timespec { tv_sec: 5, tv_nsec: 0 };
        while matches!(
            rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&interval)),
            Ok(0) | Err(Errno::INTR)
        ) {
            self.ask(&Request::Status)?;
        }
        self.receive(socket)
    }

    fn receive(&self, socket: &UnixStream) -> Result<Answer> {
        match socket.set_read_timeout(Some(SUPERVISOR_TIMEOUT)).and_then(|()| control::receive(socket)) {
            Ok(Some((Answer::Failed(error), _))) => Err(error),
            Ok(Some((answer, _))) => Ok(answer),
            Ok(None) => Err(self.unreachable(&io::ErrorKind::UnexpectedEof.into())),
            Err(error) => Err(self.unreachable(&error)),
        }
    }

    /// The supervisor's own word if it answers, and otherwise its last.
    pub fn status(&self) -> Status {
        match self.ask(&Request::Status) {
            Ok(Answer::Status(status)) => *status,
            _ => self.folder.last_status(),
        }
    }

    pub fn end(&self, reason: Error) {
        if self.ask(&Request::End(reason)).is_err() {
            let _ = self.kill_supervisor();
        }
    }

    /// Kills a supervisor that does not obey. Its monitor follows it.
    pub fn kill_supervisor(&self) -> io::Result<()> {
        let socket = self.folder.connect()?;
        let process =
            rustix::process::pidfd_open(rustix::net::sockopt::socket_peercred(&socket)?.pid, PidfdFlags::empty())?;
        // A connection that is still open shows that the id was still the supervisor's when it was pinned.
        if rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default()))? == 0 {
            rustix::process::pidfd_send_signal(process, Signal::KILL)?;
        }
        Ok(())
    }

    pub fn send(&self, request: &Request, files: &[BorrowedFd<'_>]) -> Result<UnixStream> {
        if self.has_lost_record && !matches!(request, Request::End(_)) {
            return Err(self.unreachable(&io::ErrorKind::NotFound.into()));
        }
        let send = || {
            let sent = self.folder.connect().and_then(|socket| control::send(&socket, request, files).map(|()| socket));
            sent.map_err(|error| self.unreachable(&error))
        };
        match (send(), &self.starts_on_demand, request) {
            (Err(error), Some(store), Request::Connect | Request::Command(_)) if error.kind() == ErrorKind::Stopped => {
                stop::start(store, self, None, true).and_then(|()| send())
            }
            (sent, ..) => sent,
        }
    }

    /// What was stored at its stop, if this host may start it. One that is damaged is stopped all the same.
    pub fn stopped(&self) -> Option<Stopped> {
        let stopped = self.folder.stopped().unwrap_or_else(|_| Some(Stopped::default()));
        stopped.filter(|stopped| !self.has_lost_record && (!stopped.is_idle || self.is_on_this_host()))
    }

    pub fn is_on_this_host(&self) -> bool {
        self.host().is_this_host()
    }

    /// A start may have moved it since this value was made.
    pub fn host(&self) -> HostId {
        self.folder.record().map_or_else(|_| self.host.clone(), |record| record.host)
    }

    /// Why a sandbox is dead whose supervisor has left no word.
    pub fn silent_death(&self) -> &'static str {
        if self.has_lost_record {
            "its record is empty or damaged, as after a loss of power"
        } else if self.host().has_restarted() {
            "the host has restarted"
        } else {
            "its supervisor was killed"
        }
    }

    /// Why the supervisor gave no answer.
    fn unreachable(&self, symptom: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof, WouldBlock};
        let (name, host) = (&self.name, self.host());
        let remove = format!("take its files with `cinderbox cp`, and remove it with `cinderbox rm {name}`");
        let cause = if self.stopped().is_some() && symptom.kind() != WouldBlock {
            self.folder.was_stopped()
        } else if !self.is_on_this_host() {
            Error::invalid(format!("the sandbox {name} belongs to the host {}", host.name), "run the command there")
        } else if let Some(ending) = self.folder.last_status().ending {
            self.ended(ending)
        } else if symptom.kind() == WouldBlock {
            Error::new(ErrorKind::Host, format!("the supervisor of the sandbox {name} does not answer"), remove)
        } else if matches!(symptom.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotFound | UnexpectedEof)
        {
            Error::new(ErrorKind::Host, format!("the sandbox {name} is dead: {}", self.silent_death()), remove)
        } else {
            Error::io(format_args!("reach the sandbox {name}"), symptom)
        };
        // This comes last: a folder that was removed while it was read looks like that of a supervisor that left no word.
        if self.folder.0.exists() {
            return cause;
        }
        Error::new(ErrorKind::NotFound, format!("the sandbox {name} was removed, or its time to live ran out"), "")
    }

    fn ended(&self, ending: Error) -> Error {
        let remedy = format!(
            "see `cinderbox logs {0}`, take its files with `cinderbox cp`, and remove it with `cinderbox rm {0}`",
            self.name
        );
        ending.prefixed(format_args!("the sandbox {} is dead", self.name)).with_remedy(remedy)
    }
}

impl Transport for Remote {
    fn open_socket(&self) -> Result<UnixStream> {
        self.send(&Request::Connect, &[])
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    /// One command's trouble does not end a sandbox that holds other work.
    fn explain(&self, symptom: &io::Error) -> Error {
        // Bytes that break the protocol are their own cause.
        if symptom.kind() != io::ErrorKind::InvalidData {
            match self.ask(&Request::Explain) {
                Err(error) => return error,
                Ok(Answer::Status(ref status)) if let Some(ending) = &status.ending => {
                    return self.ended(ending.clone());
                }
                Ok(Answer::Status(ref status)) if let Some(cause) = &status.connect_failure => return cause.clone(),
                Ok(_) => {}
            }
        }
        let remedy = format!("see `cinderbox logs {}`; if it stays so, remove it", self.name);
        Error::new(ErrorKind::GuestCrash, describe_symptom(symptom, self.timeout), remedy).caused_by(symptom)
    }

    fn extension(&self) -> Option<Duration> {
        let Ok(Answer::Status(status)) = self.ask(&Request::Status) else { return None };
        self.timeout.checked_sub(status.paused_ago?).filter(|left| !left.is_zero() && status.ending.is_none())
    }

    /// It waits for a save that is under way.
    fn kill(&self, id: u64) {
        let _ = self.ask_and_watch(&Request::Kill { id, after: Duration::ZERO }, &[]);
    }

    fn kill_later(&self, id: u64, after: Duration) -> Result<Option<UnixStream>> {
        self.send(&Request::Kill { id, after }, &[]).map(Some)
    }

    fn notice(&self, id: u64) -> Option<Notice> {
        match self.ask(&Request::Notice(id)) {
            Ok(Answer::Notice(notice)) => notice,
            _ => None,
        }
    }
}

/// For calls on files and jobs, whose errors of the kinds `NotFound` and `Limit` must speak of those.
struct ForCalls(Arc<Remote>);

impl Transport for ForCalls {
    fn open_socket(&self) -> Result<UnixStream> {
        self.0.open_socket().map_err(of_sandbox)
    }

    fn timeout(&self) -> Duration {
        self.0.timeout
    }

    fn explain(&self, symptom: &io::Error) -> Error {
        of_sandbox(self.0.explain(symptom))
    }

    fn extension(&self) -> Option<Duration> {
        self.0.extension()
    }
}

/// Keeps a sandbox that is gone from passing for a file that is.
pub fn of_sandbox(error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::Limit => error.with_kind(ErrorKind::Host),
        _ => error,
    }
}
