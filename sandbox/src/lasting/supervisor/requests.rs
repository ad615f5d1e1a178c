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

use super::{STATUS_INTERVAL, Supervisor, spawn};
use crate::command::path;
use crate::lasting::audited;
use crate::lasting::lifetime::Expiry;
use crate::lasting::wire::{Answer, Request};
use crate::link::Link;
use crate::{Error, ErrorKind, Result, lock};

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
                    Some(Ok(Some((Request::Connect, _)))) => {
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
            if served.is_err() {
                // Out of descriptors or threads, until other clients finish.
                std::thread::sleep(STATUS_INTERVAL);
            }
        }
    }

    /// A failure closes the connection, and the client then asks why.
    fn connect(&self, client: &UnixStream) {
        let _ = self.vm.monitor.send(&Command::Connect { port: AGENT_PORT }, &[client.as_fd()]);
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
            Request::Connect => return self.connect(client),
            Request::Save { folder } => self.save(path(&folder)).into(),
            Request::Expire { ttl, save_as } => self.expire(ttl, save_as),
            Request::Wake => self.wake().into(),
            Request::Kill { id, after } => {
                if !is_reprieved(client, after) {
                    self.kill(id);
                }
                Answer::Done
            }
            Request::Status => Answer::Status(self.status().into()),
            Request::Grants => Answer::Grants(self.gateway.grants().into()),
            Request::Allow(rules) => self.gateway.set_rules(rules).into(),
            Request::Notice(id) => Answer::Notice(self.gateway.notice(id)),
            Request::Explain => {
                self.vm.monitor.wait_for_ending(Duration::from_secs(2));
                Answer::Status(self.status().into())
            }
            Request::End(reason) => {
                // A limit does not wait for the guest, but a removal can.
                if let (Some(audit), ErrorKind::NotFound) = (&self.audit, reason.kind()) {
                    self.caught_up.fetch_or(audit.catch_up(), Ordering::SeqCst);
                }
                self.vm.monitor.end(reason);
                Answer::Done
            }
            Request::Command(invocation) => {
                let follow = |audit| audited::follow(audit, invocation, client, || self.vm.monitor.ending().is_none());
                self.audit.as_ref().map_or(Ok(()), follow).into()
            }
            Request::Notes(notes) => {
                if let Some(audit) = &self.audit {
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
        if !self.vm.confirms_kill(id) {
            self.vm.kill(id);
        }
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
            self.vm.monitor.make_news();
        }
        Answer::Done
    }

    fn wake(&self) -> Result<()> {
        // Waking thaws the guest's processes, which a save has frozen.
        let _turn = lock(&self.saving);
        let (mut agent, name) = (self.vm.connect()?, self.folder.0.file_name().unwrap_or_default().to_string_lossy());
        agent.stream().deadline = Instant::now().checked_add(self.vm.monitor.patience());
        agent.send([self.vm.wake(&name)]).and_then(|()| agent.expect_awake()).map_err(|symptom| {
            Error::new(ErrorKind::GuestCrash, crate::agent::describe(&symptom, self.vm.monitor.patience()), "")
        })
    }
}

/// Waits for `time`, unless a byte comes from `client` first. A client that dies has granted nothing.
fn is_reprieved(mut client: &UnixStream, time: Duration) -> bool {
    let began = Instant::now();
    let reprieved = client.set_read_timeout(Some(time)).and_then(|()| client.read_exact(&mut [0])).is_ok();
    if !reprieved {
        std::thread::sleep(time.saturating_sub(began.elapsed()));
    }
    reprieved
}
