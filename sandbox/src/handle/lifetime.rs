//! A named sandbox's life: refreshing it for a new user, moving its end, and removing it.

use std::time::{Duration, Instant};

use super::Sandbox;
use super::remote::{Remote, SUPERVISOR_TIMEOUT};
use crate::base::{Error, ErrorKind, Result};
use crate::store::{check_name, staging};
use crate::supervisor::wire::Request;

impl Sandbox {
    /// Whether its supervisor lives. Unlike [`info`](Self::info), this wakes no process and never waits.
    pub fn is_running(&self) -> bool {
        !self.record.is_lost() && self.remote.folder.is_occupied()
    }

    /// Removes the sandbox `ttl` from now, unless its time to live has run out already. With `save_as` it is first
    /// saved as that snapshot, if that can be done. Forks still get the time to live that it was created with.
    pub fn set_ttl(&self, ttl: Duration, save_as: Option<&str>) -> Result<()> {
        save_as.map(|name| check_name("snapshot", name)).transpose()?;
        self.remote.ask(&Request::Expire { ttl, save_as: save_as.map(Into::into) }).map(drop)
    }

    /// Sets the guest's clock and reseeds its kernel's generator, as a start does. It fails if the guest does not answer.
    pub fn refresh(&self) -> Result<()> {
        self.remote.ask_and_watch(&Request::Wake, &[]).map(drop)
    }

    /// Ends the sandbox if it runs, and removes it. Its snapshots and forks stay.
    pub fn remove(&self) -> Result<()> {
        let (Remote { name, folder, host, .. }, store) = (&*self.remote, &self.store);
        if !host.is_this_host() {
            let remedy = format!("remove it there; if that host is gone, use `cinderbox rm --force {name}`");
            return Err(Error::invalid(format!("the sandbox {name} belongs to the host {}", host.name), remedy));
        }
        let is_replaced = || folder.record().is_ok_and(|record| record.id != self.record.id);
        if !is_replaced() {
            self.remote.end(Error::new(ErrorKind::NotFound, "the sandbox was removed", ""));
        }
        let began = Instant::now();
        while !is_replaced() && !folder.remove_if_free(store)? {
            if began.elapsed() > 2 * SUPERVISOR_TIMEOUT {
                let remedy = "its supervisor may be stuck in the host's kernel; try again later";
                return Err(Error::new(ErrorKind::Host, format!("the sandbox {name} does not end"), remedy));
            } else if began.elapsed() > SUPERVISOR_TIMEOUT {
                let _ = self.remote.kill_supervisor();
            }
            std::thread::sleep((began.elapsed() / 4).max(Duration::from_micros(200)));
        }
        Ok(())
    }

    /// Like [`remove`](Self::remove), but a sandbox of another host is struck from the store without being ended.
    pub fn force_remove(&self) -> Result<()> {
        match self.record.host.is_this_host() {
            true => self.remove(),
            false => staging::discard(&self.store, &self.remote.folder.0),
        }
    }
}
