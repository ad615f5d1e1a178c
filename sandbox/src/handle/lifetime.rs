//! A named sandbox's life: refreshing it for a new user, moving its end, and removing it.

use std::time::{Duration, Instant};

use super::Sandbox;
use super::remote::{Remote, SUPERVISOR_TIMEOUT};
use crate::audit::Reason;
use crate::base::{Error, ErrorKind, Result, now};
use crate::store::{check_name, staging};
use crate::supervisor::wire::{Expiry, Request, Stopped};

impl Sandbox {
    /// Whether it runs, or has stopped for being idle and has kept its supervisor. Unlike [`info`](Self::info), this
    /// wakes no process and never waits.
    pub fn is_running(&self) -> bool {
        !self.record.is_lost() && self.remote.folder.is_occupied()
    }

    /// Removes the sandbox `ttl` from now, unless its time to live has run out already. With `save_as` it is first
    /// saved as that snapshot, if that can be done. Forks still get the time to live that it was created with.
    pub fn set_ttl(&self, ttl: Duration, save_as: Option<&str>) -> Result<()> {
        save_as.map(|name| check_name("snapshot", name)).transpose()?;
        let save_as = save_as.map(String::from);
        self.ask_or_edit(&Request::Expire { ttl, save_as: save_as.clone() }, |stopped| {
            stopped.expiry = Expiry::after(Some(ttl), save_as.clone());
            Ok(())
        })
    }

    /// Replaces the time to live: `time` from now the sandbox is stopped, or removed if that fails. It then stays for
    /// good, and each start gives it the same time again.
    pub fn stop_after(&self, time: Duration) -> Result<()> {
        self.ask_or_edit(&Request::StopAfter(time), |stopped| {
            stopped.expiry = Expiry::stopping_after(time);
            Ok(())
        })
    }

    /// Sets the guest's clock and reseeds its kernel's generator, as a start does. It fails if the guest does not answer.
    pub fn refresh(&self) -> Result<()> {
        self.remote.ask_and_watch(&Request::Wake, &[]).map(drop)
    }

    /// Ends the sandbox if it runs, and removes it. Its snapshots and forks stay.
    pub fn remove(&self) -> Result<()> {
        let (Remote { name, folder, .. }, store) = (&*self.remote, &self.store);
        if !self.is_ours() {
            let remedy = format!("remove it there; if that host is gone, use `cinderbox rm --force {name}`");
            let host = self.remote.host().name;
            return Err(Error::invalid(format!("the sandbox {name} belongs to the host {host}"), remedy));
        }
        let is_replaced = || folder.record().is_ok_and(|record| record.id != self.record.id);
        let end = || self.remote.end(Error::new(ErrorKind::NotFound, "the sandbox was removed", ""));
        let log_end = || {
            if let Some(stopped) = self.remote.stopped() {
                self.record.log_end(name, stopped.audit_id, Reason::Removed);
            }
            true
        };
        if !is_replaced() {
            end();
        }
        let began = Instant::now();
        while !is_replaced() && !folder.remove_if_free(store, log_end)? {
            if began.elapsed() > 2 * SUPERVISOR_TIMEOUT {
                let remedy = "its supervisor may be stuck in the host's kernel; try again later";
                return Err(Error::new(ErrorKind::Host, format!("the sandbox {name} does not end"), remedy));
            } else if began.elapsed() > SUPERVISOR_TIMEOUT {
                let _ = self.remote.kill_supervisor();
            } else if began.elapsed() > Duration::from_millis(100) {
                // A start may have been under way.
                end();
            }
            std::thread::sleep((began.elapsed() / 4).max(Duration::from_micros(200)));
        }
        Ok(())
    }

    /// Like [`remove`](Self::remove), but a sandbox of another host is struck from the store without being ended.
    pub fn force_remove(&self) -> Result<()> {
        match self.is_ours() {
            true => self.remove(),
            false => staging::discard(&self.store, &self.remote.folder.0),
        }
    }

    /// Whether this host can tell what has become of it. Any host can, of one that is stopped and has no supervisor.
    pub(super) fn is_ours(&self) -> bool {
        self.remote.is_on_this_host() || self.remote.stopped().is_some()
    }

    /// Does what the supervisor would have done, had the sandbox one. Says whether it is gone.
    pub(super) fn remove_if_expired(&self) -> bool {
        let expired = || self.remote.stopped().filter(|it| it.removal_time().is_some_and(|time| time <= now()));
        let Some(Stopped { expiry, audit_id, .. }) = expired().filter(|_| !self.is_running()) else { return false };
        if let Some(name) = expiry.save_as {
            let _ = self.save(&name);
        }
        let may_go = || expired().inspect(|_| self.record.log_end(self.name(), audit_id, Reason::Ttl)).is_some();
        self.remote.folder.remove_if_free(&self.store, may_go).unwrap_or(false)
    }
}
