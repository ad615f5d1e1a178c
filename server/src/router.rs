//! Which half of the API a request is for, and whether its sender may use it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use hyper::header::HeaderValue;
use serde_json::json;

use crate::fleet::{Fleet, Slot};
use crate::http::{self, Failure, Reply, Request, Result, blocking};
use crate::metrics::Metrics;
use crate::running::RunningSandbox;
use crate::{control, credentials, envd, log};

/// The port of the sandbox API, as the SDKs name it.
const ENVD_PORT: &str = "49983";
/// That of the code interpreter.
const CODE_PORT: &str = "49999";

pub struct Router {
    fleet: Arc<Fleet>,
    key: String,
    metrics: Metrics,
    connections: AtomicUsize,
}

/// One connection.
pub struct Client {
    router: Arc<Router>,
    peer: SocketAddr,
    trusted: AtomicBool,
}

impl Router {
    pub fn new(fleet: Arc<Fleet>, key: String) -> Self {
        Self { fleet, key, metrics: Metrics::default(), connections: AtomicUsize::new(0) }
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }

    pub fn admit(self: &Arc<Self>, peer: SocketAddr) -> Client {
        self.connections.fetch_add(1, Ordering::Relaxed);
        Client { router: Arc::clone(self), peer, trusted: AtomicBool::new(false) }
    }

    pub fn count_refusal(&self) {
        self.metrics.count("connection", StatusCode::TOO_MANY_REQUESTS.as_u16(), Duration::ZERO);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.router.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Client {
    /// Whether it has shown the key or a token.
    pub fn is_trusted(&self) -> bool {
        self.trusted.load(Ordering::Relaxed)
    }

    pub async fn answer(&self, request: Request) -> Reply {
        let (began, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
        let id = request.headers().get("e2b-sandbox-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
        let (api, result) = match (uri.path(), &id) {
            ("/health", None) => ("server", Ok(http::json(StatusCode::OK, &json!({ "status": "ok" })))),
            ("/metrics", None) => ("server", self.metrics(request).await),
            (path, _) if path == "/health" || envd::owns(path) => {
                ("sandbox", self.sandbox(request, id.as_deref()).await)
            }
            (_, Some(_)) if !request.headers().contains_key("x-api-key") => {
                ("sandbox", self.sandbox(request, id.as_deref()).await)
            }
            _ if is_for_public_name(&request) => ("sandbox", Err(Failure::unsupported("a sandbox's public host name"))),
            _ => ("control", self.control(request).await),
        };
        // Others' messages may repeat what the client sent.
        let trouble = result.as_ref().err().filter(|failure| failure.status == StatusCode::INTERNAL_SERVER_ERROR);
        let trouble = trouble.map(|failure| failure.message.clone());
        let is_call = api == "sandbox" && uri.path().contains('.');
        let reply = result.unwrap_or_else(|failure| if is_call { failure.connect_reply() } else { failure.reply() });

        let (status, time) = (reply.status().as_u16(), began.elapsed());
        self.router.metrics.count(api, status, time);
        if api != "server" || !reply.status().is_success() {
            let mut fields = json!({
                "peer": self.peer.to_string(),
                "method": format!("{:.20}", method.as_str()),
                "path": format!("{:.200}", uri.path()),
                "sandbox": id.map(|id| format!("{id:.63}")),
                "status": status,
                "microseconds": u64::try_from(time.as_micros()).unwrap_or(u64::MAX),
                "message": trouble,
            });
            if let Some(Failure { remedy: Some(remedy), .. }) = reply.extensions().get() {
                fields["remedy"] = remedy.as_str().into();
            }
            if trouble.is_some() { log::warning("request", fields) } else { log::info("request", fields) }
        }
        reply
    }

    /// It names sandboxes, as does the list that the same key opens.
    async fn metrics(&self, request: Request) -> Result<Reply> {
        self.check_key(&request)?;
        let fleet = Arc::clone(&self.router.fleet);
        let stats = blocking(move || fleet.stats()).await;
        let text = self.router.metrics.render(&self.router.fleet.census(), &stats, self.router.connections());
        Ok(http::reply(StatusCode::OK, "text/plain; version=0.0.4", http::full(text)))
    }

    async fn control(&self, request: Request) -> Result<Reply> {
        self.check_key(&request)?;
        control::handle(request, Arc::clone(&self.router.fleet)).await
    }

    async fn sandbox(&self, request: Request, id: Option<&str>) -> Result<Reply> {
        let Some(id) = id else {
            return Err(match http::query(request.uri(), "signature") {
                Some(_) => Failure::unsupported("a signed URL"),
                None => unauthorized("the headers E2b-Sandbox-Id and X-Access-Token are missing"),
            });
        };
        let (slot, headers) = (self.router.fleet.slot(id).map_err(|_| gone(id))?, request.headers());
        let header = |name| headers.get(name).map(HeaderValue::as_bytes);
        let is_for_code = headers.get("e2b-sandbox-port").is_some_and(|port| port == CODE_PORT);
        let access = self.check(header("x-access-token"), &slot.token, "X-Access-Token is not this sandbox's token");
        if is_for_code {
            let (given, token) = (header("e2b-traffic-access-token"), credentials::traffic_token(&slot.token));
            access.or_else(|_| self.check(given, &token, "the request has neither of this sandbox's tokens"))?;
            return Ok(envd::code::handle(request, self.wake(slot).await?).await);
        }
        access?;
        let running = self.wake(slot).await?;
        if request.headers().get("e2b-sandbox-port").is_some_and(|port| port != ENVD_PORT) {
            return Err(Failure::unsupported("reaching a sandbox's own ports"));
        }
        match request.uri().path() {
            "/health" if running.sandbox.is_running() => Ok(http::no_content()),
            "/health" => Err(gone(id)),
            path if envd::owns(path) => Ok(envd::handle(request, running).await),
            path => Err(Failure::unsupported(path)),
        }
    }

    async fn wake(&self, slot: Arc<Slot>) -> Result<Arc<RunningSandbox>> {
        if let Some(running) = slot.running() {
            return Ok(running);
        }
        let (fleet, id) = (Arc::clone(&self.router.fleet), slot.id.clone());
        blocking(move || fleet.resume_for_traffic(&slot)).await?.ok_or_else(|| gone(&id))
    }

    /// Prometheus sends its credentials as a bearer token.
    fn check_key(&self, request: &Request) -> Result<()> {
        let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
        let given = header("x-api-key").or_else(|| header("authorization")?.strip_prefix(b"Bearer "));
        self.check(given, &self.router.key, "X-API-Key is not this server's API key")
    }

    fn check(&self, given: Option<&[u8]>, secret: &str, complaint: &str) -> Result<()> {
        if !credentials::matches(given, secret) {
            return Err(unauthorized(complaint));
        }
        self.trusted.store(true, Ordering::Relaxed);
        Ok(())
    }
}

/// The SDKs spell such a name `PORT-ID.localhost`.
fn is_for_public_name(request: &Request) -> bool {
    let host = request.headers().get("host").and_then(|host| host.to_str().ok()?.split_once('-'));
    host.is_some_and(|(port, rest)| port.parse::<u16>().is_ok() && rest.contains(".localhost"))
}

fn unauthorized(message: &str) -> Failure {
    Failure::new(StatusCode::UNAUTHORIZED, message)
}

/// The SDKs look for this status and the words "was not found".
fn gone(id: &str) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, format!("the running sandbox {id:.63} was not found"))
}
