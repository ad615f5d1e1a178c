//! The code interpreter's routes, which the SDKs look for at a port of their own.

use std::sync::Arc;

use crate::http::{Failure, Reply, Request};
use crate::running::RunningSandbox;

/// Answers a request that came with one of the tokens of the sandbox `running`.
pub async fn handle(request: Request, _running: Arc<RunningSandbox>) -> Reply {
    Failure::not_found(format_args!("the code interpreter has no route {:.200}", request.uri().path())).reply()
}
