//! Sandboxes for other programs: the HTTP API that E2B's SDKs speak.
//!
//! One thread serves all connections. The sandbox library blocks, so its calls go through `http::blocking`.

mod entry;
mod envd;
mod http;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What these locks guard stays consistent if a thread panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
