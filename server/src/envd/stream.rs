//! Replies that are made piece by piece, as fast as the client takes them. A client that goes away drops them.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use serde_json::Value;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::Instant;

use super::connect::{self, Timing};
use crate::http::{Body, Failure, Result};

/// Events that have arrived together go out together, up to about this size.
pub const PIECE: usize = 64 << 10;

/// A piece of a body, and what makes the next, unless it is the last.
pub type Step<S> = io::Result<(Vec<u8>, Option<S>)>;

/// A body for which `step` makes each piece.
pub fn unfold<S: 'static, F: Future<Output = Step<S>> + Send + 'static>(state: S, step: fn(S) -> F) -> Body {
    Unfold { pending: Some(Box::pin(step(state))), step }.boxed_unsync()
}

struct Unfold<S, F> {
    pending: Option<Pin<Box<F>>>,
    step: fn(S) -> F,
}

impl<S, F: Future<Output = Step<S>>> hyper::body::Body for Unfold<S, F> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(pending) = &mut self.pending else { return Poll::Ready(None) };
        let outcome = ready!(pending.as_mut().poll(context));
        self.pending = None;
        let (piece, state) = outcome?;
        self.pending = state.map(self.step).map(Box::pin);
        Poll::Ready(Some(Ok(Frame::data(piece.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.pending.is_none()
    }
}

/// Something in the guest whose events become the messages of a stream.
pub trait Source: Send + Sync + 'static {
    /// Readable when there may be an event. It is the same, and open, for the life of the source.
    fn descriptor(&self) -> RawFd;
    /// Never blocks.
    fn next(&mut self) -> Result<Next>;
    fn keep_alive() -> Value;
}

pub enum Next {
    Nothing,
    Message(Value),
    /// The last message, which may take a moment to make.
    Last(Pin<Box<dyn Future<Output = Value> + Send>>),
}

/// The stream of `first` and then the events of `source`, up to the last or to the deadline.
pub fn events<S: Source>(first: &Value, source: S, timing: Timing) -> Result<Body> {
    // SAFETY: a source owns its descriptor, and keeps that same one until it is dropped, which `AsyncFd` does last.
    let source = unsafe { AsyncFd::register_with_interest(Registered(source), Interest::READABLE) };
    let source = source.map_err(|error| cannot_wait(error.into()))?;
    let mut piece = Vec::new();
    connect::put(first, &mut piece);
    Ok(unfold(Events { source, timing, piece }, Events::step))
}

struct Registered<S>(S);

impl<S: Source> AsRawFd for Registered<S> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.descriptor()
    }
}

struct Events<S: Source> {
    source: AsyncFd<Registered<S>>,
    timing: Timing,
    piece: Vec<u8>,
}

impl<S: Source> Events<S> {
    async fn step(mut self) -> Step<Self> {
        match self.gather().await {
            Ok(false) => Ok((std::mem::take(&mut self.piece), Some(self))),
            outcome => {
                connect::put_end(outcome.err().as_ref(), &mut self.piece);
                Ok((self.piece, None))
            }
        }
    }

    /// Waits until there is something to send, and returns whether that is the end.
    async fn gather(&mut self) -> Result<bool> {
        let Timing { deadline, keep_alive } = self.timing;
        let silent_until = Instant::now() + keep_alive;
        while self.piece.len() < PIECE {
            // First, so that a command that was killed at the deadline is not taken for one that failed.
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(connect::too_late());
            }
            match self.source.get_mut().0.next()? {
                Next::Message(message) => connect::put(&message, &mut self.piece),
                Next::Last(message) => {
                    connect::put(&message.await, &mut self.piece);
                    return Ok(true);
                }
                Next::Nothing if !self.piece.is_empty() => break,
                Next::Nothing if Instant::now() >= silent_until => connect::put(&S::keep_alive(), &mut self.piece),
                Next::Nothing => {
                    let until = deadline.map_or(silent_until, |deadline| deadline.min(silent_until));
                    if let Ok(ready) = tokio::time::timeout_at(until, self.source.readable()).await {
                        ready.map_err(cannot_wait)?.clear_ready();
                    }
                }
            }
        }
        Ok(false)
    }
}

pub fn cannot_wait(error: io::Error) -> Failure {
    Failure::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot wait for the guest: {error}"))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    /// Each byte is an event, and zero is the last.
    impl Source for UnixStream {
        fn descriptor(&self) -> RawFd {
            self.as_raw_fd()
        }

        fn next(&mut self) -> Result<Next> {
            let mut byte = [0];
            Ok(match self.read(&mut byte) {
                Err(_) => Next::Nothing,
                Ok(_) if byte == [0] => Next::Last(Box::pin(async { json!(0) })),
                Ok(_) => Next::Message(json!(byte[0])),
            })
        }

        fn keep_alive() -> Value {
            json!([])
        }
    }

    fn open(timing: Timing) -> (Body, UnixStream) {
        let (ours, guest) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        (events(&json!(1), ours, timing).unwrap(), guest)
    }

    async fn piece(body: &mut Body) -> Bytes {
        body.frame().await.unwrap().unwrap().into_data().unwrap()
    }

    #[tokio::test]
    async fn a_silent_stream_is_kept_alive_until_its_last_event() {
        let (mut body, mut guest) = open(Timing { deadline: None, keep_alive: Duration::from_millis(5) });
        assert_eq!(piece(&mut body).await, "\0\0\0\0\x011");
        assert_eq!(piece(&mut body).await, "\0\0\0\0\x02[]");
        guest.write_all(&[7, 0]).unwrap();
        assert_eq!(piece(&mut body).await, "\0\0\0\0\x017\0\0\0\0\x010\x02\0\0\0\x02{}");
        assert!(body.frame().await.is_none());
    }

    #[tokio::test]
    async fn the_deadline_ends_a_stream_and_closes_its_source() {
        let deadline = Some(Instant::now() + Duration::from_millis(5));
        let (body, mut guest) = open(Timing { deadline, keep_alive: Duration::from_secs(3600) });
        let bytes = body.collect().await.unwrap().to_bytes();
        assert!(String::from_utf8_lossy(&bytes).contains("deadline_exceeded"));
        assert_eq!(guest.read(&mut [0]).unwrap(), 0);
    }
}
