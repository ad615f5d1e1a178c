//! What went wrong with a request, in words for its user, and whether another try may help.

use std::time::Duration;

use oci_client::errors::{OciEnvelope, OciErrorCode};
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use super::Registry;
use super::credentials::Login;
use super::transport::host_of;
use crate::source::{quoted, words};
use crate::{Error, ErrorKind};

/// A registry that wants a longer pause gets no further request.
const MAX_PAUSE: Duration = Duration::from_secs(30);

pub type Attempt<T> = Result<T, Failure>;

pub struct Failure {
    pub error: Error,
    /// Set if the failure may pass.
    pub retry_after: Option<Duration>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

impl Failure {
    pub(super) fn passing(message: String, remedy: &str) -> Self {
        Self { error: Error::new(ErrorKind::Network, message, remedy), retry_after: Some(Duration::ZERO) }
    }
}

fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.skip(1).last().map_or_else(|| "the request is not valid".into(), words)
}

/// The TLS error is wrapped in I/O errors, which hide it from `source`.
pub(super) fn is_about_certificate(error: &reqwest::Error) -> bool {
    root_cause(error).contains("peer certificate")
}

impl Registry {
    /// Explains a request that got no whole answer.
    pub fn broken(&self, error: &reqwest::Error) -> Failure {
        let (host, cause) = (host_of(error.url().unwrap_or(&self.base)), root_cause(error));
        let permanent = |message: String, remedy: &str| Error::new(ErrorKind::Network, message, remedy).into();
        if error.is_timeout() {
            let message = format!("the connection to {host} stalled for {:?}", self.settings.timeout);
            Failure::passing(message, "check the network and HTTPS_PROXY, and try again")
        } else if is_about_certificate(error) {
            let remedy = "install the host's CA certificates, or set SSL_CERT_FILE to the registry's CA";
            permanent(format!("cannot trust {host}: {cause}"), remedy)
        } else if error.is_builder() {
            permanent(format!("cannot follow {host}: {cause}"), "check the registry's set-up")
        } else if cause.contains("corrupt message") {
            let remedy = "if you trust the network, give --plain-http to `cinderbox image pull`, or to `snapshot push` or `pull`";
            permanent(format!("{host} does not speak TLS"), remedy)
        } else if error.is_connect() {
            let remedy = "check the image's name, the network and HTTPS_PROXY";
            Failure::passing(format!("cannot connect to {host}: {cause}"), remedy)
        } else {
            self.cut(&cause)
        }
    }

    pub(super) fn cut(&self, cause: &str) -> Failure {
        let message = format!("the connection to {} was cut: {cause}", self.reference.registry);
        Failure::passing(message, "check the network, and try again")
    }

    /// Explains an answer that is no success.
    pub(super) async fn refusal(&self, what: &str, response: Response, login: Option<&Login>) -> Failure {
        let (status, host) = (response.status(), &self.reference.registry);
        let pause = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let retry_after = Some(Duration::from_secs(pause.unwrap_or(0))).filter(|pause| *pause <= MAX_PAUSE);
        let body = self.body("an error", response).await.unwrap_or_default();
        let first = serde_json::from_slice::<OciEnvelope>(&body).ok().and_then(|all| all.errors.into_iter().next());
        let said = first.as_ref().map(|error| format!(" (\"{}\")", quoted(&error.message))).unwrap_or_default();
        let repository = &self.reference.repository;
        let answered = |remedy| Error::new(ErrorKind::Network, format!("{host} answered {status}{said}"), remedy);
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => self.denial(login, &said).into(),
            StatusCode::NOT_FOUND => {
                let message = match first.map(|error| error.code) {
                    Some(OciErrorCode::NameUnknown) => format!("{host} has no repository {repository}"),
                    _ => format!("{host} has no {what} in {repository}"),
                };
                Error::new(ErrorKind::NotFound, message, "check the image's name and tag").into()
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => answered("put USER:PASSWORD@ into the proxy's address").into(),
            StatusCode::TOO_MANY_REQUESTS => {
                Failure { error: answered("wait, or sign in with `docker login` for a higher limit"), retry_after }
            }
            _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => {
                Failure { error: answered("try again later"), retry_after }
            }
            _ => answered("check the image's name, and that this is a registry").into(),
        }
    }

    /// Blob storage knows nothing of the user's login. Its addresses expire, and another try gets a new one.
    pub(super) fn refusal_elsewhere(&self, response: &Response) -> Failure {
        let (registry, host, status) = (&self.reference.registry, host_of(response.url()), response.status());
        let message = format!("{registry} points to {host}, which answered {status}");
        Failure::passing(message, "check that the network and HTTPS_PROXY allow that host, and try again")
    }

    pub(super) fn misbehaved(&self, deed: &str) -> Error {
        Error::new(ErrorKind::Network, format!("{} {deed}", self.reference.registry), "check that it is a registry")
    }

    pub(super) fn denial(&self, login: Option<&Login>, said: &str) -> Error {
        let (host, repository) = (&self.reference.registry, &self.reference.repository);
        let message = match login.unwrap_or(&Login::Anonymous) {
            Login::Anonymous => format!("{host} wants a login for {repository}, or has no such repository{said}"),
            Login::Unreadable(why) => format!("{host} wants a login for {repository}, which cannot be read from {why}"),
            Login::Password { user, .. } => {
                format!("{host} refused the password of {} for {repository}{said}", quoted(user))
            }
            Login::IdentityToken(_) | Login::AccessToken(_) => {
                format!("{host} refused your token for {repository}{said}")
            }
        };
        let remedy = format!("check the name, and sign in with `docker login {host}` or in ~/.docker/config.json");
        Error::new(ErrorKind::Denied, message, remedy)
    }
}
