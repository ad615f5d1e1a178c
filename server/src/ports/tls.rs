//! TLS to a guest's server, for the ports in `httpsPorts`.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::bad_gateway;
use crate::http::Result;

const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms.supported_schemes()));
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.expect("ring has both versions").dangerous().with_custom_certificate_verifier(verifier);
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    // Guests with the same host mask would get each other's tickets.
    config.resumption = Resumption::disabled();
    Arc::new(config).into()
});

/// `host` may have a port.
pub async fn connect(socket: UnixStream, host: &str) -> Result<TlsStream<UnixStream>> {
    let name = ServerName::try_from(host.split(':').next().unwrap_or_default().to_owned());
    let name = name.unwrap_or(std::net::Ipv4Addr::LOCALHOST.into());
    let handshake = tokio::time::timeout(HANDSHAKE_TIME, CONNECTOR.connect(name, socket)).await;
    handshake.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
        bad_gateway(format!("the port is in httpsPorts, but TLS with its server failed: {:.200}", error.to_string()))
    })
}

/// The socket leads to this guest and nowhere else, so a certificate has nothing to prove. It is not even parsed.
#[derive(Debug)]
struct AnyCertificate(Vec<SignatureScheme>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> std::result::Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}
