//! The sandbox API: processes and files.
//!
//! Processes are the library's jobs, so the guest remembers them and the server need not. A stream has no thread:
//! its reply reads from the guest only when the client has taken the last piece.

pub mod code;
mod code_events;
mod connect;
mod contents;
mod entries;
pub mod health;
mod input;
mod metadata;
pub mod multipart;
mod process;
mod stream;
mod watch;

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cinderbox_sandbox::{Error, ErrorKind, Files};
use hyper::header::AUTHORIZATION;
use hyper::{Method, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::http::{self, Failure, Reply, Request, Result};
use crate::running::RunningSandbox;
use connect::{streaming, unary};

/// The version of E2B's daemon whose features the SDKs may use.
pub const VERSION: &str = "0.6.4";

/// What this API remembers of one sandbox. The lanes bound the threads that a guest can tie up and the memory that
/// its clients can, and are apart so that a command that reads no input can still be killed.
#[derive(Default)]
pub struct State {
    calls: Lane<16>,
    large_calls: Lane<8>,
    inputs: Lane<8>,
    input_streams: Lane<16>,
    transfers: Lane<32>,
    watches: Lane<32>,
    code_calls: Lane<8>,
    executions: Lane<32>,
    health_checks: Lane<4>,
    pub pausing: health::Pausing,
    watchers: Mutex<HashMap<String, Arc<watch::Polled>>>,
    last_call: AtomicI64,
}

impl State {
    /// When a client last called, in milliseconds since 1970.
    pub fn last_call(&self) -> i64 {
        self.last_call.load(Ordering::Relaxed)
    }

    pub fn note_call(&self) {
        self.last_call.store(crate::log::now(), Ordering::Relaxed);
    }
}

/// Lets `N` things happen at once.
struct Lane<const N: usize>(Arc<Semaphore>);

impl<const N: usize> Default for Lane<N> {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(N)))
    }
}

impl<const N: usize> Lane<N> {
    async fn enter(&self) -> OwnedSemaphorePermit {
        Arc::clone(&self.0).acquire_owned().await.expect("a lane is never closed")
    }

    fn try_enter(&self, what: &str) -> Result<OwnedSemaphorePermit> {
        let full = || Failure::new(StatusCode::TOO_MANY_REQUESTS, format!("the sandbox has {N} {what} already"));
        Arc::clone(&self.0).try_acquire_owned().map_err(|_| full())
    }

    /// Makes a call into the library. It keeps its place until it returns, even if the client has gone.
    async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> cinderbox_sandbox::Result<T> + Send + 'static,
    ) -> Result<T> {
        let place = self.enter().await;
        http::blocking(move || (call(), place).0).await.map_err(failure)
    }
}

/// Who asks, and of which sandbox.
struct Caller {
    running: Arc<RunningSandbox>,
    /// The user that the request names.
    named_user: Option<String>,
}

impl Caller {
    fn user(&self) -> Option<&str> {
        self.named_user.as_deref().or(self.running.user.as_deref())
    }

    fn files(&self) -> Files {
        self.running.sandbox.files(self.user())
    }

    fn state(&self) -> &State {
        &self.running.envd
    }
}

/// Whether `path` belongs to this API.
pub fn owns(path: &str) -> bool {
    ["/process.", "/filesystem.", "/files", "/envs", "/init"].iter().any(|prefix| path.starts_with(prefix))
}

