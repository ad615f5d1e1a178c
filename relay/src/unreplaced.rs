//! Notices placeholders that leave as they are. A server would only answer that the credential is wrong.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use memchr::memmem;

use crate::link::Link;
use crate::lock;
use crate::substitute::basic_credentials;
use crate::wire::{PLACEHOLDER_DIGITS, PLACEHOLDER_STEM, Place, Question};

const LEN: usize = PLACEHOLDER_STEM.len() + PLACEHOLDER_DIGITS;
/// For one connection.
const MAX_FINDS: usize = 16;

/// Each with whether the supervisor has been told.
#[derive(Default)]
pub struct Finds(Mutex<Vec<(String, Place, bool)>>);

impl Finds {
    pub fn search(&self, text: &[u8], place: Place) {
        let found =
            memmem::find_iter(text, PLACEHOLDER_STEM).filter_map(|at| str::from_utf8(text.get(at..at + LEN)?).ok());
        let mut finds = lock(&self.0);
        for placeholder in found {
            if finds.len() < MAX_FINDS && !finds.iter().any(|(known, ..)| known == placeholder) {
                finds.push((placeholder.into(), place, false));
            }
        }
    }

    pub fn search_header(&self, value: &[u8], place: Place) {
        self.search(basic_credentials(value).as_deref().unwrap_or(value), place);
    }

    /// `tail` keeps the end of the stream so far, in which a placeholder may have begun.
    pub fn search_chunk(&self, tail: &mut Vec<u8>, chunk: &[u8], place: Place) {
        tail.extend(&chunk[..chunk.len().min(LEN)]);
        self.search(tail, place);
        self.search(chunk, place);
        let end = if chunk.len() > LEN { chunk } else { &tail[..] };
        *tail = end[end.len().saturating_sub(LEN)..].to_vec();
    }

    /// Returns once the guest has been told, so that the warning comes before the end of its command.
    pub async fn report(&self, link: &Link) {
        let next = || {
            let mut finds = lock(&self.0);
            let (placeholder, place, is_told) = finds.iter_mut().find(|(.., is_told)| !is_told)?;
            *is_told = true;
            Some(Question::Unreplaced(placeholder.clone(), *place))
        };
        while let Some(question) = next() {
            link.ask(question).await;
        }
    }
}

/// A request's body, unchanged.
pub struct SearchedBody {
    body: Incoming,
    finds: Arc<Finds>,
    tail: Vec<u8>,
}

impl SearchedBody {
    pub fn new(body: Incoming, finds: Arc<Finds>) -> Self {
        Self { body, finds, tail: Vec::new() }
    }
}

impl Body for SearchedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, finds, tail } = self.get_mut();
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            finds.search_chunk(tail, data, Place::Body);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_found_once_however_the_stream_is_cut() {
        let placeholder = format!("{PLACEHOLDER_STEM}{}", "a".repeat(PLACEHOLDER_DIGITS));
        let stream = format!("{0}{placeholder}{0}{PLACEHOLDER_STEM}", "-".repeat(50));
        for len in 1..=stream.len() {
            let (finds, mut tail) = (Finds::default(), Vec::new());
            stream.as_bytes().chunks(len).for_each(|chunk| finds.search_chunk(&mut tail, chunk, Place::Body));
            assert_eq!(*lock(&finds.0), [(placeholder.clone(), Place::Body, false)]);
        }
    }
}
