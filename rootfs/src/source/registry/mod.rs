//! A connection to one repository of a registry: transport, signing in, retries and what their failures mean.
//!
//! oci-client's own client is not used. It buffers a server's answers without bound, panics on a host with no CA
//! certificates, and knows no identity tokens.

mod auth;
mod credentials;
mod failure;
mod fetch;
mod transport;
mod upload;

use std::time::Duration;

pub use failure::{Attempt, Failure};
use reqwest::header::{AUTHORIZATION, HeaderValue, LOCATION};
use reqwest::{Client, Method, Request, RequestBuilder, Response, StatusCode, Url};
use tokio::sync::Mutex;
pub use transport::{proxy_exceptions, use_built_in_resolver};

use super::{Reference, invalid};
use crate::Result;
use credentials::Login;
use transport::Rule;

const ATTEMPTS: u32 = 4;
const MAX_REDIRECTS: usize = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Speak HTTP without TLS, even beyond loopback.
    pub plain_http: bool,
    /// Ask for the right to push as well.
    pub push: bool,
    /// How long a connection may stay silent.
    pub timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { plain_http: false, push: false, timeout: Duration::from_secs(30) }
    }
}

pub struct Registry {
    client: Client,
    /// For a push's streams. The other client's timeout would run out however well a long upload went.
    uploader: Option<Client>,
    /// Ends in `/v2/`.
    base: Url,
    reference: Reference,
    settings: Settings,
    rule: Rule,
    session: Mutex<Session>,
}

#[derive(Default)]
struct Session {
    /// Looked up when the registry first asks.
    login: Option<Login>,
    authorization: Option<HeaderValue>,
}

impl Registry {
    pub async fn connect(reference: &Reference, settings: Settings) -> Result<Self> {
        let host = reference.server();
        let url = |scheme: &str| {
            let url = Url::parse(&format!("{scheme}://{host}/v2/"));
            url.map_err(|_| invalid(format!("{host} is no host name or address"), "check the image's name"))
        };
        let mut base = url(if settings.plain_http { "http" } else { "https" })?;
        let rule = Rule::new(&base, settings.plain_http);
        let client = transport::client(rule, settings.timeout, Some(settings.timeout))?;
        let uploader = settings.push.then(|| transport::client(rule, settings.timeout, None)).transpose()?;
        // A registry on loopback may speak either. One with a bad certificate does speak TLS.
        if rule == Rule::Loopback
            && client.get(base.clone()).send().await.is_err_and(|error| !failure::is_about_certificate(&error))
        {
            base = url("http")?;
        }
        Ok(Self { client, uploader, base, reference: reference.clone(), settings, rule, session: Mutex::default() })
    }

    /// The address of `path`, such as `blobs/uploads/`, in the repository.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("/v2/{}/{path}", self.reference.repository));
        url
    }

    /// Sends what `request` builds, and again after signing in if the registry asks for that. Any answer but a
    /// success is a failure. `what` names the thing that is asked for.
    pub async fn send(&self, what: &str, request: impl Fn(&Client) -> RequestBuilder) -> Attempt<Response> {
        let mut has_signed_in = false;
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
            if response.status() != StatusCode::UNAUTHORIZED || has_signed_in {
                return Err(self.refusal(what, response, session.login.as_ref()).await);
            }
            // Another request may have renewed the token meanwhile.
            if session.authorization == authorization {
                let login = session.login.get_or_insert_with(|| Login::find(&self.reference.registry));
                session.authorization = Some(self.sign_in(response, login).await?);
            }
            has_signed_in = true;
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
    pub async fn retry<T>(&self, mut attempt: impl AsyncFnMut() -> Attempt<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(Failure { error, retry_after: None }) => return Err(error),
                Err(Failure { error, .. }) if failures + 1 == ATTEMPTS => return Err(error),
                Err(Failure { retry_after: Some(least), .. }) => {
                    tokio::time::sleep(least.max(FIRST_PAUSE * (1 << failures))).await;
                    failures += 1;
                }
            }
        }
    }

    fn owns(&self, url: &Url) -> bool {
        url.origin() == self.base.origin()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Remote;

    #[test]
    fn a_server_that_never_answers_is_given_up() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let reference = Reference::parse(&format!("{}/app", silent.local_addr().unwrap())).unwrap();
        let settings = Settings { timeout: Duration::from_millis(50), ..Settings::default() };
        let message = Remote::resolve(&reference, settings).err().unwrap().message;
        assert!(message.contains("stalled for 50ms"), "{message}");
    }
}