/// Answers a request that came with the token of the sandbox `running`.
pub async fn handle(request: Request, running: Arc<RunningSandbox>) -> Reply {
    let named_user = match named_user(&request) {
        Ok(user) => user.filter(|user| !user.is_empty()),
        Err(failure) => return failure.connect_reply(),
    };
    let (caller, uri) = (Caller { running, named_user }, request.uri().clone());
    match (request.method().clone(), uri.path()) {
        (Method::GET, "/files") => conclude(&caller, contents::download(&caller, &uri).await).await,
        (Method::POST, "/files") => conclude(&caller, contents::upload(&caller, request).await).await,
        (Method::GET, "/envs") => http::json(StatusCode::OK, &caller.running.env),
        (Method::POST, "/process.Process/Start") => streaming(request, caller, process::start).await,
        (Method::POST, "/process.Process/Connect") => streaming(request, caller, process::connect).await,
        (Method::POST, "/process.Process/List") => unary(request, caller, process::list).await,
        (Method::POST, "/process.Process/Update") => unary(request, caller, process::update).await,
        (Method::POST, "/process.Process/SendSignal") => unary(request, caller, process::signal).await,
        (Method::POST, "/process.Process/SendInput") => unary(request, caller, input::send).await,
        (Method::POST, "/process.Process/CloseStdin") => unary(request, caller, input::close).await,
        (Method::POST, "/process.Process/StreamInput") => input::stream(request, caller).await,
        (Method::POST, "/filesystem.Filesystem/Stat") => unary(request, caller, entries::stat).await,
        (Method::POST, "/filesystem.Filesystem/ListDir") => unary(request, caller, entries::list).await,
        (Method::POST, "/filesystem.Filesystem/MakeDir") => unary(request, caller, entries::make_folder).await,
        (Method::POST, "/filesystem.Filesystem/Move") => unary(request, caller, entries::rename).await,
        (Method::POST, "/filesystem.Filesystem/Remove") => unary(request, caller, entries::remove).await,
        (Method::POST, "/filesystem.Filesystem/WatchDir") => streaming(request, caller, watch::stream).await,
        (Method::POST, "/filesystem.Filesystem/CreateWatcher") => unary(request, caller, watch::create).await,
        (Method::POST, "/filesystem.Filesystem/GetWatcherEvents") => unary(request, caller, watch::poll).await,
        (Method::POST, "/filesystem.Filesystem/RemoveWatcher") => unary(request, caller, watch::remove).await,
        (method, path) => Failure::unsupported(format_args!("{method} {path}")).connect_reply(),
    }
}

async fn conclude(caller: &Caller, transfer: Result<Reply>) -> Reply {
    match transfer {
        Ok(reply) => reply,
        Err(failure) => health::explain(&caller.running, failure).await.reply(),
    }
}

/// `/files` names its user in the query, and a call as the name of a Basic login.
fn named_user(request: &Request) -> Result<Option<String>> {
    if let Some(user) = http::query(request.uri(), "username") {
        return Ok(Some(user));
    }
    let header = request.headers().get(AUTHORIZATION);
    let Some(encoded) = header.and_then(|value| value.as_bytes().strip_prefix(b"Basic ")) else { return Ok(None) };
    let login = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let login = login.ok_or_else(|| Failure::invalid("the Authorization header is not Basic with a name in base64"))?;
    Ok(login.split(':').next().map(String::from))
}

/// For calls on files and jobs, where a bad request or a limit comes with a remedy that the client can use.
/// On a 502, the SDKs ask `/health` whether the sandbox is still there.
fn failure(error: Error) -> Failure {
    match http::status_of(error.kind()) {
        Some(status) => Failure::new(status, error),
        None if error.kind() == ErrorKind::Limit => Failure::new(StatusCode::INSUFFICIENT_STORAGE, error),
        None => Failure::of_library(StatusCode::BAD_GATEWAY, &error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::FleetError;

    #[test]
    fn a_client_is_never_sent_to_the_hosts_command_line() {
        let error = |kind| Error::new(kind, "it is dead", "see `cinderbox logs i1`");
        let of_calls = [ErrorKind::GuestCrash, ErrorKind::CpuTimeLimit, ErrorKind::Host, ErrorKind::Stopped]
            .map(error)
            .map(failure);
        let of_fleet = [ErrorKind::Invalid, ErrorKind::NotFound, ErrorKind::Stopped]
            .map(error)
            .map(FleetError::from)
            .map(Failure::from);
        for Failure { message, remedy, .. } in of_calls.into_iter().chain(of_fleet) {
            assert!(message.starts_with("it is dead\n  if ") && !message.contains("cinderbox"), "{message}");
            assert_eq!(remedy.as_deref(), Some("see `cinderbox logs i1`"));
        }
        assert_eq!(
            failure(Error::new(ErrorKind::Invalid, "too long", "ask for less")).message,
            "too long\n  ask for less"
        );
    }
}
