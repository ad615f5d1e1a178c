//! TLS with a server, and with a guest's client in that server's name.

use std::sync::Arc;

use cinderbox_protocol::Bytes;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::Acceptor;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use crate::streams::forgive_abrupt_end;
use crate::target::Target;
use crate::wire::Interception;
use crate::{Stream, describe};

const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";

/// A TLS client.
pub struct Verifier(TlsConnector);

pub struct Intercepted {
    pub guest: Box<dyn Stream>,
    pub server: Box<dyn Stream>,
    /// Both speak the same version.
    pub is_http2: bool,
}

impl Verifier {
    pub fn new(roots: &[Bytes]) -> Result<Self, String> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().map(|root| CertificateDer::from_slice(root)));
        if store.is_empty() {
            return Err("the host has no root certificates; set SSL_CERT_FILE to a PEM file of them".into());
        }
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange, which no server demands")]
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        Ok(Self(Arc::new(builder.with_root_certificates(store).with_no_client_auth()).into()))
    }

    /// Also says whether the server chose HTTP/2, which it can only if that is offered.
    pub async fn connect(
        &self,
        host: &Target,
        stream: impl Stream,
        offers_http2: bool,
    ) -> Result<(Box<dyn Stream>, bool), String> {
        let name = ServerName::try_from(host.to_string()).map_err(|error| error.to_string())?;
        let protocols = offers_http2.then(|| HTTP2.to_vec()).into_iter().chain([HTTP1.to_vec()]).collect();
        let stream = self.0.with_alpn(protocols).connect(name, stream).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(problem)) => {
                    format!("the certificate of {host} is not trusted ({problem}); for a private CA, set SSL_CERT_FILE")
                }
                _ => format!("TLS with {host} failed: {}", describe(&error)),
            }
        })?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
        Ok((Box::new(forgive_abrupt_end(stream)), is_http2))
    }

    /// Stands between the guest and `host`. The server proves who it is before the guest is answered.
    pub(crate) async fn intercept(
        &self,
        guest: impl Stream,
        server: impl Stream,
        host: &Target,
        interception: &Interception,
    ) -> Result<Intercepted, String> {
        let failed = |error| {
            format!(
                "TLS with the guest's client failed ({error}); it must trust cinderbox's CA and speak the server's version of HTTP"
            )
        };
        let hello = LazyConfigAcceptor::new(Acceptor::default(), guest).await.map_err(failed)?;
        let offers_http2 = hello.client_hello().alpn().is_some_and(|mut names| names.any(|name| name == HTTP2));
        let (server, is_http2) = self.connect(host, server, offers_http2).await?;
        let config = impersonate(interception, is_http2).map_err(|error| error.to_string())?;
        let guest = hello.into_stream(Arc::new(config)).await.map_err(failed)?;
        Ok(Intercepted { guest: Box::new(forgive_abrupt_end(guest)), server, is_http2 })
    }
}

fn impersonate(
    Interception { certificate, key, .. }: &Interception,
    is_http2: bool,
) -> Result<ServerConfig, rustls::Error> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and no network is crossed")]
    let mut config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.to_vec().into()], PrivatePkcs8KeyDer::from(key.to_vec()).into())?;
    config.alpn_protocols = if is_http2 { vec![HTTP2.into()] } else { vec![HTTP1.into(), b"http/1.0".into()] };
    Ok(config)
}
