//! URLs for one file, which the SDKs sign with a sandbox's token. Whoever has one needs nothing else.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{Context, SHA256};
use subtle::ConstantTimeEq;

use crate::fleet::Slot;
use crate::http::{self, Failure, Reply, Request, Result};
use crate::running::RunningSandbox;
use crate::{envd, log};

/// Marks an upload that may write only the file that its query names.
#[derive(Clone)]
pub struct OneFile;

pub struct Signature {
    given: Vec<u8>,
    /// Of the signed text before the token.
    beginning: Context,
    /// In seconds since 1970.
    expiry: Option<i64>,
}

pub fn is_signed(request: &Request) -> bool {
    let has_signature = request.uri().path() == "/files" && http::query(request.uri(), "signature").is_some();
    has_signature && !request.headers().contains_key("x-access-token")
}

impl Signature {
    pub fn of(request: &Request) -> Result<Self> {
        let query = |name| http::query(request.uri(), name);
        let operation = match *request.method() {
            Method::GET => "read",
            Method::POST => "write",
            _ => return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "use a signed URL with GET or POST")),
        };
        let (path, user) = (query("path").unwrap_or_default(), query("username").unwrap_or_default());
        // Colons divide the signed text, so one here could pass a part of the path off as the operation.
        if user.contains(':') {
            return Err(Failure::invalid("the user of a signed URL cannot have a colon; leave the group out"));
        }
        let expiry = query("signature_expiration").map(|time| time.parse()).transpose();
        let expiry = expiry.map_err(|_| Failure::invalid("signature_expiration must be in seconds since 1970"))?;
        let given = query("signature").and_then(|text| BASE64_STANDARD_NO_PAD.decode(text.strip_prefix("v1_")?).ok());
        let mut beginning = Context::new(&SHA256);
        beginning.update(format!("{path}:{operation}:{user}:").as_bytes());
        Ok(Self { given: given.unwrap_or_default(), beginning, expiry })
    }

    /// The one of `slots` whose token made it.
    pub fn signer(&self, slots: Vec<Arc<Slot>>) -> Result<Arc<Slot>> {
        let refuse = |message| Err(Failure::new(StatusCode::UNAUTHORIZED, message));
        match slots.into_iter().find(|slot| self.is_made_with(&slot.token)) {
            None => refuse("the signature is not for this sandbox, path, user, operation and expiry"),
            // These are E2B's words.
            Some(_) if self.expiry.is_some_and(|time| time < log::now() / 1000) => {
                refuse("signature is already expired")
            }
            Some(slot) => Ok(slot),
        }
    }

    fn is_made_with(&self, token: &str) -> bool {
        let mut digest = self.beginning.clone();
        digest.update(token.as_bytes());
        if let Some(expiry) = self.expiry {
            digest.update(format!(":{expiry}").as_bytes());
        }
        digest.finish().as_ref().ct_eq(&self.given).into()
    }
}

/// Answers a request whose signature is that of the sandbox `running`.
pub async fn handle(mut request: Request, running: Arc<RunningSandbox>) -> Reply {
    // It could name a user that the signature does not.
    request.headers_mut().remove(header::AUTHORIZATION);
    let (path, is_download) = (http::query(request.uri(), "path"), request.method() == Method::GET);
    if path.is_some() {
        request.extensions_mut().insert(OneFile);
    }
    let mut reply = envd::handle(request, running).await;
    if let Some(path) = path.filter(|_| is_download && reply.status().is_success()) {
        let name = utf8_percent_encode(path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
        let value = HeaderValue::try_from(format!("attachment; filename*=UTF-8''{name}"));
        reply.headers_mut().insert(header::CONTENT_DISPOSITION, value.expect("it is percent-encoded"));
    }
    reply
}

/// The answer to a browser that asks whether it may send such a request.
pub fn preflight() -> Reply {
    let mut reply = http::no_content();
    reply.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, HeaderValue::from_static("*"));
    reply
}

/// Any page may use the URL, and the guest's file never becomes a page of this origin.
pub fn for_browsers(mut reply: Reply) -> Reply {
    reply.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    http::deny_origin(reply.headers_mut());
    reply
}
