//! Manifests and blobs, bounded and checked.

use std::fs::File;
use std::os::unix::fs::FileExt;

use reqwest::header::{ACCEPT, CONTENT_RANGE, RANGE};
use reqwest::{Response, StatusCode};

use super::backoff::Retry;
use super::{Attempt, Failure, Registry};
use crate::source::{Digest, MAX_DOCUMENT, cannot_store, damaged, manifest};
use crate::{ErrorKind, Result};

/// A download that got this much further has earned new attempts.
const HEADWAY: u64 = 1 << 20;

fn claimed_digest(response: &Response) -> Option<Digest> {
    Digest::parse(response.headers().get("docker-content-digest")?.to_str().ok()?).ok()
}

/// Whether a GET may succeed where a HEAD failed like this. Servers that lack HEAD refuse it in many ways.
fn may_lack_head(failure: &Failure) -> bool {
    let is_odd = match failure.status {
        Some(status) => !matches!(status.as_u16(), 429 | 502..=504),
        None => matches!(failure.retry, Retry::After(_)),
    };
    is_odd && failure.error.kind == ErrorKind::Network
}

impl Registry {
    /// The digest of the reference's manifest, if the registry tells it without sending that.
    pub(super) async fn manifest_digest(&self) -> Result<Option<Digest>> {
        let url = self.url(&format!("manifests/{}", self.reference.manifest_name()));
        let head = |client: &reqwest::Client| client.head(url.clone()).header(ACCEPT, manifest::MEDIA_TYPES.join(", "));
        self.retry(async || match self.send("such manifest", head).await {
            Ok(response) => Ok(claimed_digest(&response)),
            Err(failure) if may_lack_head(&failure) => Ok(None),
            Err(failure) => Err(failure),
        })
        .await
    }

    /// The manifest that has the digest `pinned`, or else the reference's tag.
    pub(super) async fn manifest(&self, pinned: Option<&Digest>) -> Result<Vec<u8>> {
        let name = pinned.map_or_else(|| self.reference.tag.clone(), Digest::to_string);
        let url = self.url(&format!("manifests/{name}"));
        let what = format!("{} {name}", if pinned.is_some() { "manifest" } else { "tag" });
        let get = |client: &reqwest::Client| client.get(url.clone()).header(ACCEPT, manifest::MEDIA_TYPES.join(", "));
        self.retry(async || {
            let response = self.send(&what, get).await?;
            let claimed = claimed_digest(&response);
            // The digest of a signed schema 1 manifest is not that of its bytes. It is refused for what it is.
            let is_signed =
                response.headers().get("content-type").is_some_and(|it| it.as_bytes().ends_with(b"+prettyjws"));
            let bytes = self.body("its manifest", response).await?;
            if let Some(digest) = pinned.or(claimed.as_ref().filter(|_| !is_signed)) {
                digest.check("its manifest", &bytes)?;
            }
            Ok(bytes)
        })
        .await
    }

    /// A blob that fits in memory. The caller checks it.
    pub(super) async fn small_blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        let (url, what) = (self.url(&format!("blobs/{digest}")), format!("blob {digest}"));
        self.retry(async || self.body(&what, self.send(&what, |client| client.get(url.clone())).await?).await).await
    }

    /// Writes a blob to `file`, and resumes where a connection ends early. `report` hears how far it is.
    pub(super) async fn download(
        &self,
        what: &str,
        digest: &Digest,
        size: u64,
        file: &File,
        report: impl Fn(u64),
    ) -> Result<()> {
        let (url, name) = (self.url(&format!("blobs/{digest}")), format!("blob {digest}"));
        let (mut at, mut furthest, mut hasher) = (0, 0, digest.hasher());
        while at < size {
            let goal = furthest + HEADWAY;
            self.retry(async || {
                let from = at;
                let request = |client: &reqwest::Client| match from {
                    0 => client.get(url.clone()),
                    _ => client.get(url.clone()).header(RANGE, format!("bytes={from}-")),
                };
                let mut response = self.send(&name, request).await?;
                let range = response.headers().get(CONTENT_RANGE).map(|value| value.as_bytes()).unwrap_or_default();
                let is_partial = response.status() == StatusCode::PARTIAL_CONTENT;
                if !is_partial || !range.starts_with(format!("bytes {at}-").as_bytes()) {
                    (at, hasher) = (0, digest.hasher());
                    if is_partial {
                        return Err(self.cut("it went on at the wrong place"));
                    }
                }
                let failure = loop {
                    let chunk = match response.chunk().await {
                        Ok(Some(chunk)) => chunk,
                        _ if at == size => return Ok(()),
                        Ok(None) => break self.cut(&format!("{what} ended after {at} of {size} bytes")),
                        Err(error) => break self.broken(&error),
                    };
                    if chunk.len() as u64 > size - at {
                        return Err(damaged(format!(
                            "{what} has the wrong digest: it is longer than its manifest says"
                        ))
                        .into());
                    }
                    file.write_all_at(&chunk, at).map_err(|error| cannot_store(&error))?;
                    hasher.update(&chunk);
                    at += chunk.len() as u64;
                    report(at);
                    furthest = furthest.max(at);
                };
                if furthest >= goal { Ok(()) } else { Err(failure) }
            })
            .await?;
        }
        digest.check_hashed(what, hasher)
    }

    /// A small answer, within a deadline for all of it.
    pub(super) async fn body(&self, what: &str, mut response: Response) -> Attempt<Vec<u8>> {
        let read = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(|error| self.broken(&error))? {
                bytes.extend_from_slice(&chunk);
                if bytes.len() as u64 > MAX_DOCUMENT {
                    return Err(manifest::too_large(what).into());
                }
            }
            Ok(bytes)
        };
        let whole = tokio::time::timeout(4 * self.settings.timeout, read).await;
        whole.unwrap_or_else(|_| Err(self.cut(&format!("{what} came too slowly"))))
    }
}
