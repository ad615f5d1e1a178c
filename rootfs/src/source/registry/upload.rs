//! Sending blobs and manifests. A blob goes in one request, which is the only way that every registry takes.

use std::fs::File;
use std::io::{self, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Bytes, Frame};
use reqwest::Body;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};

use super::{Failure, Registry};
use crate::source::Blob;
use crate::source::stream::{CHUNK, Section};
use crate::{ErrorKind, Result};

const TICK: Duration = Duration::from_millis(100);
/// A registry may copy a whole blob before it answers, which takes this many times the usual timeout.
const TIMEOUTS_AT_THE_END: u32 = 10;

impl Registry {
    pub(crate) async fn has(&self, blob: &Blob) -> Result<bool> {
        let url = self.url(&format!("blobs/{}", blob.digest));
        match self.retry(async || self.send("blob", |client| client.head(url.clone())).await).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    /// `report` hears how many bytes have gone, which starts again with each attempt.
    pub(crate) async fn upload(&self, blob: &Blob, file: &Arc<File>, report: impl Fn(u64)) -> Result<()> {
        let start = self.url("blobs/uploads/");
        self.retry(async || {
            let opened = self.send("uploads", |client| client.post(start.clone()).header(CONTENT_LENGTH, 0)).await?;
            let location = opened.headers().get(LOCATION).and_then(|it| opened.url().join(it.to_str().ok()?).ok());
            let mut url = location.ok_or_else(|| self.misbehaved("names no place for an upload"))?;
            url.query_pairs_mut().append_pair("digest", &blob.digest.to_string());
            let sent = Arc::new(AtomicU64::new(0));
            let put = self.send("such upload", |client| {
                let rest = Section { file: file.clone(), start: 0, len: blob.size };
                let request = client.put(url.clone()).header(CONTENT_TYPE, "application/octet-stream");
                request.header(CONTENT_LENGTH, blob.size).body(Body::wrap(Outgoing { rest, sent: sent.clone() }))
            });
            tokio::select! {
                answer = put => answer.map(drop),
                failure = self.stall(&sent, blob.size, &report) => Err(failure),
            }
        })
        .await
    }

    /// Ends when `sent` has stood still for too long.
    async fn stall(&self, sent: &AtomicU64, size: u64, report: impl Fn(u64)) -> Failure {
        let (mut last, mut since) = (0, Instant::now());
        loop {
            tokio::time::sleep(TICK).await;
            let now = sent.load(Ordering::Relaxed);
            if now != last {
                (last, since) = (now, Instant::now());
                report(now);
            }
            let timeout = self.settings.timeout * if now == size { TIMEOUTS_AT_THE_END } else { 1 };
            if since.elapsed() > timeout {
                return self.cut(&format!("an upload stalled for {timeout:?}"));
            }
        }
    }

    pub(crate) async fn put_manifest(&self, media_type: &str, bytes: &[u8]) -> Result<()> {
        let url = self.url(&format!("manifests/{}", self.reference.tag));
        let put =
            |client: &reqwest::Client| client.put(url.clone()).header(CONTENT_TYPE, media_type).body(bytes.to_vec());
        self.retry(async || self.send("place for the manifest", put).await.map(drop)).await
    }
}

struct Outgoing {
    rest: Section,
    sent: Arc<AtomicU64>,
}

impl hyper::body::Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut chunk = vec![0; CHUNK];
        let len = self.rest.read(&mut chunk)?;
        chunk.truncate(len);
        self.sent.store(self.rest.start, Ordering::Relaxed);
        Poll::Ready((len > 0).then(|| Ok(Frame::data(chunk.into()))))
    }
}
