//! `--idle-stop`: finding that nothing uses the guest, and waiting without one for a client of a published port.

use std::time::{Duration, Instant};

use cinderbox_protocol::{Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::state::Dormant;
use super::{STATUS_INTERVAL, Supervisor};
use crate::agent::Frame;
use crate::base::lock;
use crate::instance::Instance;

/// After a stop has failed, as on a full disk. Each try pauses the guest.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// What the main thread remembers between two looks.
#[derive(Default)]
pub struct Idleness {
    /// Only the guest knows when a job ends, so the time counts from the first look that finds none.
    had_jobs: bool,
    failed: Option<Instant>,
}

impl Supervisor {
    /// Stops the sandbox if it has been idle for long enough. Otherwise returns when to look again.
    pub(super) fn stop_if_idle(&self, instance: &Instance, idleness: &mut Idleness) -> Option<Duration> {
        let Some(limit) = self.record.terms.idle_stop else { return Some(Duration::MAX) };
        let quiet_for = || {
            let state = lock(&self.state);
            let unused_for = if state.users == 0 { state.last_used.elapsed() } else { Duration::ZERO };
            drop(state);
            unused_for.min(instance.vm.monitor.quiet_for()).min(instance.gateway.quiet_for())
        };
        let resting = idleness.failed.map_or(Duration::ZERO, |time| RETRY_AFTER.saturating_sub(time.elapsed()));
        let left = limit.saturating_sub(quiet_for()).max(resting);
        if !left.is_zero() {
            return Some(left.max(STATUS_INTERVAL));
        }
        let _turn = lock(&self.turn);
        self.instance()?;
        // From here on nobody gets in, so what is idle at the second look stays so.
        lock(&self.state).pause.is_on = true;
        instance.gateway.hold_clients(true);
        let has_jobs = runs_jobs(instance);
        if std::mem::replace(&mut idleness.had_jobs, has_jobs) || has_jobs || quiet_for() < limit {
            instance.gateway.hold_clients(false);
            lock(&self.state).last_used = Instant::now();
            self.end_pause(None);
            return Some(limit.max(STATUS_INTERVAL));
        }
        let error = self.put_away(instance, true).err()?;
        instance.vm.monitor.note(format!("the idle sandbox goes on, because it cannot be saved: {}", error.summary()));
        idleness.failed = Some(Instant::now());
        Some(RETRY_AFTER)
    }

    /// Waits for the bell or for `limit`. A client of a published port starts the guest.
    pub(super) fn sleep(&self, dormant: &Dormant, limit: Duration) {
        let listeners = dormant.published.iter().map(|port| PollFd::new(&*port.listener, PollFlags::IN));
        let mut sources: Vec<_> = listeners.chain([PollFd::new(&self.bell, PollFlags::IN)]).collect();
        let _ = rustix::event::poll(&mut sources, Timespec::try_from(limit).ok().as_ref());
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let has_client = sources[..dormant.published.len()].iter().any(|source| !source.revents().is_empty());
        if has_client && let Err(error) = self.start_again() {
            let mut status = self.folder.last_status();
            status.log = format!("a client of a published port could not start it: {}\n", error.summary());
            let _ = self.folder.write_status(&status);
            dormant.published.iter().for_each(|port| drop(port.listener.accept()));
            std::thread::sleep(STATUS_INTERVAL);
        }
    }
}

/// A guest that lies or does not answer only keeps itself running, as it could with a job.
fn runs_jobs(instance: &Instance) -> bool {
    let ask = || {
        let connection = instance.connect().ok()?;
        let grace = connection.grace();
        let mut connection = connection.undiagnosed().with_timeout(grace);
        connection.send(&[Request::Jobs]).ok()?;
        connection.frame().ok()
    };
    // Jobs come first, so the first frame tells. An agent that is too old for them fails.
    !matches!(ask(), Some(Frame::Reply(Reply::Done | Reply::Failed { .. })))
}
