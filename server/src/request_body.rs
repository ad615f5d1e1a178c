//! The body of a request, and what becomes of a connection whose reply is ready before the body has been read.
//!
//! hyper closes such a connection without saying so in the reply, and the client's next request on it would fail.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Version;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, EXPECT, HeaderValue};
use tokio::time::timeout;

use crate::http::{Reply, Request};
use crate::lock;

/// How much of an unwanted body is read to keep its connection, and how long the reply waits for that.
const MAX_SKIPPED: u64 = 64 << 10;
const SKIP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RequestBody(Arc<Mutex<Progress>>);

struct Progress {
    incoming: Incoming,
    /// `Incoming` knows this only of a body whose length was given.
    has_ended: bool,
    /// After an error, `Incoming` ends like a whole body.
    has_failed: bool,
}

/// What the route leaves of a body.
pub struct Remainder {
    body: RequestBody,
    /// Reading would tell the client to send what is not wanted.
    awaits_continue: bool,
    version: Version,
}

pub fn track(request: hyper::Request<Incoming>) -> (Request, Remainder) {
    let progress = |incoming| Progress { incoming, has_ended: false, has_failed: false };
    let request = request.map(|incoming| RequestBody(Arc::new(Mutex::new(progress(incoming)))));
    let body = RequestBody(Arc::clone(&request.body().0));
    let (awaits_continue, version) = (request.headers().contains_key(EXPECT), request.version());
    (request, Remainder { body, awaits_continue, version })
}

impl Remainder {
    /// Leaves the connection ready for another request, or has `reply` say that there will be none.
    pub async fn settle(mut self, reply: &mut Reply) {
        if !self.finish().await {
            reply.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
            // Or hyper would add `keep-alive` for a client of HTTP/1.0.
            *reply.version_mut() = self.version;
        }
    }

    /// Whether all of the body has been read.
    async fn finish(&mut self) -> bool {
        if lock(&self.body.0).has_failed {
            return false;
        }
        // A guest's server may answer while the body is still on its way there.
        let is_wanted = Arc::strong_count(&self.body.0) > 1;
        self.body.is_end_stream()
            || (!is_wanted && !self.awaits_continue && timeout(SKIP_TIMEOUT, self.skip()).await == Ok(true))
    }

    async fn skip(&mut self) -> bool {
        let mut skipped = 0u64;
        while skipped.saturating_add(self.body.size_hint().lower()) <= MAX_SKIPPED {
            match self.body.frame().await {
                None => return true,
                Some(Ok(frame)) => skipped += frame.data_ref().map_or(0, |data| data.len() as u64),
                Some(Err(_)) => break,
            }
        }
        false
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let mut progress = lock(&self.0);
        let frame = ready!(Pin::new(&mut progress.incoming).poll_frame(context));
        progress.has_ended = frame.is_none();
        progress.has_failed |= matches!(frame, Some(Err(_)));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let progress = lock(&self.0);
        progress.has_ended || progress.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0).incoming.size_hint()
    }
}
