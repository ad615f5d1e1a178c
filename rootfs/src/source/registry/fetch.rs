//! Manifests and blobs, bounded and checked.

use std::fs::File;
use std::os::unix::fs::FileExt;

use reqwest::header::{ACCEPT, CONTENT_RANGE, RANGE};
use reqwest::{Response, StatusCode};

use super::{Attempt, Registry};
use crate::Result;
use crate::source::{Digest, MAX_DOCUMENT, cannot_store, damaged, manifest};

/// A download that got this much further has earned new attempts.
const HEADWAY: u64 = 1 << 20;

impl Registry {
    /// The manifest that `name`, a tag or a digest, stands for.
    pub async fn manifest(&self, name: &str, media_types: &[&str]) -> Result<Vec<u8>> {
        let (url, pinned) = (self.url(&format!("manifests/{name}")), Digest::parse(name).ok());
        let what = format!("{} {name}", if pinned.is_some() { "manifest" } else { "tag" });
        self.retry(async || {
            let response =
                self.send(&what, |client| client.get(url.clone()).header(ACCEPT, media_types.join(", "))).await?;
            let claimed = response.headers().get("docker-content-digest");
            let claimed = claimed.and_then(|value| Digest::parse(value.to_str().ok()?).ok());
            // The digest of a signed schema 1 manifest is not that of its bytes. It is refused for what it is.
            let is_signed =
                response.headers().get("content-type").is_some_and(|it| it.as_bytes().ends_with(b"+prettyjws"));
            let bytes = self.body("its manifest", response).await?;
            if let Some(digest) = pinned.as_ref().or(claimed.as_ref().filter(|_| !is_signed)) {
                digest.check("its manifest", &bytes)?;
            }
            Ok(bytes)
        })
        .await
    }

    /// A blob that fits in memory. The caller checks it.
    pub(crate) async fn small_blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        let (url, what) = (self.url(&format!("blobs/{digest}")), format!("blob {digest}"));
        self.retry(async || self.body(&what, self.send(&what, |client| client.get(url.clone())).await?).await).await
    }

    /// Writes a blob to `file`, and resumes where a connection ends early. `report` hears of each gain in bytes.
    pub async fn download(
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
                    report(at.saturating_sub(furthest));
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
