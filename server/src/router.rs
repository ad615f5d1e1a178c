//! Whether the sender of a request may use its route, and the line in the log.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::header::HeaderValue;
use hyper::{Method, StatusCode};
use serde_json::json;

use crate::control::templates::upload;
use crate::domain::{BaseUrl, Domain};
use crate::fleet::{Fleet, Slot};
use crate::http::{self, Failure, Reply, Request, Result, blocking};
use crate::metrics::Metrics;
use crate::ports::{self, Admitted, Tunnel, Visitor};
use crate::route::{self, Address, Route};
use crate::running::RunningSandbox;
use crate::signed::{self, Signature};
use crate::{Config, control, credentials, envd, lock, log};

const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub struct Router {
    fleet: Arc<Fleet>,
    key: String,
    domain: Arc<Domain>,
    has_tls: bool,
    metrics: Metrics,
    connections: AtomicUsize,
    visits: Arc<ports::Capacity>,
}

/// One connection.
pub struct Client {
    router: Arc<Router>,
    peer: SocketAddr,
    trusted: AtomicBool,
    visitor: Arc<Visitor>,
    tunnel: Mutex<Option<Tunnel>>,
}

impl Router {
    pub fn new(fleet: Arc<Fleet>, key: String, domain: Domain, config: &Config) -> Self {
        Self {
            fleet,
            key,
            domain: Arc::new(domain),
            has_tls: config.tls.is_some(),
            metrics: Metrics::default(),
            connections: AtomicUsize::new(0),
            visits: ports::Capacity::new(config.max_connections),
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }

    pub fn admit(self: &Arc<Self>, peer: SocketAddr) -> Client {
        self.connections.fetch_add(1, Ordering::Relaxed);
        Client {
            router: Arc::clone(self),
            peer,
            trusted: AtomicBool::new(false),
            visitor: Arc::default(),
            tunnel: Mutex::default(),
        }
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

    /// When it last had a request to a guest's port under way.
    pub fn last_visit(&self) -> Option<tokio::time::Instant> {
        self.visitor.last_seen()
    }

    /// The WebSocket that its last reply has agreed to.
    pub fn take_tunnel(&self) -> Option<Tunnel> {
        lock(&self.tunnel).take()
    }

    pub async fn answer(&self, request: Request) -> Reply {
        let (began, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
        let route = Route::of(&request, &self.router.domain);
        let (api, id) = route.as_ref().map_or(("port", None), |route| (route.api(), route.sandbox()));
        let result = match &route {
            Ok(Route::Health) => Ok(http::json(StatusCode::OK, &json!({ "status": "ok" }))),
            Ok(Route::Metrics) => self.metrics(request).await,
            Ok(Route::Control) => self.control(request).await,
            Ok(Route::Upload) => self.upload(request).await,
            Ok(Route::Envd(_)) if signed::is_signed(&request) => {
                Ok(signed::for_browsers(self.signed(request, id).await.unwrap_or_else(|failure| failure.reply())))
            }
            Ok(Route::Envd(_)) => self.envd(request, id).await,
            Ok(Route::Code(id)) => self.code(request, id).await,
            Ok(Route::Port(address)) => self.port(request, address).await,
            Err(failure) => Err(failure.clone()),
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
                "port": if let Ok(Route::Port(address)) = &route { Some(address.port) } else { None },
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

    async fn control(&self, mut request: Request) -> Result<Reply> {
        self.check_key(&request)?;
        let base_url = BaseUrl(format!("{}://{}", self.scheme(&request), route::host(&request)?));
        request.extensions_mut().insert(base_url);
        control::handle(request, Arc::clone(&self.router.fleet), Arc::clone(&self.router.domain)).await
    }

    /// Its URL holds its own credential.
    async fn upload(&self, request: Request) -> Result<Reply> {
        let uploads = Arc::clone(self.router.fleet.uploads());
        let hash = upload::admit(&uploads, &request)?;
        self.trusted.store(true, Ordering::Relaxed);
        upload::receive(uploads, hash, request).await
    }

    async fn envd(&self, request: Request, id: Option<&str>) -> Result<Reply> {
        let id = id.ok_or_else(|| unauthorized("the headers E2b-Sandbox-Id and X-Access-Token are missing"))?;
        let slot = self.slot(id)?;
        self.check(header(&request, ACCESS_TOKEN), &slot.token, "X-Access-Token is not this sandbox's token")?;
        let running = self.wake(&slot).await?.ok_or_else(|| gone(id))?;
        match request.uri().path() {
            "/health" => envd::health::check(&running).await,
            path if envd::owns(path) => Ok(envd::handle(request, running).await),
            path => Err(Failure::unsupported(path)),
        }
    }

    /// With `E2B_SANDBOX_URL`, nothing but the signature says which sandbox such a URL is for.
    async fn signed(&self, request: Request, id: Option<&str>) -> Result<Reply> {
        if request.method() == Method::OPTIONS {
            return Ok(signed::preflight());
        }
        let signature = Signature::of(&request)?;
        let slot = signature.signer(match id {
            Some(id) => vec![self.slot(id)?],
            None => self.router.fleet.slots(),
        })?;
        self.trusted.store(true, Ordering::Relaxed);
        let running = self.wake(&slot).await.map_err(ports::hidden)?.ok_or_else(|| gone(&slot.id))?;
        Ok(signed::handle(request, running).await)
    }

    /// The SDKs send the access token only to `/execute`. The traffic token, which a client may hand out, runs no code.
    async fn code(&self, request: Request, id: &str) -> Result<Reply> {
        let slot = self.slot(id)?;
        let access =
            self.check(header(&request, ACCESS_TOKEN), &slot.token, "X-Access-Token is not this sandbox's token");
        if access.is_err() && request.uri().path() != "/execute" {
            let complaint = "the request has neither of this sandbox's tokens";
            self.check(header(&request, TRAFFIC_TOKEN), &credentials::traffic_token(&slot.token), complaint)?;
        } else {
            access?;
        }
        let running = self.wake(&slot).await?.ok_or_else(|| gone(id))?;
        Ok(envd::code::handle(request, running).await)
    }

    async fn port(&self, request: Request, address: &Address) -> Result<Reply> {
        let Address { id, port, is_named } = address;
        let Ok(slot) = self.slot(id) else { return Ok(ports::gone(id)) };
        let (record, traffic_token) = (slot.record(), credentials::traffic_token(&slot.token));
        if !record.ingress.is_public && !credentials::matches(header(&request, TRAFFIC_TOKEN), &traffic_token) {
            let message = "the sandbox's ports are not public; send its traffic token as E2B-Traffic-Access-Token";
            return Err(Failure::new(StatusCode::FORBIDDEN, message));
        }
        let visit = self.router.visits.admit(id, &self.visitor)?;
        let Some(running) = self.wake(&slot).await.map_err(ports::hidden)? else { return Ok(ports::gone(id)) };
        let admitted = Admitted {
            address,
            ingress: &record.ingress,
            host: if *is_named { route::host(&request)?.into() } else { self.router.domain.host_of(id, *port) },
            peer: self.peer.ip().to_canonical(),
            scheme: self.scheme(&request),
            secrets: [&self.router.key, &slot.token, &traffic_token],
            visit,
        };
        let (reply, tunnel) = ports::forward(request, running, admitted).await?;
        *lock(&self.tunnel) = tunnel;
        Ok(reply)
    }

    fn slot(&self, id: &str) -> Result<Arc<Slot>> {
        self.router.fleet.slot(id).map_err(|_| gone(id))
    }

    /// The sandbox, if it runs or traffic may resume it.
    async fn wake(&self, slot: &Arc<Slot>) -> Result<Option<Arc<RunningSandbox>>> {
        if let Some(running) = slot.running() {
            running.envd.note_call();
            return Ok(Some(running));
        }
        let (fleet, slot) = (Arc::clone(&self.router.fleet), Arc::clone(slot));
        Ok(blocking(move || fleet.resume_for_traffic(&slot)).await?)
    }

    /// As the client sees it. One that lies about a proxy misleads only itself.
    fn scheme(&self, request: &Request) -> &'static str {
        if self.router.has_tls || header(request, "x-forwarded-proto") == Some(b"https") { "https" } else { "http" }
    }

    /// Prometheus sends its credentials as a bearer token.
    fn check_key(&self, request: &Request) -> Result<()> {
        let given = header(request, "x-api-key").or_else(|| header(request, "authorization")?.strip_prefix(b"Bearer "));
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

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a [u8]> {
    request.headers().get(name).map(HeaderValue::as_bytes)
}

fn unauthorized(message: &str) -> Failure {
    Failure::new(StatusCode::UNAUTHORIZED, message)
}

/// The SDKs look for this status and the words "was not found".
fn gone(id: &str) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, format!("the running sandbox {id:.63} was not found"))
}
