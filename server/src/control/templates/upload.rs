//! The files of a COPY step. The SDKs send them without the API key, so their URL holds a ticket.

use std::sync::Arc;

use hyper::body::Body as _;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use crate::domain::BaseUrl;
use crate::fleet::FleetError;
use crate::fleet::templates::Uploads;
use crate::http::{self, Failure, Reply, Request, Result, blocking};

pub const PATH: &str = "/uploads/";

/// It has a URL even for files that are there, since the client may want to replace them.
pub fn link(uploads: &Uploads, head: &Parts, hash: &str) -> Result<Value> {
    let is_present = uploads.find(hash)?.is_some();
    let BaseUrl(base) = head.extensions.get().expect("the router adds it");
    Ok(json!({ "present": is_present, "url": format!("{base}{PATH}{hash}?ticket={}", uploads.issue_ticket(hash)) }))
}

/// Uses the request's ticket up, and returns the hash that it is for.
pub fn admit(uploads: &Uploads, request: &Request) -> Result<String> {
    let hash = request.uri().path().strip_prefix(PATH).unwrap_or_default();
    let ticket = http::query(request.uri(), "ticket").unwrap_or_default();
    if request.method() == Method::PUT && uploads.redeem(hash, &ticket) {
        return Ok(hash.into());
    }
    Err(Failure::new(StatusCode::FORBIDDEN, "an upload's URL admits one PUT within an hour; ask for another"))
}

pub async fn receive(uploads: Arc<Uploads>, hash: String, request: Request) -> Result<Reply> {
    let mut body = request.into_body();
    let no_length = || Failure::new(StatusCode::LENGTH_REQUIRED, "an upload needs a Content-Length");
    let length = body.size_hint().exact().ok_or_else(no_length)?;
    let mut receiver = blocking(move || uploads.receive(&hash, length)).await.map_err(|error| match error {
        // The SDKs show only the status, so the log has to tell why.
        FleetError::Full(message) => {
            Failure { remedy: Some(message.clone()), ..Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message) }
        }
        other => other.into(),
    })?;
    while let Some(chunk) = http::next_chunk(&mut body).await? {
        receiver = blocking(move || receiver.write(&chunk).map(|()| receiver)).await?;
    }
    blocking(move || receiver.finish()).await?;
    Ok(http::json(StatusCode::OK, &json!({})))
}
