//! Enforces a command's time limit from a thread of its own, so that it holds while the waiting thread is stuck in
//! a write.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::Transport;
use crate::base::{Context, Result};

pub struct TimeLimit {
    limit: Duration,
    cancel: mpsc::Sender<()>,
    /// Says whether the limit was reached.
    thread: JoinHandle<bool>,
    /// Cancels the supervisor's own timer, which keeps the limit if this process is killed or stopped.
    cancel_remote: Option<UnixStream>,
}

impl TimeLimit {
    /// `output` is the socket of the command `id`.
    pub fn start(limit: Duration, transport: Arc<dyn Transport>, id: u64, output: Arc<UnixStream>) -> Result<Self> {
        let cancel_remote = back_up(&*transport, id, limit)?;
        let guest_lives_on = cancel_remote.is_some();
        let (cancel, cancelled) = mpsc::channel();
        let thread = std::thread::Builder::new().name("time-limit".into()).spawn(move || {
            if cancelled.recv_timeout(limit) != Err(RecvTimeoutError::Timeout) {
                return false;
            }
            transport.kill(id);
            if guest_lives_on {
                // An honest guest now sends the last output, and the end.
                let _ = cancelled.recv_timeout(Duration::from_secs(1));
            }
            let _ = output.shutdown(Shutdown::Read);
            true
        });
        Ok(Self { limit, cancel, thread: thread.to("start a thread")?, cancel_remote })
    }

    /// The limit, if it was reached. The command is then dead.
    pub fn stop(self) -> Option<Duration> {
        drop(self.cancel);
        let was_reached = self.thread.join().unwrap_or(true);
        cancel(self.cancel_remote);
        was_reached.then_some(self.limit)
    }
}

/// Has the sandbox's supervisor, if that is another process, kill the command `id` a moment after its `limit`.
/// The socket is for [`cancel`].
pub fn back_up(transport: &dyn Transport, id: u64, limit: Duration) -> Result<Option<UnixStream>> {
    transport.kill_later(id, limit.saturating_add(Duration::from_secs(1)))
}

pub fn cancel(timer: Option<UnixStream>) {
    if let Some(socket) = timer {
        let _ = rustix::net::send(socket, &[0], rustix::net::SendFlags::NOSIGNAL);
    }
}
