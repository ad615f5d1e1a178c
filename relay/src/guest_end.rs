//! The guest's end of one connection. A relay uses one handle on it, while its owner watches through another.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::Notify;

use crate::lock;

#[derive(Clone)]
pub struct GuestEnd(Arc<Shared>);

struct Shared {
    socket: Mutex<UnixStream>,
    /// The relay has asked for more than the guest had sent.
    is_drained: AtomicBool,
    is_shut: AtomicBool,
    shutting: Notify,
}

impl GuestEnd {
    pub fn new(socket: UnixStream) -> Self {
        Self(Arc::new(Shared {
            socket: Mutex::new(socket),
            is_drained: AtomicBool::new(false),
            is_shut: AtomicBool::new(false),
            shutting: Notify::new(),
        }))
    }

    pub fn is_drained(&self) -> bool {
        self.0.is_drained.load(Relaxed) && rustix::io::ioctl_fionread(&*lock(&self.0.socket)) == Ok(0)
    }

    /// Whether the relay has ended the direction towards the guest.
    pub fn is_shut(&self) -> bool {
        self.0.is_shut.load(Relaxed)
    }

    /// Runs `relay`, and passes its shutdown on unless it ends with that. A denial then reaches the guest first.
    pub async fn serve<T>(&self, relay: impl Future<Output = T>) -> T {
        let mut relay = std::pin::pin!(relay);
        loop {
            tokio::select! {
                biased;
                outcome = &mut relay => return outcome,
                () = self.0.shutting.notified() => {
                    let _ = rustix::net::shutdown(&*lock(&self.0.socket), rustix::net::Shutdown::Write);
                }
            }
        }
    }
}

impl AsyncRead for GuestEnd {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut *lock(&self.0.socket)).poll_read(context, buffer);
        self.0.is_drained.store(buffer.filled().len() == before, Relaxed);
        polled
    }
}

impl AsyncWrite for GuestEnd {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *lock(&self.0.socket)).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.0.is_shut.swap(true, Relaxed) {
            self.0.shutting.notify_one();
        }
        Poll::Ready(Ok(()))
    }
}
