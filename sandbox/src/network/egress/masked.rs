//! A server's bytes on their way to the guest, with the secrets masked.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::mask::Masker;
use super::streams::{BUFFER_LEN, send};
use super::substitute::mask_headers;

/// A WebSocket message may end in what could begin a secret, and the server then waits for the guest's answer.
const LONGEST_HOLD: Duration = Duration::from_millis(250);

pub struct MaskedBody {
    body: Incoming,
    masker: Masker,
    /// The trailers, or the end, which wait until the masker has given out what it held.
    last: Option<Option<Frame<Bytes>>>,
}

impl MaskedBody {
    pub fn new(body: Incoming, masker: Masker) -> Self {
        Self { body, masker, last: None }
    }
}

impl Body for MaskedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        loop {
            if let Some(last) = &mut self.last {
                return Poll::Ready(last.take().map(Ok));
            }
            let data = match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.masker.push(&data),
                end => {
                    let mut trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    trailers.iter_mut().for_each(|trailers| mask_headers(&self.masker, trailers));
                    self.last = Some(trailers.map(Frame::trailers));
                    self.masker.release()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data.into()))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && !self.masker.holds_back() && !matches!(self.last, Some(Some(_)))
    }

    /// hyper asks before the first frame, and masking keeps the length.
    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Copies what follows an upgrade until its end, and passes the end on.
pub async fn pump_masked(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    mut masker: Masker,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_LEN);
    loop {
        buffer.clear();
        let len = tokio::select! {
            biased;
            len = from.read_buf(&mut buffer) => Some(len?),
            () = tokio::time::sleep(LONGEST_HOLD), if masker.holds_back() => None,
        };
        send(to, &if buffer.is_empty() { masker.release() } else { masker.push(&buffer) }).await?;
        if len == Some(0) {
            return to.shutdown().await;
        }
    }
}
