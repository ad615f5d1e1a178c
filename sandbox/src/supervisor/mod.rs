//! The detached process that keeps one named sandbox: it serves the sandbox's socket and enforces its lifetime.
//!
//! There is no daemon. Each sandbox has a supervisor of its own, and a [`folder`] through which anyone finds it. One that
//! is stopped has only the folder, unless it stopped for being idle.

mod expiry;
pub mod folder;
mod idle;
mod lifetime;
#[cfg(test)]
mod recorded;
mod requests;
mod save;
mod start;
mod state;
mod stop;
mod time_limits;
pub mod wire;

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use cinderbox_vmm::control;
use rustix::process::{Resource, Rlimit};

use self::expiry::Deadline;
use self::folder::Folder;
use self::state::State;
use self::time_limits::TimeLimits;
use self::wire::{Answer, Plan, Record};
use crate::audit::Reason;
use crate::base::Result;
use crate::store::{Store, staging};

/// A guest that floods its console makes the status file change no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);

struct Supervisor {
    store: Store,
    folder: Folder,
    name: String,
    record: Record,
    audit_id: Option<String>,
    is_transient: bool,
    state: Mutex<State>,
    /// Tells of the end of a pause.
    resumed: Condvar,
    /// An eventfd, which wakes the main thread while there is no guest.
    bell: OwnedFd,
    deadline: Mutex<Deadline>,
    time_limits: Mutex<TimeLimits>,
    /// Saves, stops and starts take turns, and the end waits for its turn too.
    turn: Mutex<()>,
    /// Whether the audit log had all of the guest's reports when the sandbox was removed.
    caught_up: AtomicBool,
    /// The creator of a transient sandbox has gone.
    abandoned: AtomicBool,
    _lock: File,
}

/// Runs as the whole of a process whose standard input is a socket to its creator.
pub fn main() -> ! {
    // SAFETY: this process has one thread. Its creator reaps the parent, and the child belongs to nobody.
    if unsafe { libc::fork() } != 0 {
        std::process::exit(0);
    }
    // SAFETY: this only tunes the allocator. An arena for each thread would be a fifth of an idle supervisor's memory.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir("/");
    // The usual soft limit is too low for a sandbox's commands and connections.
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // SAFETY: nothing else in this process uses its standard input.
    let creator: &UnixStream = Box::leak(Box::new(unsafe { UnixStream::from_raw_fd(0) }));
    if let Ok(Some((plan, files))) = control::receive(creator)
        && let Err(error) = supervise(plan, files, creator)
    {
        let _ = control::send(creator, &Answer::Failed(error), &[]);
    }
    std::process::exit(0)
}

/// Returns when the sandbox has ended or was stopped, or with why it did not start.
fn supervise(plan: Plan, files: Vec<OwnedFd>, creator: &'static UnixStream) -> Result<()> {
    let is_new = plan.resume.is_none();
    let (supervisor, listener, answer) = Supervisor::start(plan, files)?;
    if control::send(creator, &answer, &[]).is_err() && is_new {
        // Nobody has learnt of this sandbox.
        if let Some(instance) = supervisor.instance() {
            instance.end(Reason::Abandoned, None, false);
        }
        return staging::discard(&supervisor.store, &supervisor.folder.0);
    }
    // SAFETY: this only returns to Linux what the start has freed.
    unsafe { libc::malloc_trim(0) };
    let liveness = supervisor.is_transient.then_some(creator);
    Arc::new(supervisor).serve(listener, liveness, !is_new);
    Ok(())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().spawn(work).map(drop)
}
