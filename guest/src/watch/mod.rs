//! Tells the host of new processes and of limits that were hit, for its audit log.
//!
//! None of this exists until the host asks, and all of it ends with the connection, as it does in a restored guest.
//! No thread has a timer, and none waits for the host.

mod connector;
mod limits;
mod outbox;
mod process;

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, Scope};

use cinderbox_protocol::{Reply, Request};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::thread::CpuSet;

use crate::connection::Connection;
use crate::error::{Context, Error, Result};
use crate::events::{Poller, Source};
use crate::launch::scheduling;
use connector::Tap;
pub use limits::Limits;
use outbox::Outbox;

const STACK_SIZE: usize = 64 << 10;

struct Watcher {
    outbox: Mutex<Outbox>,
    limits: Mutex<Limits>,
}

/// Answers a request to watch, and serves its `connection` from then on. Without a thread, the host sees it close.
#[cold]
#[inline(never)]
pub fn begin(connection: Connection, limits: Limits) {
    let _ = thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
        let watcher = Watcher { outbox: Mutex::new(Outbox::new(connection)), limits: Mutex::new(limits) };
        if let Err(error) = watcher.run() {
            lock(&watcher.outbox).answer(&error.into());
        }
    });
}

impl Watcher {
    fn run(&self) -> Result<()> {
        let poller = Poller::new()?;
        poller.watch(&lock(&self.outbox).connection, Source::Connection(0))?;
        lock(&self.limits).register(&poller)?;
        let taps = Tap::one_per_cpu()?;
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).or_cannot("create an eventfd")?;
        thread::scope(|scope| {
            let started = taps.iter().try_for_each(|tap| self.start_catcher(scope, tap, &stop));
            let outcome = started.and_then(|()| self.serve(&poller, &taps));
            let _ = rustix::io::write(&stop, &1u64.to_ne_bytes());
            outcome
        })
    }

    /// Starts a real-time thread on the tap's CPU. It preempts a process that has just called `execve` there, and so
    /// reads its arguments before its first instruction. From another CPU it would lose the race with a short program.
    fn start_catcher<'a>(&'a self, scope: &'a Scope<'a, '_>, tap: &'a Tap, stop: &'a OwnedFd) -> Result<()> {
        let (ready, readiness) = mpsc::sync_channel(1);
        let catcher = move || {
            let mut cpus = CpuSet::new();
            cpus.set(tap.cpu);
            let _ = ready.send(rustix::thread::sched_setaffinity(None, &cpus).and(scheduling::become_real_time()));
            let mut sources = [PollFd::new(stop, PollFlags::IN), PollFd::new(tap, PollFlags::IN)];
            while matches!(rustix::event::poll(&mut sources, None), Ok(_) | Err(Errno::INTR))
                && sources[0].revents().is_empty()
            {
                self.drain(tap);
            }
        };
        thread::Builder::new().stack_size(STACK_SIZE).spawn_scoped(scope, catcher).or_cannot("start a thread")?;
        readiness.recv().unwrap_or(Err(Errno::SRCH)).or_cannot("give a thread real-time priority")
    }

    /// Returns when the host has gone.
    fn serve(&self, poller: &Poller, taps: &[Tap]) -> Result<()> {
        lock(&self.outbox).open();
        let mut events = [MaybeUninit::uninit(); 4];
        loop {
            for (source, flags) in poller.wait(&mut events, None)? {
                if source == Source::Connection(0) {
                    lock(&self.outbox).connection.notice(flags);
                }
            }
            self.check_limits();
            while let Some(request) = self.next_request() {
                let reply = match request {
                    Ok(Request::CatchUp) => {
                        taps.iter().for_each(|tap| self.drain(tap));
                        Reply::Done
                    }
                    _ => Error::other("this connection carries only observations").into(),
                };
                lock(&self.outbox).answer(&reply);
            }
            let mut outbox = lock(&self.outbox);
            outbox.flush();
            if outbox.connection.is_broken() || outbox.connection.has_ended() {
                return Ok(());
            }
        }
    }

    fn next_request(&self) -> Option<Result<Request>> {
        lock(&self.outbox).connection.next_request()
    }

    fn drain(&self, tap: &Tap) {
        let lost = tap.drain(|birth| {
            let process = process::describe(birth);
            lock(&self.outbox).report(process);
        });
        lock(&self.outbox).count_dropped(lost);
        // A full disk raises no event. This catches it before the next program can clean up.
        self.check_limits();
    }

    fn check_limits(&self) {
        lock(&self.limits).check(|limit, count| lock(&self.outbox).count_hits(limit, count));
    }
}

/// A panic ends the guest, so no lock is ever poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
