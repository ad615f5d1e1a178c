//! Sandboxes for other programs: the HTTP API that E2B's SDKs speak, and MCP.
//!
//! One thread serves all connections. The sandbox library blocks, so its calls go through `http::blocking`.
//! `fleet` owns the sandboxes and knows no routes; `control` and `envd` are the two halves of the API.

#![warn(missing_docs, missing_debug_implementations)]

mod config;
mod control;
mod credentials;
mod domain;
mod envd;
mod fleet;
mod http;
mod listen;
mod log;
mod mcp;
mod metrics;
mod ports;
mod request_body;
mod route;
mod router;
mod running;
mod signed;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::Config;
#[doc(hidden)]
pub use envd::multipart::files_in as multipart_files;
pub use listen::serve;
pub use mcp::serve_mcp;
#[doc(hidden)]
pub use ports::replay::proxied as proxied_reply;

/// What these locks guard stays consistent if a thread panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
