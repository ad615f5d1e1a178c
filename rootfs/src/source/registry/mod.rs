//! A connection to one repository of a registry: transport, signing in, retries and what their failures mean.
//!
//! oci-client's own client is not used. It buffers a server's answers without bound, panics on a host with no CA
//! certificates, and knows no identity tokens.

mod auth;
mod backoff;
mod credentials;
mod failure;
mod fetch;
mod mirrors;
mod places;
mod sources;
mod tls;
mod transport;
mod upload;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use reqwest::header::{AUTHORIZATION, LOCATION};
use reqwest::{Client, Method, Request, RequestBuilder, Response, StatusCode, Url};
pub(super) use sources::Sources;
use tokio::sync::Mutex;
pub use transport::{proxy_exceptions, use_built_in_resolver};

use super::{Reference, invalid};
use crate::Result;
use auth::{Renewals, Session};
use backoff::Backoff;
use failure::{Attempt, Failure};
use mirrors::{Location, Scheme};
use places::Places;
use transport::{Rule, host_of};

const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Speak HTTP without TLS, even beyond loopback.
    pub plain_http: bool,
    /// Ask for the right to push as well.
    pub push: bool,
    /// How long a connection may stay silent.
    pub timeout: Duration,
    /// How long a request is repeated while it fails in a way that may pass.
    pub retry_budget: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { plain_http: false, push: false, timeout: Duration::from_secs(30), retry_budget: Duration::from_secs(60) }
    }
}

pub(super) struct Registry {
    client: Client,
    /// For a push's streams. The other client's timeout would run out however well a long upload went.
    uploader: Option<Client>,
    /// Ends in `/v2/`.
    base: Url,
    reference: Reference,
    settings: Settings,
    rule: Rule,
    session: Mutex<Session>,
    /// The hosts that have answered. If one of them refuses a connection, it is probably restarting.
    reached: std::sync::Mutex<HashSet<String>>,
}

impl Registry {
    async fn connect(location: &Location, settings: Settings) -> Result<Self> {
        let Location { reference, scheme, root } = location;
        let host = reference.server();
        let url = |scheme: &str| {
            let url = Url::parse(&format!("{scheme}://{host}{root}/v2/"));
            url.map_err(|_| invalid(format!("{host} is no host name or address"), "check the image's name"))
        };
        let mut base = url(if *scheme == Scheme::Http { "http" } else { "https" })?;
        let (rule, tls) =
            (Rule::new(&base, *scheme != Scheme::Https), tls::config(reference, &Places::of_this_host())?);
        let client = transport::client(rule, &tls, settings.timeout, Some(settings.timeout))?;
        let uploader = settings.push.then(|| transport::client(rule, &tls, settings.timeout, None)).transpose()?;
        // A registry on loopback may speak either. One with a bad certificate does speak TLS.
        if (rule == Rule::Loopback || *scheme == Scheme::Either)
            && client.get(base.clone()).send().await.is_err_and(|error| !failure::speaks_tls(&error))
        {
            base = url("http")?;
        }
        let reference = reference.clone();
        Ok(Self {
            client,
            uploader,
            base,
            reference,
            settings,
            rule,
            session: Mutex::default(),
            reached: Default::default(),
        })
    }

    /// The address of `path`, such as `blobs/uploads/`, in the repository.
    fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{}/{path}", self.base.path(), self.reference.repository));
        url
    }

    /// Sends what `request` builds, and again after signing in if the registry asks for that. Any answer but a
    /// success is a failure. `what` names the thing that is asked for.
    async fn send(&self, what: &str, request: impl Fn(&Client) -> RequestBuilder) -> Attempt<Response> {
        let mut renewals = Renewals::default();
        loop {
            let mut request = request(&self.client).build().map_err(|error| self.broken(&error))?;
            let authorization = self.session.lock().await.authorization.clone();
            if let Some(value) = authorization.clone().filter(|_| self.owns(request.url())) {
                request.headers_mut().insert(AUTHORIZATION, value);
            }
            let response = self.follow(request).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            // A host that the registry redirects to has no claim to the user's password.
            let is_denial = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&response.status());
            if is_denial && !self.owns(response.url()) {
                return Err(self.refusal_elsewhere(&response));
            }
            let mut session = self.session.lock().await;
            let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
            // Another request may have renewed the token meanwhile.
            if is_unauthorized && session.authorization != authorization {
                continue;
            }
            if !is_unauthorized || !self.renew(&mut session, response.headers(), &mut renewals).await? {
                return Err(self.refusal(what, response, session.login.as_ref()).await);
            }
        }
    }

    /// Sends `request` and follows redirects. Credentials stay behind for good at the first that leaves their host.
    /// reqwest would send them again if the new host redirected to itself.
    async fn follow(&self, mut request: Request) -> Attempt<Response> {
        for _ in 0..=MAX_REDIRECTS {
            self.rule.check(request.url())?;
            let copy = request.try_clone();
            let client = self.uploader.as_ref().filter(|_| copy.is_none()).unwrap_or(&self.client);
            let response = client.execute(request).await.map_err(|error| self.broken(&error))?;
            if let Ok(mut reached) = self.reached.lock() {
                reached.insert(host_of(response.url()));
            }
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let target = location.and_then(|value| response.url().join(value.to_str().ok()?).ok());
            let Some((mut next, target)) = copy.zip(target) else { return Ok(response) };
            if target.origin() != next.url().origin() {
                // A body may hold a token.
                if ![Method::GET, Method::HEAD].contains(next.method()) {
                    return Ok(response);
                }
                next.headers_mut().remove(AUTHORIZATION);
            }
            *next.url_mut() = target;
            request = next;
        }
        Err(self.misbehaved("gave too many redirects").into())
    }

    /// Repeats `attempt`, with growing pauses, while it fails in a way that may pass.
    async fn retry<T>(&self, mut attempt: impl AsyncFnMut() -> Attempt<T>) -> Result<T> {
        let (mut backoff, mut first_failure) = (Backoff::new(self.settings.retry_budget), None);
        loop {
            let failure = match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let now = Instant::now();
            match backoff.next(failure.retry, now - *first_failure.get_or_insert(now), backoff::jitter()) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return Err(failure.give_up()),
            }
        }
    }

    fn owns(&self, url: &Url) -> bool {
        url.origin() == self.base.origin()
    }
}

#[cfg(test)]
mod tests;
