//! The sandbox's socket, and what each request on it does.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cinderbox_vmm::control;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::state::Phase;
use super::wire::{Answer, Expiry, Note, Request};
use super::{STATUS_INTERVAL, Supervisor, spawn};
use crate::audit::Invocation;
use crate::base::{Error, ErrorKind, Result, lock, path_from_bytes};
use crate::instance::Instance;
use crate::types::Update;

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
                    Some(Ok(Some((Request::Connect, _)))) if let Some(guest) = self.ready_guest() => {
                        self.connect(&guest, &client);
                        Ok(())
                    }
                    Some(Ok(Some((Request::Expire { ttl, save_as }, _)))) if let Some(_guest) = self.ready_guest() => {
                        let answer = Answer::from(self.expire(|_| Expiry::after(Some(ttl), save_as)));
                        control::send(&client, &answer, &[]).or(Ok(()))
                    }
                    early => {
                        spawn(move || supervisor.answer(&client, early.unwrap_or_else(|| control::receive(&client))))
                    }
                }
            });
            if let Err(error) = served {
                // Out of descriptors or threads, until other clients finish.
                lock(&self.state).note_failure(Error::io("take another client of the sandbox", &error));
                std::thread::sleep(STATUS_INTERVAL);
            }
        }
    }

    /// A failure closes the connection, and the client then asks why.
    fn connect(&self, guest: &Instance, client: &UnixStream) {
        if let Err(cause) = guest.vm.monitor.connect_client(client.as_fd(), self.record.terms.idle_stop.is_some()) {
            guest.vm.monitor.note_connect_failure(cause);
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
        let gateway = self.instance().map(|instance| Arc::clone(&instance.gateway));
        let answer = match request {
            Request::Connect => {
                return match self.guest() {
                    Ok(guest) => self.connect(&guest, client),
                    Err(cause) => lock(&self.state).note_failure(cause),
                };
            }
            Request::Save { folder, copy_ahead } => {
                self.save(path_from_bytes(&folder), copy_ahead == Some(true)).into()
            }
            Request::Stop => {
                // The main thread waits for the turn, and so for the answer to leave.
                let _turn = lock(&self.turn);
                let _ = control::send(client, &Answer::from(self.stop()), &[]);
                return self.ring();
            }
            Request::Start => self.guest().map(drop).into(),
            Request::Expire { ttl, save_as } => self.set_expiry(Expiry::after(Some(ttl), save_as)).into(),
            Request::StopAfter(time) => self.set_expiry(Expiry::stopping_after(time)).into(),
            Request::Update(update) => self.update(&update).into(),
            Request::Wake => self.wake().into(),
            Request::Kill { id, after } => self.limit_time(id, after, client).into(),
            Request::Status => Answer::Status(self.status().into()),
            Request::Grants => match self.phase() {
                Phase::Running(instance) => Answer::Grants(instance.gateway.grants().into()),
                Phase::Idle(dormant) => Answer::Grants(dormant.grants.clone().into()),
                Phase::Stopped => Answer::Failed(self.folder.was_stopped()),
            },
            Request::Allow(rules) => {
                self.guest_alone().and_then(|(guest, _turn)| guest.gateway.set_rules(rules)).into()
            }
            Request::Notice(id) => Answer::Notice(gateway.and_then(|gateway| gateway.notice(id))),
            Request::Denials(since) => Answer::Denials(gateway.map(|it| it.denials_since(since)).unwrap_or_default()),
            Request::Explain => self.explain(),
            Request::End(reason) => {
                // A limit does not wait for the guest, but a removal can.
                let audit = self.instance().and_then(|instance| instance.audit.clone());
                if let (Some(audit), ErrorKind::NotFound) = (audit, reason.kind()) {
                    self.caught_up.fetch_or(audit.catch_up(), Ordering::SeqCst);
                }
                self.end(reason);
                Answer::Done
            }
            Request::Command(invocation) => self.log_command(invocation, client).into(),
            Request::Notes(notes) => self.log_notes(notes).into(),
        };
        let _ = control::send(client, &answer, &[]);
    }

    fn explain(&self) -> Answer {
        if let Some(instance) = self.instance() {
            instance.vm.monitor.wait_for_ending(Duration::from_secs(2));
        }
        match self.phase() {
            Phase::Stopped => Answer::Failed(self.folder.was_stopped()),
            _ => Answer::Status(self.status().into()),
        }
    }

    fn set_expiry(&self, expiry: Expiry) -> Result<()> {
        self.expire(|_| expiry)?;
        if self.ready_guest().is_some() { Ok(()) } else { self.store_expiry() }
    }

    fn update(&self, update: &Update) -> Result<()> {
        let (guest, _turn) = self.guest_alone()?;
        self.expire(Expiry::clone)?;
        guest.gateway.update(update)?;
        if !update.publish.is_empty() {
            guest.vm.monitor.knock();
        }
        update.ttl.map_or(Ok(()), |ttl| self.expire(|expiry| expiry.moved(ttl)))
    }

    /// Logs a command and its ending. It returns when the command has ended, or its `client` has.
    fn log_command(&self, invocation: Invocation, client: &UnixStream) -> Result<()> {
        let guest = self.guest()?;
        let Some(audit) = &guest.audit else { return Ok(()) };
        let command = audit.command(invocation)?;
        let outcome = control::send(client, &Answer::Done, &[]).and_then(|()| control::receive(client));
        // Otherwise the sandbox's end speaks for its commands.
        if guest.vm.monitor.ending().is_none() {
            audit.command_ended(command, outcome.ok().flatten().map(|(outcome, _)| outcome));
        }
        Ok(())
    }

    fn log_notes(&self, notes: Vec<Note>) -> Result<()> {
        let log = match self.instance() {
            Some(instance) => instance.audit.as_ref().map(|audit| Arc::clone(audit.log())),
            None => self.record.open_log(&self.name, self.audit_id.clone())?.map(Arc::new),
        };
        if let Some(log) = log {
            notes.into_iter().for_each(|note| log.note(&note.into()));
        }
        Ok(())
    }

    fn wake(&self) -> Result<()> {
        // Waking thaws the guest's processes, which a save has frozen.
        let (guest, _turn) = self.guest_alone()?;
        guest.wake(guest.connect()?.undiagnosed())
    }
}
