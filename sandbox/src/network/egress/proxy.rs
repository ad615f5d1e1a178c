//! The HTTP proxy that this host must use, if any.

use cinderbox_rootfs::source::registry::proxy_exceptions;
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::streams::Stream;
use crate::base::describe;
use crate::types::policy::{ProxySettings, Target};

const MAX_REPLY: usize = 16 << 10;

pub struct Proxy {
    pub host: Target,
    pub port: u16,
    pub has_tls: bool,
    pub credentials: Option<HeaderValue>,
}

impl Proxy {
    /// `HTTP_PROXY` is for port 80, and `HTTPS_PROXY` for all others.
    pub fn choose(proxy_settings: &ProxySettings, target: &Target, port: u16) -> Result<Option<Self>, String> {
        let (variable, address) = match port {
            80 => ("HTTP_PROXY", &proxy_settings.http_proxy),
            _ => ("HTTPS_PROXY", &proxy_settings.https_proxy),
        };
        let Some(address) = address else { return Ok(None) };
        let exceptions = proxy_exceptions(proxy_settings.no_proxy.as_deref().unwrap_or_default());
        let uri: Uri = format!("https://{}", target.with_port(port)).parse().map_err(|_| "no URL can name it")?;
        let through = |proxy: &str| Matcher::builder().all(proxy).no(&exceptions).build().intercept(&uri);
        // The matcher takes a proxy that it cannot read for none, so a good one shows whether the host is excepted.
        if exceptions.split(',').any(|host| host == "*") || through("http://proxy").is_none() {
            return Ok(None);
        }
        let proxy = through(address.trim()).and_then(|found| {
            let has_tls = ["http", "https"].iter().position(|scheme| found.uri().scheme_str() == Some(scheme))? == 1;
            let (host, port) = Target::from_authority(found.uri().authority()?.as_str().as_bytes()).ok()?;
            let port = port.unwrap_or(if has_tls { 443 } else { 80 });
            Some(Self { host, port, has_tls, credentials: found.basic_auth().cloned() })
        });
        // The value may hold a password.
        proxy.map(Some).ok_or(format!("{variable} or ALL_PROXY names no HTTP proxy; set it to http://HOST:PORT"))
    }

    /// Asks the proxy at the other end of `stream` to join it to `target`.
    pub async fn tunnel(&self, stream: &mut impl Stream, target: &Target, port: u16) -> Result<(), String> {
        let failed = |error| format!("the proxy {} hung up: {}", self.host, describe(&error));
        let place = target.with_port(port);
        let mut request = format!("CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n").into_bytes();
        if let Some(credentials) = &self.credentials {
            request.extend([b"Proxy-Authorization: ", credentials.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        stream.write_all(&request).await.and(stream.flush().await).map_err(failed)?;
        // Byte by byte, because what follows the reply is the server's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\n\r\n") && !reply.ends_with(b"\n\n") && reply.len() < MAX_REPLY {
            reply.push(stream.read_u8().await.map_err(failed)?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut parsed = httparse::Response::new(&mut headers);
        match parsed.parse(&reply).ok().filter(httparse::Status::is_complete).and(parsed.code) {
            Some(200..300) => Ok(()),
            Some(status) => Err(self.refusal(status)),
            None => Err(format!("the proxy {} does not speak HTTP", self.host)),
        }
    }

    /// The login as it is sent.
    pub fn encoded_login(&self) -> Option<&[u8]> {
        self.credentials.as_ref()?.as_bytes().strip_prefix(b"Basic ")?.split(|byte| *byte == b'=').next()
    }

    pub fn refusal(&self, status: u16) -> String {
        let remedy = if status == 407 { "; give its login as http://USER:PASSWORD@HOST:PORT" } else { "" };
        format!("the proxy {} answered with status {status}{remedy}", self.host)
    }
}
