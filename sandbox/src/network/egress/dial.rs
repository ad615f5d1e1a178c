//! Connects to addresses that were checked, and to TLS servers.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use super::streams::{Stream, forgive_abrupt_end};
use crate::base::describe;
use crate::types::policy::{ProxySettings, Target};

/// How long one address has to itself before the next is tried as well (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_PER_FAMILY: usize = 3;

pub async fn connect(addresses: &[IpAddr], port: u16) -> Result<TcpStream, String> {
    let mut waiting = alternating(addresses).into_iter();
    let (mut attempts, mut failure) = (JoinSet::new(), io::Error::other("it has no address"));
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect((address, port)));
        }
        let finished = tokio::select! {
            finished = attempts.join_next() => finished,
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => continue,
        };
        match finished.map(|joined| joined.unwrap_or_else(|error| Err(error.into()))) {
            Some(Ok(stream)) => {
                let _ = stream.set_nodelay(true);
                let _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
                return Ok(stream);
            }
            // A refusal says more than that the host has no IPv6.
            Some(Err(_)) if failure.kind() == io::ErrorKind::ConnectionRefused => {}
            Some(Err(error)) => failure = error,
            None => return Err(describe(&failure)),
        }
    }
}

/// The resolver's order, with the two families taking turns.
fn alternating(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let (first, second): (Vec<_>, Vec<_>) = addresses.iter().partition(|each| each.is_ipv4() == addresses[0].is_ipv4());
    (0..MAX_PER_FAMILY).flat_map(|index| [first.get(index), second.get(index)]).flatten().copied().collect()
}

/// A TLS client that trusts `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's roots.
pub struct Verifier(TlsConnector);

impl Verifier {
    pub fn load(proxy_settings: &ProxySettings) -> Result<Self, String> {
        let (file, folders) = (proxy_settings.certificate_file.as_deref(), &proxy_settings.certificate_folders);
        let (found, source) = match file {
            None if folders.is_empty() => (load_native_certs(), "the host's system".into()),
            _ => (load_certs_from_paths(file, None), file.map_or("SSL_CERT_DIR".into(), |path| path.to_string_lossy())),
        };
        let more = folders.iter().flat_map(|folder| load_certs_from_paths(None, Some(folder)).certs);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found.certs.into_iter().chain(more));
        if roots.is_empty() {
            return Err(format!("there are no root certificates in {source}; set SSL_CERT_FILE to a PEM file of them"));
        }
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange, which no server demands")]
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect(&self, host: &Target, stream: impl Stream) -> Result<Box<dyn Stream>, String> {
        let name = ServerName::try_from(host.to_string()).map_err(|error| error.to_string())?;
        let stream = self.0.connect(name, stream).await.map_err(|error| {
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(problem)) => {
                    format!("the certificate of {host} is not trusted ({problem}); for a private CA, set SSL_CERT_FILE")
                }
                _ => format!("TLS with {host} failed: {}", describe(&error)),
            }
        })?;
        Ok(Box::new(forgive_abrupt_end(stream)))
    }
}
