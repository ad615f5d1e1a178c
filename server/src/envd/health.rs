//! Whether a sandbox still runs. After a failure, the SDKs choose their exception by this.
//!
//! A guest's connections close before its supervisor has noticed its end, and that outlives it by a moment. So only
//! the guest's own answer shows that a failure had another cause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cinderbox_sandbox::{Error, SandboxState};
use hyper::StatusCode;

use super::failure;
use crate::http::{self, Failure, Reply, Result};
use crate::running::RunningSandbox;

/// The SDKs wait for 5 s. A guest that is busy, hung or being saved still counts as running.
const TIMEOUT: Duration = Duration::from_secs(4);

/// Set from when the server begins to pause the sandbox.
#[derive(Clone, Default)]
pub struct Pausing(Arc<AtomicBool>);

impl Pausing {
    pub fn set(&self, is_on: bool) {
        self.0.store(is_on, Ordering::SeqCst);
    }

    pub(super) fn is_on(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    /// For a stream that has broken. Left in doubt, its client would ask `/health`, and so might resume the sandbox.
    pub(super) fn explain(&self, error: Error) -> Failure {
        if self.is_on() { gone("it was paused") } else { failure(error) }
    }
}

pub async fn check(running: &RunningSandbox) -> Result<Reply> {
    if is_alive(running).await { Ok(http::no_content()) } else { Err(gone("it has ended")) }
}

/// For `/files`, whose clients do not ask `/health` after an answer.
pub(super) async fn explain(running: &RunningSandbox, failure: Failure) -> Failure {
    if failure.status == StatusCode::BAD_GATEWAY && !is_alive(running).await { gone("it has ended") } else { failure }
}

async fn is_alive(running: &RunningSandbox) -> bool {
    let sandbox = running.sandbox.clone();
    // A request that fails has waited for the supervisor to learn why.
    let ask = move || Ok(sandbox.guest_usage().is_ok() || sandbox.info().state == SandboxState::Running);
    match tokio::time::timeout(TIMEOUT, running.envd.health_checks.run(ask)).await {
        Ok(Ok(is_alive)) => is_alive,
        _ => running.sandbox.is_running(),
    }
}

/// The SDKs look for this status and the words "was not found".
fn gone(reason: &str) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, format!("the running sandbox was not found: {reason}"))
}
