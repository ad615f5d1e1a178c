//! What happens to each HTTP request and its reply, in either version. Heads are changed, and bodies stream.

use std::sync::{Arc, OnceLock};

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONNECTION, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Method, Request, Response, StatusCode, Version};

use crate::Proxy;
use crate::link::Link;
use crate::mask::Masker;
use crate::masked::MaskedBody;
use crate::substitute::{Substitution, is_compressed, mask_headers};
use crate::target::Target;
use crate::unreplaced::{Finds, SearchedBody};
use crate::wire::{Fault, Job, Place, Stop};

/// The largest head. In HTTP/1.1 it is also the most that waits in either direction.
pub const MAX_HEAD: usize = 128 << 10;

pub enum Purpose {
    /// Both streams are inside TLS, and the server is the secrets' host.
    Secrets(Substitution),
    /// The server is this proxy.
    Proxy(Proxy),
}

type Reply = Response<Either<MaskedBody, Full<Bytes>>>;

/// Those of one connection.
pub struct Exchanges {
    job: Arc<Job>,
    link: Arc<Link>,
    purpose: Purpose,
    finds: Arc<Finds>,
    refusal: OnceLock<Fault>,
}

impl Exchanges {
    pub fn new(job: Arc<Job>, link: Arc<Link>, purpose: Purpose) -> Self {
        Self { job, link, purpose, finds: Arc::default(), refusal: OnceLock::new() }
    }

    pub async fn answer<Sent: Future<Output = hyper::Result<Response<Incoming>>>>(
        &self,
        mut request: Request<Incoming>,
        send: impl FnOnce(Request<SearchedBody>) -> Sent,
    ) -> hyper::Result<Reply> {
        if let Err(words) = self.prepare(&mut request) {
            return Ok(self.refuse(StatusCode::FORBIDDEN, Fault::Refused(words.into())));
        }
        let is_clear = matches!(self.purpose, Purpose::Proxy(_));
        let place = |place| if is_clear { Place::ClearText } else { place };
        self.finds
            .search(request.uri().path_and_query().map_or("", |path| path.as_str()).as_bytes(), place(Place::Url));
        request.headers().values().for_each(|value| self.finds.search_header(value.as_bytes(), place(Place::Header)));
        let reply = send(request.map(|body| SearchedBody::new(body, Arc::clone(&self.finds)))).await;
        self.finds.report(&self.link).await;
        reply.map(|reply| self.mask(reply))
    }

    pub fn has_refused(&self) -> bool {
        self.refusal.get().is_some()
    }

    /// How the connection has ended, given how the guest's side was `served`.
    pub async fn conclude(&self, served: hyper::Result<()>) -> Result<(), Stop> {
        self.finds.report(&self.link).await;
        match self.refusal.get() {
            Some(fault) => Err(Stop::Answered(fault.clone())),
            None => served.map_err(|_| Stop::Broken),
        }
    }

    pub fn masker(&self) -> Masker {
        match &self.purpose {
            Purpose::Secrets(substitution) => substitution.masker.clone(),
            Purpose::Proxy(_) => Masker::default(),
        }
    }

    fn prepare(&self, request: &mut Request<Incoming>) -> Result<(), &'static str> {
        let Job { target, port, .. } = &*self.job;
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
        let has_authority = request.version() == Version::HTTP_2 && request.uri().authority().is_some();
        match &self.purpose {
            Purpose::Secrets(_) if !has_authority && !request.headers().contains_key(HOST) => {
                Err("a request names no host")
            }
            Purpose::Secrets(substitution) => substitution.fill_in(request),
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
                let login = proxy.credentials.as_ref().and_then(|login| HeaderValue::from_bytes(login).ok());
                request.headers_mut().extend(login.map(|login| (PROXY_AUTHORIZATION, login)));
                Ok(())
            }
        }
    }

    fn mask(&self, mut reply: Response<Incoming>) -> Reply {
        let masker = match &self.purpose {
            Purpose::Secrets(_) if is_compressed(reply.headers()) && !reply.body().is_end_stream() => {
                let words = "its reply is compressed, so a secret in it could not be masked";
                return self.refuse(StatusCode::BAD_GATEWAY, Fault::Refused(words.into()));
            }
            Purpose::Proxy(proxy) if reply.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                return self.refuse(StatusCode::BAD_GATEWAY, Fault::Failed(proxy.refusal(reply.status().as_u16())));
            }
            // A proxy's error page may quote the request.
            Purpose::Proxy(proxy) if reply.status().as_u16() >= 400 => Masker::new(proxy.encoded_login()),
            _ => self.masker(),
        };
        mask_headers(&masker, reply.headers_mut());
        let reason = reply.extensions_mut().remove::<ReasonPhrase>();
        if let Some(reason) = reason.and_then(|reason| ReasonPhrase::try_from(masker.whole(reason.as_bytes())).ok()) {
            reply.extensions_mut().insert(reason);
        }
        let (head, body) = reply.into_parts();
        let body = MaskedBody::new(body, masker, &head.headers);
        Response::from_parts(head, Either::Left(body))
    }

    fn refuse(&self, status: StatusCode, fault: Fault) -> Reply {
        let (verb, words) = match &fault {
            Fault::Failed(words) => ("cannot reach", &**words),
            Fault::Refused(words) => ("denied", &**words),
            Fault::NotAllowed(_) => ("denied", "no rule allows it"),
        };
        let text = format!("cinderbox: {verb} {}: {words}\n", self.job.target.with_port(self.job.port));
        let _ = self.refusal.set(fault);
        let mut reply = Response::new(Either::Right(text.into()));
        *reply.status_mut() = status;
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        reply
    }
}
