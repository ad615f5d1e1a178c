//! One sandbox for a model, over the Model Context Protocol on standard input and output.

mod code;
mod excerpt;
mod files;
mod run;
mod state;
mod tools;

use std::sync::Arc;
use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind, Options, Result, Settings, Store};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use tokio::signal::unix::{SignalKind, signal};

use self::state::State;
use self::tools::Tools;
use crate::http::blocking;

/// Serves until the input ends or a signal asks for that, and then removes the sandbox and its checkpoints.
/// First it saves the workspace's changes, or applies them if `options` ask for that, and says so on standard error.
/// No command runs for longer than `timeout`.
pub fn serve_mcp(store: Store, options: Options, settings: Settings, timeout: Option<Duration>) -> Result<()> {
    if options.apply && options.grants.workspace.is_none() {
        return Err(invalid("there is no workspace to apply", "add --workspace DIR"));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::io("start the server", &error))?;
    let state = Arc::new(State::new(store, options, settings));
    let result = runtime.block_on(async {
        let listen = |kind| signal(kind).map_err(|error| Error::io("handle signals", &error));
        let mut terminate = listen(SignalKind::terminate())?;
        let (mut interrupt, mut hang_up) = (listen(SignalKind::interrupt())?, listen(SignalKind::hangup())?);
        let served = tokio::select! {
            served = converse(Tools { state: Arc::clone(&state), timeout }) => served,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            _ = hang_up.recv() => Ok(()),
        };
        // Clients send SIGTERM to a server that is slow to end, so only a person's Ctrl-C cuts this short.
        tokio::select! {
            closed = blocking(move || state.close()) => served.and(closed),
            _ = interrupt.recv() => Err(invalid("interrupted", "the supervisor saves the workspace's changes in the store")),
        }
    });
    // A read of standard input cannot be interrupted.
    runtime.shutdown_background();
    result
}

async fn converse(tools: Tools) -> Result<()> {
    let remedy = "start `cinderbox mcp` from an MCP client";
    match tools.serve(rmcp::transport::stdio()).await {
        Ok(service) => service.waiting().await.map(drop).map_err(|error| Error::new(ErrorKind::Host, error, "")),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(Error::new(
            ErrorKind::Invalid,
            format!("the client did not connect: {:.200}", error.to_string()),
            remedy,
        )),
    }
}

fn invalid(message: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message, remedy)
}
