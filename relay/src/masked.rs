//! A server's bytes on their way to the guest, with the secrets masked.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::HeaderMap;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::CONTENT_TYPE;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::mask::Masker;
use crate::streams::{BUFFER_LEN, send};
use crate::substitute::mask_headers;

/// A WebSocket message may end in what could begin a secret, and the server then waits for the guest's answer.
const LONGEST_HOLD: Duration = Duration::from_millis(250);

pub struct MaskedBody {
    body: Incoming,
    masker: Masker,
    /// In gRPC too, a server may wait for an answer to its message.
    messages: Option<Messages>,
    /// The trailers, or the end, which wait until the masker has given out what it held.
    last: Option<Option<Frame<Bytes>>>,
}

impl MaskedBody {
    pub fn new(body: Incoming, masker: Masker, headers: &HeaderMap) -> Self {
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(['+', ';']).next());
        let has_messages = matches!(kind, Some("application/grpc" | "application/grpc-web" | "application/connect"));
        Self { body, masker, messages: has_messages.then(Messages::default), last: None }
    }

    fn mask(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut masked = self.masker.push(chunk);
        if let Some(unfinished) = self.messages.as_mut().map(|messages| messages.follow(chunk)) {
            masked.extend(self.masker.release_all_but(unfinished));
        }
        masked
    }
}

/// Follows gRPC's framing: a flag, a length of four bytes, and that many bytes.
#[derive(Default)]
struct Messages {
    /// How many bytes of the present message have come.
    seen: usize,
    len: usize,
}

impl Messages {
    /// Returns how many bytes have come since the end of the last whole message.
    fn follow(&mut self, mut chunk: &[u8]) -> usize {
        const HEADER_LEN: usize = 5;
        while let [byte, ..] = chunk {
            if (1..HEADER_LEN).contains(&self.seen) {
                self.len = self.len << 8 | usize::from(*byte);
            }
            let step = if self.seen < HEADER_LEN { 1 } else { chunk.len().min(HEADER_LEN + self.len - self.seen) };
            (self.seen, chunk) = (self.seen + step, &chunk[step..]);
            if self.seen == HEADER_LEN + self.len {
                *self = Self::default();
            }
        }
        self.seen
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
                Some(Ok(data)) => self.mask(&data),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_messages_are_found_however_the_stream_is_cut() {
        let stream = [&b"\0\0\0\0\0\0\0\0\x01\x02"[..], &[0xff; 258], b"\0\0\0\0\x01a\0\xff\xff\xff\xffb"].concat();
        for len in 1..=stream.len() {
            let (mut messages, mut at) = (Messages::default(), 0);
            for chunk in stream.chunks(len) {
                at += chunk.len();
                assert_eq!(messages.follow(chunk), at - [274, 268, 5, 0].into_iter().find(|end| *end <= at).unwrap());
            }
        }
    }
}
