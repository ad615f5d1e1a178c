//! The connection to a guest's server, with its time limit.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

/// How long a connection may carry nothing, and how long the head of a reply may take after the request's last byte.
pub const TIMEOUT: Duration = Duration::from_secs(600);

pub struct Upstream<S> {
    stream: S,
    deadline: Pin<Box<Sleep>>,
    /// Until this is set, what the guest sends buys it no time.
    has_answered: Arc<AtomicBool>,
}

impl<S> Upstream<S> {
    pub fn new(stream: S, has_answered: Arc<AtomicBool>) -> Self {
        Self { stream, deadline: Box::pin(sleep(TIMEOUT)), has_answered }
    }

    fn check_time(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if self.deadline.as_mut().poll(context).is_ready() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }

    fn renew(&mut self) {
        self.deadline.as_mut().reset(Instant::now() + TIMEOUT);
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Upstream<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.check_time(context)?;
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(context, into));
        if self.has_answered.load(Ordering::Relaxed) {
            self.renew();
        }
        match outcome {
            // Few servers end TLS in due form. HTTP's own framing shows whether a reply is whole.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => Poll::Ready(other),
        }
    }
}

/// A server may refuse an upload and close before it has read it. Its reply must still be read, so a failed write
/// is passed over, and the reading side reports the end.
impl<S: AsyncWrite + Unpin> AsyncWrite for Upstream<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.check_time(context)?;
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, bytes));
        Poll::Ready(Ok(written.inspect(|_| self.renew()).unwrap_or(bytes.len())))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_time(context)?;
        Pin::new(&mut self.stream).poll_flush(context).map(|_| Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_time(context)?;
        Pin::new(&mut self.stream).poll_shutdown(context).map(|_| Ok(()))
    }
}
