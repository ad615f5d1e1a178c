//! The servers that one name is read from: its mirrors, and then its origin.

use std::cell::Cell;
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde::de::IgnoredAny;
use tokio::sync::OnceCell;

use super::mirrors::{Location, Route};
use super::{Registry, Settings};
use crate::source::{Blob, Digest, Reference, parse};
use crate::{Error, ErrorKind, Result};

pub struct Sources {
    /// Each mirror with one attempt, so that it holds nothing up, and the origin. Then come the mirrors again, with
    /// retries, for a host that cannot reach the origin.
    servers: Vec<Server>,
    origin: usize,
    /// The servers before this one have failed where a later one did not.
    first: AtomicUsize,
    reference: Reference,
}

struct Server {
    location: Location,
    settings: Settings,
    /// Each has a login and certificates of its own, found by its own name.
    registry: OnceCell<Registry>,
}

impl Server {
    async fn connect(&self) -> Result<&Registry> {
        self.registry.get_or_try_init(|| Registry::connect(&self.location, self.settings)).await
    }
}

impl Sources {
    /// Contacts nobody yet. A push has no mirrors.
    pub fn new(reference: &Reference, settings: Settings) -> Result<Self> {
        let Route { mirrors, origin } = match settings.push {
            true => Route::direct(reference, settings.plain_http),
            false => Route::find(reference, settings.plain_http)?,
        };
        let server =
            |location: &Location, settings| Server { location: location.clone(), settings, registry: OnceCell::new() };
        let once = Settings { retry_budget: Duration::ZERO, ..settings };
        let mut servers: Vec<_> = mirrors.iter().map(|mirror| server(mirror, once)).collect();
        servers.extend([&origin].into_iter().chain(&mirrors).map(|location| server(location, settings)));
        Ok(Self { servers, origin: mirrors.len(), first: AtomicUsize::new(0), reference: reference.clone() })
    }

    pub async fn origin(&self) -> Result<&Registry> {
        self.servers[self.origin].connect().await
    }

    /// The digest that the reference stands for now, if a HEAD request can tell.
    pub async fn current_digest(&self) -> Result<Option<Digest>> {
        match self.ask(async |registry| registry.manifest_digest().await).await {
            // An answer to HEAD has no body, so the GET that follows will explain a refusal better.
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Denied) => Ok(None),
            answer => answer.map(|digest| digest.map(|digest| self.reference.digest.clone().unwrap_or(digest))),
        }
    }

    /// The manifest with this digest, or else the one that the reference stands for.
    pub async fn manifest(&self, digest: Option<&Digest>) -> Result<Vec<u8>> {
        self.ask(async |registry| {
            let bytes = registry.manifest(digest.or(self.reference.digest.as_ref())).await?;
            // A web server in a mirror's place may answer everything with a page.
            parse::<IgnoredAny>("manifest", &bytes).map(|_| bytes)
        })
        .await
    }

    /// A blob that fits in memory.
    pub async fn small_blob(&self, what: &str, digest: &Digest) -> Result<Vec<u8>> {
        self.ask(async |registry| {
            let bytes = registry.small_blob(digest).await?;
            digest.check(what, &bytes).map(|()| bytes)
        })
        .await
    }

    /// `report` hears of each gain in bytes.
    pub async fn download(&self, what: &str, blob: &Blob, file: &File, report: impl Fn(u64)) -> Result<()> {
        let furthest = Cell::new(0);
        let reached = |at: u64| report(at.saturating_sub(furthest.replace(at.max(furthest.get()))));
        self.ask(async |registry| registry.download(what, &blob.digest, blob.size, file, &reached).await).await
    }

    async fn ask<T>(&self, request: impl AsyncFn(&Registry) -> Result<T>) -> Result<T> {
        let (first, mut errors) = (self.first.load(Ordering::Relaxed), Vec::new());
        for (index, server) in self.servers.iter().enumerate().skip(first) {
            let error = match async { request(server.connect().await?).await }.await {
                Ok(value) => {
                    self.first.fetch_max(index, Ordering::Relaxed);
                    return Ok(value);
                }
                Err(error) if error.kind == ErrorKind::Host => return Err(error),
                Err(error) => error,
            };
            let is_final = index == self.origin && error.kind != ErrorKind::Network;
            errors.push(error);
            if is_final {
                break;
            }
        }
        // The origin's error leads, and those of the mirrors before it follow.
        errors.truncate(self.origin.saturating_sub(first) + 1);
        let mut error: Error = errors.pop().expect("one server at least was asked");
        for (server, failure) in self.servers[first..].iter().zip(errors) {
            error.message += &format!("; mirror {}: {}", server.location.reference.registry, failure.message);
        }
        Err(error)
    }
}
