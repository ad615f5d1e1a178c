//! The way to a sandbox that another process supervises.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use cinderbox_vmm::control;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{PidfdFlags, Signal};

use super::folder::Folder;
use super::wire::{Answer, HostId, Request, Status};
use crate::agent::Connection;
use crate::gateway::Notice;
use crate::link::Link;
use crate::{Error, ErrorKind, Result, Usage};

/// How long a supervisor gets for an answer that needs no work.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Remote {
    pub name: String,
    pub folder: Folder,
    pub host: HostId,
    /// How long the guest may take to answer.
    pub patience: Duration,
}

impl Remote {
    pub fn ask(&self, request: &Request, files: &[BorrowedFd<'_>], patience: Option<Duration>) -> Result<Answer> {
        self.receive(&self.send(request, files)?, patience)
    }

    pub fn receive(&self, socket: &UnixStream, patience: Option<Duration>) -> Result<Answer> {
        match socket.set_read_timeout(patience).and_then(|()| control::receive(socket)) {
            Ok(Some((Answer::Failed(error), _))) => Err(error),
            Ok(Some((answer, _))) => Ok(answer),
            Ok(None) => Err(self.unreachable(&io::ErrorKind::UnexpectedEof.into())),
            Err(error) => Err(self.unreachable(&error)),
        }
    }

    /// The supervisor's own word if it answers, and otherwise its last.
    pub fn status(&self) -> Status {
        match self.ask(&Request::Status, &[], Some(PATIENCE)) {
            Ok(Answer::Status(status)) => *status,
            _ => self.folder.last_status(),
        }
    }

    pub fn end(&self, reason: Error) {
        if self.ask(&Request::End(reason), &[], Some(PATIENCE)).is_err() {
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
        let sent = self.folder.connect().and_then(|socket| control::send(&socket, request, files).map(|()| socket));
        sent.map_err(|error| self.unreachable(&error))
    }

    /// Why the supervisor gave no answer.
    fn unreachable(&self, symptom: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof, WouldBlock};
        let Self { name, host, .. } = self;
        let remove = format!("remove it with `cinderbox rm {name}`");
        if !self.folder.0.exists() {
            Error::new(ErrorKind::NotFound, format!("the sandbox {name} was removed, or its time to live ran out"), "")
        } else if !host.is_this_host() {
            Error::invalid(format!("the sandbox {name} belongs to the host {}", host.name), "run the command there")
        } else if let Some(ending) = self.folder.last_status().ending {
            self.ended(ending)
        } else if symptom.kind() == WouldBlock {
            Error::new(ErrorKind::Host, format!("the supervisor of the sandbox {name} does not answer"), remove)
        } else if matches!(symptom.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotFound | UnexpectedEof)
        {
            Error::new(ErrorKind::Host, format!("the sandbox {name} is dead: its supervisor was killed"), remove)
        } else {
            Error::io(format_args!("reach the sandbox {name}"), symptom)
        }
    }

    fn ended(&self, ending: Error) -> Error {
        let remedy = format!("see `cinderbox logs {0}`, and remove it with `cinderbox rm {0}`", self.name);
        ending.prefixed(format_args!("the sandbox {} is dead", self.name)).with_remedy(remedy)
    }
}

impl Link for Remote {
    fn connect(&self) -> Result<Connection> {
        Ok(Connection::new(self.send(&Request::Connect, &[])?, self.patience))
    }

    /// One command's trouble does not end a sandbox that holds other work.
    fn explain(&self, symptom: &io::Error) -> Error {
        match self.ask(&Request::Explain, &[], Some(PATIENCE)) {
            Err(error) => error,
            Ok(Answer::Status(ref status)) if let Some(ending) = &status.ending => self.ended(ending.clone()),
            Ok(_) => {
                let remedy = format!("see `cinderbox logs {}`; if it stays so, remove it", self.name);
                Error::new(ErrorKind::GuestCrash, crate::agent::describe(symptom, self.patience), remedy)
            }
        }
    }

    /// A save may be under way. A supervisor that takes longer still finds the request when it gets to it.
    fn kill(&self, id: u64) {
        let _ =
            self.ask(&Request::Kill { id, after: Duration::ZERO }, &[], Some(self.patience.saturating_add(PATIENCE)));
    }

    fn kill_later(&self, id: u64, after: Duration) -> Result<Option<UnixStream>> {
        self.send(&Request::Kill { id, after }, &[]).map(Some)
    }

    fn notice(&self, id: u64) -> Option<Notice> {
        match self.ask(&Request::Notice(id), &[], Some(PATIENCE)) {
            Ok(Answer::Notice(notice)) => notice,
            _ => None,
        }
    }

    fn usage(&self) -> Option<Usage> {
        None
    }
}
