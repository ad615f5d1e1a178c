//! The supervisor's main thread: it keeps the deadlines and the status file, and sees to the sandbox's end.

use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::expiry::Deadline;
use super::idle::Idleness;
use super::state::Phase;
use super::wire::{Expiry, Stopped};
use super::{STATUS_INTERVAL, Supervisor, spawn};
use crate::audit::Reason;
use crate::base::{Context, Error, ErrorKind, Result, lock};
use crate::store::staging;
use crate::types::Report;
use crate::workspace::NamedWorkspace;

/// The status file is all that tells what a sandbox has used, if its supervisor is killed.
const STALEST_STATUS: Duration = Duration::from_secs(60);

impl Supervisor {
    /// Returns when the sandbox is stopped or has ended, which it does at the latest when its `liveness` socket closes.
    pub(super) fn serve(
        self: Arc<Self>,
        listener: UnixListener,
        liveness: Option<&'static UnixStream>,
        is_resumed: bool,
    ) {
        if let Err(error) = self.start_threads(listener, liveness).to("start a thread") {
            self.end(error);
        }
        let expired = self.watch(is_resumed);
        let _turn = lock(&self.turn);
        let abandoned = self.abandoned.load(Ordering::SeqCst);
        let Some(ending) = self.status().ending else { return };
        let report = Report::from(&ending);
        let reason = match ending.kind() {
            ErrorKind::Limit if expired => Reason::Ttl,
            ErrorKind::Limit => Reason::TimeLimit,
            ErrorKind::NotFound if abandoned => Reason::Abandoned,
            ErrorKind::NotFound => Reason::Removed,
            _ => Reason::of_ending(report.ending),
        };
        match self.instance() {
            Some(instance) => instance.end(reason, Some(&report), self.caught_up.load(Ordering::SeqCst)),
            None if expired || abandoned => self.record.log_end(&self.name, self.audit_id.clone(), reason),
            // It stays stopped, and whoever removes it logs that.
            None => return,
        }
        if expired || abandoned {
            let _ = staging::discard(&self.store, &self.folder.0);
        } else {
            let _ = self.folder.write_last_status(&self.status());
        }
        if abandoned {
            // A creator that was killed has left its checkpoints too.
            staging::sweep(&self.store);
        }
    }

    /// Ends the guest if there is one, and then the supervisor.
    pub(super) fn end(&self, reason: Error) {
        lock(&self.state).ending.get_or_insert(reason.clone());
        if let Some(instance) = self.instance() {
            instance.vm.monitor.end(reason);
        }
        self.ring();
    }

    /// Replaces the time to live, unless it has run out.
    pub(super) fn expire(&self, change: impl FnOnce(&Expiry) -> Expiry) -> Result<()> {
        let mut deadline = lock(&self.deadline);
        if deadline.left().is_zero() {
            return Err(Error::new(ErrorKind::NotFound, "the sandbox's time to live has run out", ""));
        }
        let (left, expiry) = (deadline.left(), change(&deadline.expiry()));
        *deadline = Deadline::new(expiry);
        let is_earlier = deadline.left() < left;
        drop(deadline);
        // The main thread finds a later time by itself, when it wakes for the earlier one.
        if is_earlier {
            self.ring();
        }
        Ok(())
    }

    /// Stores the time to live of a sandbox that has stopped, or is stopping, since that may outlive this process.
    pub(super) fn store_expiry(&self) -> Result<()> {
        let _turn = lock(&self.turn);
        let Some(stopped) = self.folder.stopped()? else { return Ok(()) };
        self.folder.mark_stopped(&Stopped { expiry: lock(&self.deadline).expiry(), ..stopped })
    }

    /// Returns when there is nothing left to supervise, and says whether that is because the time has run out.
    fn watch(self: &Arc<Self>, is_resumed: bool) -> bool {
        let (mut idleness, mut has_started) = (Idleness::default(), is_resumed);
        loop {
            let (left, ending) = (lock(&self.deadline).left(), lock(&self.state).ending.clone());
            let instance = match self.phase() {
                Phase::Stopped => return false,
                _ if let Some(ending) = ending => {
                    // A start may have been under way when it was first told.
                    let _turn = lock(&self.turn);
                    self.end(ending);
                    return false;
                }
                _ if left.is_zero() => return self.run_out(),
                Phase::Idle(dormant) => {
                    self.sleep(&dormant, left);
                    has_started = true;
                    continue;
                }
                Phase::Running(instance) => instance,
            };
            if std::mem::take(&mut has_started) {
                // After a loss of power it must not seem to be stopped still.
                let _ = self.folder.sync();
            }
            // A full disk only makes the logs of a dead sandbox older.
            let _ = self.folder.write_status(&self.status());
            let Some(until_idle) = self.stop_if_idle(&instance, &mut idleness) else { continue };
            let (monitor, left) = (&instance.vm.monitor, lock(&self.deadline).left());
            let wait = left.min(until_idle).min(self.enforce_time_limits()).min(STALEST_STATUS);
            if monitor.wait_for_news(wait) && monitor.wait_for_ending(STATUS_INTERVAL).is_some() {
                return false;
            }
        }
    }

    /// Stops or ends the sandbox, and says whether it has ended.
    fn run_out(&self) -> bool {
        let Expiry { save_as, stop_after, .. } = lock(&self.deadline).expiry();
        if let Some(name) = save_as {
            let _ = self.save_as(&name);
        }
        let _turn = lock(&self.turn);
        if stop_after.is_some() && self.stop().is_ok() {
            return false;
        }
        self.end(Error::new(ErrorKind::Limit, "its time to live ran out", "give it a longer --ttl"));
        true
    }

    fn start_threads(
        self: &Arc<Self>,
        listener: UnixListener,
        liveness: Option<&'static UnixStream>,
    ) -> io::Result<()> {
        if let Some(socket) = liveness {
            let supervisor = Arc::clone(self);
            spawn(move || supervisor.end_with(socket))?;
        }
        let supervisor = Arc::clone(self);
        spawn(move || supervisor.accept(&listener))
    }

    fn end_with(&self, mut liveness: &UnixStream) {
        // Nothing more is ever sent.
        let _ = liveness.read_exact(&mut [0]);
        self.abandoned.store(true, Ordering::SeqCst);
        // Nobody is left to tell of a failure.
        let _ = self.save_workspace();
        self.end(Error::new(ErrorKind::NotFound, "the sandbox was removed", ""));
    }

    fn save_workspace(&self) -> Result<()> {
        let is_wanted = self.record.terms.save_if_abandoned == Some(true) && self.status().ending.is_none();
        let Some(workspace) = self.record.workspace(&self.store).filter(|_| is_wanted) else { return Ok(()) };
        let guest = self.guest()?;
        NamedWorkspace::open(workspace, &self.folder.0, (*guest).clone())?.conclude(&self.name, false).map(drop)
    }
}
