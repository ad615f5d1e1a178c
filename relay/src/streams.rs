//! Small adapters for byte streams.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::link::Link;
use crate::unreplaced::Finds;
use crate::wire::Place;

pub const BUFFER_LEN: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// The bytes that a guest has sent and received on one connection so far.
#[derive(Debug, Default)]
pub struct Traffic {
    sent: AtomicU64,
    received: AtomicU64,
}

impl Traffic {
    pub fn add(&self, sent: u64, received: u64) {
        self.sent.fetch_add(sent, Ordering::Relaxed);
        self.received.fetch_add(received, Ordering::Relaxed);
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }
}

/// A guest's stream, which counts what crosses it.
pub struct Metered<S>(pub S, pub Arc<Traffic>);

impl<S: Stream> AsyncRead for Metered<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(cx, buffer))?;
        self.1.sent.fetch_add((buffer.filled().len() - before) as u64, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for Metered<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let len = ready!(Pin::new(&mut self.0).poll_write(cx, bytes))?;
        self.1.received.fetch_add(len as u64, Ordering::Relaxed);
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// `stream`, from which `first` is read again.
pub fn replay(first: Vec<u8>, stream: impl Stream) -> Box<dyn Stream> {
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(Cursor::new(first).chain(reader), writer))
}

/// Many peers close TLS without saying so. HTTP's own framing still shows a message that was cut short.
pub fn forgive_abrupt_end(stream: impl Stream) -> impl Stream {
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(Forgiving(reader), writer)
}

struct Forgiving<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Forgiving<R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.0).poll_read(cx, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => Poll::Ready(other),
        }
    }
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

/// The side of a copy that failed.
pub enum Failed {
    Reading,
    Writing,
}

/// Copies until the end, and passes the end on. It may `search` the bytes for placeholders.
pub async fn pump(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    search: Option<(&Finds, &Link)>,
) -> Result<(), Failed> {
    let (mut buffer, mut tail) = (Vec::with_capacity(BUFFER_LEN), Vec::new());
    while from.read_buf(&mut buffer).await.map_err(|_| Failed::Reading)? > 0 {
        if let Some((finds, link)) = search {
            finds.search_chunk(&mut tail, &buffer, Place::ClearText);
            finds.report(link).await;
        }
        send(to, &buffer).await.map_err(|_| Failed::Writing)?;
        buffer.clear();
    }
    // A peer that has gone already has lost nothing.
    let _ = to.shutdown().await;
    Ok(())
}
