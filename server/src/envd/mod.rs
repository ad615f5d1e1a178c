//! The sandbox API: processes and files.

use std::sync::Arc;

use crate::entry::Entry;
use crate::http::{Failure, Reply, Request};

/// The version of E2B's daemon whose features the SDKs may use.
pub const VERSION: &str = "0.5.7";

/// What this API remembers of one sandbox.
#[derive(Default)]
pub struct State {}

/// Whether `path` belongs to this API.
pub fn owns(path: &str) -> bool {
    ["/process.", "/filesystem.", "/files", "/envs", "/init"].iter().any(|prefix| path.starts_with(prefix))
}

/// Answers a request that came with the token of `entry`'s sandbox.
pub async fn handle(request: Request, _entry: Arc<Entry>) -> Reply {
    Failure::unsupported(request.uri().path()).connect_reply()
}
