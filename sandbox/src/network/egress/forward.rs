//! Passes HTTP/1.1 requests on one at a time, to change their heads. Bodies stream.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, OnceLock};
use std::task::Poll;

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONNECTION, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::task::coop::unconstrained;

use super::denial::Cause;
use super::mask::Masker;
use super::masked::{MaskedBody, pump_masked};
use super::open::Route;
use super::proxy::Proxy;
use super::relay::Stop;
use super::streams::{Stream, pump};
use super::substitute::{Substitution, is_compressed, mask_headers};
use super::{Denial, Target};
use crate::base::lock;

/// The largest head, and the most that waits in either direction.
const MAX_BUFFER: usize = 128 << 10;

pub enum Purpose {
    /// Both streams are inside TLS, and the server is the secrets' host.
    Secrets(Substitution),
    /// The server is this proxy.
    Proxy(Proxy),
}

type Reply = Response<Either<MaskedBody, Full<Bytes>>>;

struct Forwarder<'a> {
    route: &'a Route,
    purpose: Purpose,
    sender: tokio::sync::Mutex<SendRequest<Incoming>>,
    /// The guest's and the server's streams, once they have agreed on another protocol.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
    denial: OnceLock<Denial>,
}

pub async fn forward(guest: impl Stream, server: impl Stream, route: &Route, purpose: Purpose) -> Result<(), Stop> {
    let mut builder = client::Builder::new();
    let handshake = builder.preserve_header_case(true).max_buf_size(MAX_BUFFER).handshake(TokioIo::new(server));
    let (sender, to_server) = handshake.await.map_err(|_| Stop::Broken)?;
    let forwarder =
        Forwarder { route, purpose, sender: sender.into(), upgrade: Mutex::default(), denial: OnceLock::new() };

    let mut builder = server::Builder::new();
    builder.preserve_header_case(true).max_buf_size(MAX_BUFFER).auto_date_header(false).half_close(true);
    let service = service_fn(|request| forwarder.answer(request));
    let mut to_guest = pin!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
    let served = tokio::select! {
        served = &mut to_guest => served,
        _ = to_server.with_upgrades() => {
            // The server has closed, or has agreed to an upgrade. One more turn takes up its last reply.
            match unconstrained(poll_fn(|cx| Poll::Ready(to_guest.as_mut().poll(cx)))).await {
                Poll::Ready(served) => served,
                Poll::Pending => {
                    if lock(&forwarder.upgrade).is_none() {
                        to_guest.as_mut().graceful_shutdown();
                    }
                    to_guest.await
                }
            }
        }
    };
    if let Some(denial) = forwarder.denial.get() {
        return Err(Stop::Answered(denial.clone()));
    }
    served.map_err(|_| Stop::Broken)?;
    let Some((guest, server)) = lock(&forwarder.upgrade).take() else { return Ok(()) };
    let (guest, server) = tokio::try_join!(guest, server).map_err(|_| Stop::Broken)?;
    let (mut from_guest, mut to_guest) = tokio::io::split(TokioIo::new(guest));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let up = async { pump(&mut from_guest, &mut to_server).await.map_err(|_| Stop::Broken) };
    let down =
        async { pump_masked(&mut from_server, &mut to_guest, forwarder.masker()).await.map_err(|_| Stop::Broken) };
    tokio::try_join!(up, down).map(drop)
}

impl Forwarder<'_> {
    /// An error closes the guest's connection, as the server's was closed.
    async fn answer(&self, mut request: Request<Incoming>) -> hyper::Result<Reply> {
        if let Err(words) = self.prepare(&mut request) {
            return Ok(self.refuse(StatusCode::FORBIDDEN, Cause::Refused(words.into())));
        }
        let guest = upgrade::on(&mut request);
        let mut sender = self.sender.lock().await;
        sender.ready().await?;
        let mut reply = sender.send_request(request).await?;
        match &self.purpose {
            Purpose::Secrets(_) if is_compressed(reply.headers()) && !reply.body().is_end_stream() => {
                let words = "its reply is compressed, so a secret in it could not be masked";
                return Ok(self.refuse(StatusCode::BAD_GATEWAY, Cause::Refused(words.into())));
            }
            Purpose::Proxy(proxy) if reply.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                return Ok(self.refuse(StatusCode::BAD_GATEWAY, Cause::Failed(proxy.refusal(reply.status().as_u16()))));
            }
            _ if reply.status() == StatusCode::SWITCHING_PROTOCOLS => {
                *lock(&self.upgrade) = Some((guest, upgrade::on(&mut reply)));
            }
            _ => {}
        }
        let masker = match &self.purpose {
            // A proxy's error page may quote the request.
            Purpose::Proxy(proxy) if reply.status().as_u16() >= 400 => Masker::new(proxy.encoded_login()),
            _ => self.masker(),
        };
        mask_headers(&masker, reply.headers_mut());
        let reason = reply.extensions_mut().remove::<ReasonPhrase>();
        if let Some(reason) = reason.and_then(|reason| ReasonPhrase::try_from(masker.whole(reason.as_bytes())).ok()) {
            reply.extensions_mut().insert(reason);
        }
        Ok(reply.map(|body| Either::Left(MaskedBody::new(body, masker))))
    }

    fn prepare(&self, request: &mut Request<Incoming>) -> Result<(), &'static str> {
        let Route { target, port, .. } = self.route;
        let is_ours = |authority: &[u8]| {
            Target::from_authority(authority)
                .is_ok_and(|(host, given)| host == *target && given.unwrap_or(*port) == *port)
        };
        let headers = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes);
        let mut hosts = headers.chain(request.uri().authority().map(|authority| authority.as_str().as_bytes()));
        // One server may stand in front of many sites, and hands a request to the one that it names.
        if request.method() == Method::CONNECT || !hosts.all(is_ours) {
            return Err("a request on its connection names another host");
        }
        match &self.purpose {
            Purpose::Secrets(_) if !request.headers().contains_key(HOST) => Err("a request names no host"),
            Purpose::Secrets(substitution) => substitution.fill_in(request.headers_mut()),
            Purpose::Proxy(proxy) => {
                let path =
                    request.uri().path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
                let place = target.with_port(*port);
                let uri = format!("http://{}{}", place.strip_suffix(":80").unwrap_or(&place), path.unwrap_or("/"));
                *request.uri_mut() = uri.parse().map_err(|_| "a request's path is not valid")?;
                // Its reply would repeat the proxy's password.
                if request.method() == Method::TRACE {
                    return Err("TRACE is not sent through a proxy");
                }
                request.headers_mut().remove(PROXY_AUTHORIZATION);
                request.headers_mut().extend(proxy.credentials.clone().map(|login| (PROXY_AUTHORIZATION, login)));
                Ok(())
            }
        }
    }

    fn refuse(&self, status: StatusCode, cause: Cause) -> Reply {
        let denial = self.denial.get_or_init(|| self.route.denial(cause));
        let mut reply = Response::new(Either::Right(format!("cinderbox: {denial}\n").into()));
        *reply.status_mut() = status;
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        reply
    }

    fn masker(&self) -> Masker {
        match &self.purpose {
            Purpose::Secrets(substitution) => substitution.masker.clone(),
            Purpose::Proxy(_) => Masker::default(),
        }
    }
}
