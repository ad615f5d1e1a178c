//! From the start to the stop: connections, and their limits.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_sandbox::{Error, Result, Store};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::credentials::Tls;
use crate::domain::Domain;
use crate::fleet::Fleet;
use crate::http::blocking;
use crate::router::{Client, Router};
use crate::{Config, credentials, log, request_body};

/// A connection that has shown neither the key nor a token by then is closed. So is one whose last request to a
/// guest's port ended that long ago.
const PROBATION: Duration = Duration::from_secs(10);
/// How long one that has may be idle. The SDKs keep idle connections for 5 minutes.
const IDLE: Duration = Duration::from_secs(600);
/// How long a client may take nothing of a reply. A command stalls meanwhile, for its other followers too.
const UNREAD: Duration = Duration::from_secs(60);
/// For a request's head, and for a piece of its body.
const BUFFER: usize = 128 << 10;
/// How long replies get to leave at a stop.
const LAST_WORDS: Duration = Duration::from_secs(1);
const TOO_MANY: &[u8] = b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\nconnection: close\r\n\
    content-length: 45\r\n\r\n{\"code\":429,\"message\":\"too many connections\"}";

/// Serves `store` until SIGTERM or SIGINT, and calls `ready` with the URL once the pools are full.
///
/// It takes over both signals and raises the limit on open files. The process should exit when it returns.
pub fn serve(store: &Store, config: &Config, ready: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // A stream holds threads for as long as it lasts, and must not starve the control API of them.
    let threads = config.max_connections.saturating_mul(4).saturating_add(16);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(threads).build();
    let runtime = runtime.map_err(|error| Error::io("start the server", &error))?;
    let result = runtime.block_on(run(store, config, ready));
    // Dropping the open streams could end their commands.
    std::mem::forget(runtime);
    log::flush(LAST_WORDS);
    result
}

async fn run(store: &Store, config: &Config, ready: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let catch = |kind| signal(kind).map_err(|error| Error::io("handle signals", &error));
    let (mut terminate, mut interrupt) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    let tls = config.tls.as_ref().map(|(chain, key)| Tls::new(chain, key)).transpose()?;
    let domain = config.domain.as_deref().map(Domain::parse).transpose()?;
    let fleet = Fleet::open(store, config)?;
    let key = credentials::api_key(config.api_key.as_deref(), fleet.folder())?;
    let (listener, address) = bind(config.listen).await?;
    if tls.is_none() && !address.ip().is_loopback() {
        log::warning("no_tls", json!({ "message": "keys, tokens and data will cross the network in clear text" }));
    }
    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    if tls.is_none() && domain.is_some() {
        let message =
            "with E2B_DOMAIN the SDKs speak only HTTPS: add --tls-cert and --tls-key, or a proxy that ends TLS";
        log::warning("domain_without_tls", json!({ "message": message }));
    }
    let domain = domain.unwrap_or_else(|| Domain::unset(address.port()));
    let router = Arc::new(Router::new(Arc::clone(&fleet), key, domain, config));
    let (stop, stopping) = watch::channel(false);

    let work = async {
        let starting = Arc::clone(&fleet);
        blocking(move || starting.start()).await?;
        log::info("listening", json!({ "url": url, "domain": config.domain }));
        ready(&url)?;
        accept(listener, tls, &router, stopping, config.max_connections).await
    };
    let result = tokio::select! {
        result = work => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    stop.send_replace(true);
    blocking(move || fleet.stop()).await;
    let _ = timeout(LAST_WORDS, stop.closed()).await;
    log::info("stopped", json!({}));
    result
}

async fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map(|(address, listener)| (listener, address)).map_err(|error| {
        let message = format!("cannot listen on {address}: {error}");
        Error::new(cinderbox_sandbox::ErrorKind::Host, message, "choose another address or port with --listen")
    })
}

async fn accept(
    listener: TcpListener,
    mut tls: Option<Tls>,
    router: &Arc<Router>,
    stopping: watch::Receiver<bool>,
    limit: usize,
) -> Result<()> {
    loop {
        let (socket, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                log::warning("accept_failed", json!({ "message": error.to_string() }));
                // Out of descriptors or memory, until other clients finish.
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        if router.connections() >= limit {
            router.count_refusal();
            if tls.is_none() {
                let _ = rustix::io::write(&socket, TOO_MANY);
            }
            continue;
        }
        tune(&socket);
        let (client, tls, stopping) = (router.admit(peer), tls.as_mut().map(Tls::acceptor), stopping.clone());
        let probation = Instant::now() + PROBATION;
        tokio::spawn(async move {
            let Some(tls) = tls else { return converse(socket, client, probation, stopping).await };
            if let Ok(Ok(stream)) = timeout_at(probation, tls.accept(socket)).await {
                converse(stream, client, probation, stopping).await;
            }
        });
    }
}

/// The kernel ends a connection whose client has vanished, or takes nothing.
fn tune(socket: &TcpStream) {
    let _ = socket.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(socket, true);
    let _ = sockopt::set_tcp_keepidle(socket, UNREAD / 2);
    let _ = sockopt::set_tcp_keepintvl(socket, UNREAD / 6);
    let _ = sockopt::set_tcp_user_timeout(socket, UNREAD.as_millis().try_into().unwrap_or(u32::MAX));
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    client: Client,
    probation: Instant,
    mut stopping: watch::Receiver<bool>,
) {
    let service = service_fn(|request| async {
        let (request, remainder) = request_body::track(request);
        let mut reply = client.answer(request).await;
        remainder.settle(&mut reply).await;
        Ok::<_, Infallible>(reply)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(BUFFER);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    let time_left = tokio::select! {
        _ = &mut connection => None,
        time_left = distrust(&client, probation) => Some(time_left),
        _ = stopping.changed() => Some(IDLE),
    };
    if let Some(time_left) = time_left {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(time_left, connection).await;
    } else if let Some(tunnel) = client.take_tunnel() {
        tokio::select! {
            () = tunnel => {}
            _ = stopping.changed() => {}
        }
    }
}

/// Returns when the connection has to end, with the time that it gets for its last reply.
async fn distrust(client: &Client, mut probation: Instant) -> Duration {
    loop {
        sleep_until(probation).await;
        if client.is_trusted() {
            return std::future::pending().await;
        }
        let Some(last_visit) = client.last_visit() else { return LAST_WORDS };
        probation = last_visit + PROBATION;
        if probation <= Instant::now() {
            return UNREAD;
        }
    }
}
