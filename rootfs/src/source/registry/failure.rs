//! What went wrong with a request, in words for its user, and whether another try may help.

use std::time::{Duration, SystemTime};

use oci_client::errors::{OciEnvelope, OciErrorCode};
use reqwest::{Response, StatusCode};

use super::Registry;
use super::backoff::{Retry, come_back};
use super::credentials::{Found, Login};
use super::transport::host_of;
use crate::source::{quoted, words};
use crate::{Error, ErrorKind};

pub type Attempt<T> = Result<T, Failure>;

pub struct Failure {
    pub error: Error,
    pub retry: Retry,
    /// That of the answer, if there was one.
    pub status: Option<StatusCode>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry: Retry::Never, status: None }
    }
}

impl Failure {
    fn passing(message: String, remedy: &str) -> Self {
        Self { retry: Retry::After(Duration::ZERO), ..Error::new(ErrorKind::Network, message, remedy).into() }
    }

    /// The error to report, with the time at which the server wants the next attempt.
    pub fn give_up(mut self) -> Error {
        if let Retry::After(wait) = self.retry
            && !wait.is_zero()
        {
            self.error.message += &format!(", and asks to try again {}", come_back(wait, SystemTime::now()));
        }
        self.error
    }
}

fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.skip(1).last().map_or_else(|| "the request is not valid".into(), words)
}

/// The TLS error is wrapped in I/O errors, which hide it from `source`.
fn is_about_certificate(error: &reqwest::Error) -> bool {
    root_cause(error).contains("peer certificate")
}

/// Whether the server ended the handshake for a reason other than a fault of its own.
fn is_rejection(error: &reqwest::Error) -> bool {
    let cause = root_cause(error);
    cause.contains("fatal alert") && !cause.contains("InternalError")
}

pub(super) fn speaks_tls(error: &reqwest::Error) -> bool {
    is_about_certificate(error) || is_rejection(error)
}

fn may_pass(status: StatusCode) -> bool {
    let is_unsupported = [StatusCode::NOT_IMPLEMENTED, StatusCode::HTTP_VERSION_NOT_SUPPORTED].contains(&status);
    status.is_server_error() && !is_unsupported || status == StatusCode::REQUEST_TIMEOUT
}

impl Registry {
    /// Explains a request that got no whole answer.
    pub fn broken(&self, error: &reqwest::Error) -> Failure {
        let (host, cause) = (host_of(error.url().unwrap_or(&self.base)), root_cause(error));
        let permanent = |message: String, remedy: &str| Error::new(ErrorKind::Network, message, remedy).into();
        let folder = format!("~/.config/docker/certs.d/{}", self.reference.registry);
        if error.is_timeout() {
            let message = format!("the connection to {host} stalled for {:?}", self.settings.timeout);
            Failure::passing(message, "check the network and HTTPS_PROXY, and try again")
        } else if is_about_certificate(error) {
            let remedy = format!(
                "install the host's CA certificates, or put the registry's CA into {folder}/ca.crt or SSL_CERT_FILE"
            );
            permanent(format!("cannot trust {host}: {cause}"), &remedy)
        } else if is_rejection(error) {
            let remedy = format!("if it wants a client certificate, put client.cert and client.key into {folder}");
            permanent(format!("{host} refused the TLS handshake: {cause}"), &remedy)
        } else if error.is_builder() {
            permanent(format!("cannot follow {host}: {cause}"), "check the registry's set-up")
        } else if cause.contains("corrupt message") {
            let remedy = "if you trust the network, give --plain-http to `cinderbox image pull`, or to `snapshot push` or `pull`";
            permanent(format!("{host} does not speak TLS"), remedy)
        } else if error.is_connect() {
            let remedy = "check the image's name, the network and HTTPS_PROXY";
            let failure = Failure::passing(format!("cannot connect to {host}: {cause}"), remedy);
            let has_answered = self.reached.lock().is_ok_and(|reached| reached.contains(&host));
            if has_answered { failure } else { Failure { retry: Retry::Briefly, ..failure } }
        } else {
            self.cut(&cause)
        }
    }

    pub(super) fn cut(&self, cause: &str) -> Failure {
        let message = format!("the connection to {} was cut: {cause}", self.reference.registry);
        Failure::passing(message, "check the network, and try again")
    }

    /// Explains an answer that is no success.
    pub(super) async fn refusal(&self, what: &str, response: Response, login: Option<&Found>) -> Failure {
        let (status, host) = (response.status(), &self.reference.registry);
        let later = Retry::from_headers(response.headers(), SystemTime::now());
        let body = self.body("an error", response).await.unwrap_or_default();
        let first = serde_json::from_slice::<OciEnvelope>(&body).ok().and_then(|all| all.errors.into_iter().next());
        let said = first.as_ref().map(|error| format!(" (\"{}\")", quoted(&error.message))).unwrap_or_default();
        let repository = &self.reference.repository;
        let answered = |remedy| Error::new(ErrorKind::Network, format!("{host} answered {status}{said}"), remedy);
        let (error, retry) = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => (self.denial(login, &said), Retry::Never),
            StatusCode::NOT_FOUND => {
                let message = match first.map(|error| error.code) {
                    Some(OciErrorCode::NameUnknown) => format!("{host} has no repository {repository}"),
                    _ => format!("{host} has no {what} in {repository}"),
                };
                (Error::new(ErrorKind::NotFound, message, "check the image's name and tag"), Retry::Never)
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                (answered("put USER:PASSWORD@ into the proxy's address"), Retry::Never)
            }
            StatusCode::TOO_MANY_REQUESTS => {
                (answered("wait, use a mirror, or sign in with `docker login` for a higher limit"), later)
            }
            _ if may_pass(status) => (answered("try again later"), later),
            _ => (answered("check the image's name, and that this is a registry"), Retry::Never),
        };
        Failure { error, retry, status: Some(status) }
    }

    /// Blob storage knows nothing of the user's login. Its addresses expire, and another try gets a new one.
    pub(super) fn refusal_elsewhere(&self, response: &Response) -> Failure {
        let (registry, host, status) = (&self.reference.registry, host_of(response.url()), response.status());
        let message = format!("{registry} points to {host}, which answered {status}");
        let remedy = "check that the network and HTTPS_PROXY allow that host, and try again";
        Failure { error: Error::new(ErrorKind::Network, message, remedy), retry: Retry::Briefly, status: Some(status) }
    }

    pub(super) fn misbehaved(&self, deed: &str) -> Error {
        Error::new(ErrorKind::Network, format!("{} {deed}", self.reference.registry), "check that it is a registry")
    }

    pub(super) fn denial(&self, found: Option<&Found>, said: &str) -> Error {
        let (host, repository) = (&self.reference.registry, &self.reference.repository);
        let message = match found.map_or(&Login::Anonymous, |found| &found.login) {
            Login::Anonymous => format!("{host} wants a login for {repository}, or has no such repository{said}"),
            Login::Unreadable(why) => format!("{host} wants a login for {repository}, which cannot be read from {why}"),
            Login::Password { user, .. } => {
                format!("{host} refused the password of {} for {repository}{said}", quoted(user))
            }
            Login::IdentityToken(_) | Login::AccessToken(_) => {
                format!("{host} refused your token for {repository}{said}")
            }
        };
        let file = found.and_then(|found| found.file.as_deref()).unwrap_or("~/.docker/config.json".as_ref()).display();
        let remedy = format!("check the name, and sign in with `docker login {host}` or in {file}");
        Error::new(ErrorKind::Denied, message, remedy)
    }
}
