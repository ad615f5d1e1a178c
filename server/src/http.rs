//! Requests, replies and failures, as every route uses them.

use std::fmt::Display;
use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Body as _, Bytes};
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderMap, HeaderValue, X_CONTENT_TYPE_OPTIONS,
};
use serde::Serialize;
use serde_json::json;

use crate::fleet::FleetError;
use crate::request_body::RequestBody;

/// How long a client may leave a request's body waiting.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub type Request = hyper::Request<RequestBody>;
/// An error in a body cuts the connection.
pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;
pub type Reply = hyper::Response<Body>;
pub type Result<T> = std::result::Result<T, Failure>;

/// Why a request was not met.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// What the operator can do, for the log alone.
    pub remedy: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), remedy: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("{:.200} is not supported by cinderbox", what.to_string()))
    }

    /// For an error of the host or the guest. The library's remedy takes access to the host, which a client lacks.
    pub fn of_library(status: StatusCode, error: &Error) -> Self {
        let advice = match error.kind() {
            ErrorKind::GuestCrash | ErrorKind::GuestShutdown | ErrorKind::CpuTimeLimit => {
                "if the sandbox stays so, kill it and create another"
            }
            ErrorKind::Stopped => "if you still need it, connect to it, which resumes it",
            _ => "if this goes on, tell the server's operator",
        };
        Self { status, message: format!("{}\n  {advice}", error.message()), remedy: error.remedy() }
    }

    /// The form of the control API and of `/files`.
    pub fn reply(&self) -> Reply {
        self.reply_with(self.status.as_u16().into())
    }

    /// The form of a Connect call that fails before its stream begins.
    pub fn connect_reply(&self) -> Reply {
        self.reply_with(self.connect_code().into())
    }

    /// The reply carries the failure to the request's line in the log.
    fn reply_with(&self, code: serde_json::Value) -> Reply {
        let mut reply = json(self.status, &json!({ "code": code, "message": self.message }));
        reply.extensions_mut().insert(self.clone());
        reply
    }

    pub fn connect_code(&self) -> &'static str {
        match self.status.as_u16() {
            400 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            408 | 504 => "deadline_exceeded",
            409 => "already_exists",
            413 | 429 | 507 => "resource_exhausted",
            501 => "unimplemented",
            502 | 503 => "unavailable",
            _ => "internal",
        }
    }
}

impl From<FleetError> for Failure {
    fn from(error: FleetError) -> Self {
        let status = match &error {
            FleetError::Invalid(_) => StatusCode::BAD_REQUEST,
            FleetError::NotFound(_) => StatusCode::NOT_FOUND,
            FleetError::Conflict(_) => StatusCode::CONFLICT,
            FleetError::Full(_) => StatusCode::TOO_MANY_REQUESTS,
            FleetError::Stopping | FleetError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            FleetError::Unsupported(feature) => return Self::unsupported(feature),
            FleetError::Library(error) if error.kind() == ErrorKind::Stopped => {
                return Self::of_library(StatusCode::CONFLICT, error);
            }
            FleetError::Library(error) => {
                return Self::of_library(status_of(error.kind()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), error);
            }
        };
        Self::new(status, error)
    }
}

/// For the kinds that a request can be to blame for.
pub fn status_of(kind: ErrorKind) -> Option<StatusCode> {
    match kind {
        ErrorKind::Invalid => Some(StatusCode::BAD_REQUEST),
        ErrorKind::NotFound => Some(StatusCode::NOT_FOUND),
        ErrorKind::Exists => Some(StatusCode::CONFLICT),
        _ => None,
    }
}

pub fn reply(status: StatusCode, content_type: &'static str, body: Body) -> Reply {
    let mut reply = Reply::new(body);
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn json(status: StatusCode, value: &impl Serialize) -> Reply {
    reply(status, "application/json", full(serde_json::to_vec(value).expect("replies have only text keys")))
}

pub fn no_content() -> Reply {
    let mut reply = Reply::new(full(""));
    *reply.status_mut() = StatusCode::NO_CONTENT;
    reply
}

/// Keeps a browser from running or storing a guest's bytes as part of the origin that they come from.
pub fn deny_origin(headers: &mut HeaderMap) {
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox; default-src 'none'"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}

/// The next piece of a request's body, or `None` at its end.
pub async fn next_chunk(body: &mut RequestBody) -> Result<Option<Bytes>> {
    loop {
        match tokio::time::timeout(BODY_TIMEOUT, body.frame()).await.map_err(|_| too_slow())? {
            None => return Ok(None),
            Some(Err(error)) => return Err(Failure::invalid(format!("cannot read the request: {error}"))),
            Some(Ok(frame)) if frame.is_data() => return Ok(frame.into_data().ok()),
            Some(Ok(_trailers)) => {}
        }
    }
}

/// A whole body of at most `limit` bytes.
pub async fn read_body(mut body: RequestBody, limit: usize) -> Result<Vec<u8>> {
    let too_large = || Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the request is over {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = next_chunk(&mut body).await? {
            if bytes.len() + chunk.len() > limit {
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| too_slow())?
}

/// The first value of `name` in the query of `uri`.
pub fn query(uri: &hyper::Uri, name: &str) -> Option<String> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// Does `work` on a thread that may block. It is finished even if the client goes away.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The server is stopping, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}

fn too_slow() -> Failure {
    Failure::new(StatusCode::REQUEST_TIMEOUT, format!("the request's body took over {} s", BODY_TIMEOUT.as_secs()))
}
