//! The sandbox's socket, and what each request on it does.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cinderbox_protocol::AGENT_PORT;
use cinderbox_vmm::control::{self, Command};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::expiry::Expiry;
use super::wire::{Answer, Request};
use super::{STATUS_INTERVAL, Supervisor, spawn};
use crate::agent::Transport;
use crate::audit::Invocation;
use crate::base::{Error, ErrorKind, Result, lock, path_from_bytes};

impl Supervisor {
    pub(super) fn accept(self: Arc<Self>, listener: &UnixListener) {
        for client in listener.incoming() {
            let supervisor = Arc::clone(&self);
            let served = client.and_then(|client| {
                // A client sends its request as it connects. One that has been stopped is left to a thread.
                let prompt = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
                let has_spoken =
                    rustix::event::poll(&mut [PollFd::new(&client, PollFlags::IN)], Some(&prompt)) == Ok(1);
                match has_spoken.then(|| control::receive(&client)) {
                    // Every `exec` waits for this one, and a thread would take longer to start than it does.
                    Some(Ok(Some((Request::Connect, _)))) if !lock(&self.pause).is_on => {
                        self.connect(&client);
                        Ok(())
                    }
                    Some(Ok(Some((Request::Expire { ttl, save_as }, _)))) => {
                        control::send(&client, &self.expire(ttl, save_as), &[]).or(Ok(()))
                    }
                    early => {
                        spawn(move || supervisor.answer(&client, early.unwrap_or_else(|| control::receive(&client))))
                    }
                }
            });
            if let Err(error) = served {
                // Out of descriptors or threads, until other clients finish.
                self.instance.vm.monitor.note_connect_failure(Error::io("take another client of the sandbox", &error));
                std::thread::sleep(STATUS_INTERVAL);
            }
        }
    }

    /// A failure closes the connection, and the client then asks why.
    fn connect(&self, client: &UnixStream) {
        let monitor = &self.instance.vm.monitor;
        if let Err(cause) = monitor.send(&Command::Connect { port: AGENT_PORT }, &[client.as_fd()]) {
            monitor.note_connect_failure(cause);
        }
    }

    fn answer(&self, client: &UnixStream, received: std::io::Result<Option<(Request, Vec<OwnedFd>)>>) {
        let (request, _staging_lock) = match received {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(_) => {
                let error = Error::invalid("the sandbox's supervisor is older than this request", "create it again");
                return drop(control::send(client, &Answer::Failed(error), &[]));
            }
        };
        let answer = match request {
            Request::Connect => {
                // A monitor that is saving reads no commands, and too many would fill its socket.
                drop(self.resumed.wait_while(lock(&self.pause), |pause| pause.is_on));
                return self.connect(client);
            }
            Request::Save { folder, copy_ahead } => {
                self.save(path_from_bytes(&folder), copy_ahead == Some(true)).into()
            }
            Request::Expire { ttl, save_as } => self.expire(ttl, save_as),
            Request::Wake => self.wake().into(),
            Request::Kill { id, after } => {
                if !is_cancelled(client, after) {
                    self.kill(id);
                }
                Answer::Done
            }
            Request::Status => Answer::Status(self.status().into()),
            Request::Grants => Answer::Grants(self.instance.gateway.grants().into()),
            Request::Allow(rules) => self.instance.gateway.set_rules(rules).into(),
            Request::Notice(id) => Answer::Notice(self.instance.gateway.notice(id)),
            Request::Denials(since) => Answer::Denials(self.instance.gateway.denials_since(since)),
            Request::Explain => {
                self.instance.vm.monitor.wait_for_ending(Duration::from_secs(2));
                Answer::Status(self.status().into())
            }
            Request::End(reason) => {
                // A limit does not wait for the guest, but a removal can.
                if let (Some(audit), ErrorKind::NotFound) = (&self.instance.audit, reason.kind()) {
                    self.caught_up.fetch_or(audit.catch_up(), Ordering::SeqCst);
                }
                self.instance.vm.monitor.end(reason);
                Answer::Done
            }
            Request::Command(invocation) => self.log_command(invocation, client).into(),
            Request::Notes(notes) => {
                if let Some(audit) = &self.instance.audit {
                    notes.into_iter().for_each(|note| audit.log().note(&note.into()));
                }
                Answer::Done
            }
        };
        let _ = control::send(client, &answer, &[]);
    }

    fn kill(&self, id: u64) {
        // A guest that is paused for a save cannot confirm.
        let _turn = lock(&self.saving);
        self.instance.kill(id);
    }

    /// Logs a command and its ending. It returns when the command has ended, or its `client` has.
    fn log_command(&self, invocation: Invocation, client: &UnixStream) -> Result<()> {
        let Some(audit) = &self.instance.audit else { return Ok(()) };
        let command = audit.command(invocation)?;
        let outcome = control::send(client, &Answer::Done, &[]).and_then(|()| control::receive(client));
        // Otherwise the sandbox's end speaks for its commands.
        if self.instance.vm.monitor.ending().is_none() {
            audit.command_ended(command, outcome.ok().flatten().map(|(outcome, _)| outcome));
        }
        Ok(())
    }

    fn expire(&self, ttl: Duration, save_as: Option<String>) -> Answer {
        let mut expiry = lock(&self.expiry);
        if expiry.left().is_zero() {
            return Answer::Failed(Error::new(ErrorKind::NotFound, "the sandbox's time to live has run out", ""));
        }
        let earlier = std::mem::replace(&mut *expiry, Expiry::after(Some(ttl), save_as));
        drop(expiry);
        // `serve` finds a later time by itself, when it wakes for the earlier one.
        if ttl < earlier.left() {
            self.instance.vm.monitor.make_news();
        }
        Answer::Done
    }

    fn wake(&self) -> Result<()> {
        // Waking thaws the guest's processes, which a save has frozen.
        let _turn = lock(&self.saving);
        self.instance.wake(self.instance.connect()?.undiagnosed())
    }
}

/// Waits for `time`, unless `client` cancels that with a byte. If it only hangs up, the timer runs on.
fn is_cancelled(mut client: &UnixStream, time: Duration) -> bool {
    let began = Instant::now();
    let cancelled = client.set_read_timeout(Some(time)).and_then(|()| client.read_exact(&mut [0])).is_ok();
    if !cancelled {
        std::thread::sleep(time.saturating_sub(began.elapsed()));
    }
    cancelled
}
