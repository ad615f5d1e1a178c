//! Whom to trust and which certificate to show: the host's CAs, and a registry's own folder in `certs.d`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::places::{self, Places};
use super::transport::unusable;
use crate::Result;
use crate::source::Reference;

/// Trusts the host's certificates, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, and the registry's own.
pub fn config(reference: &Reference, places: &Places) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange, which no registry demands")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let (folders, mut own) = (folders(reference, places), Vec::new());
    for path in folders.iter().flat_map(|folder| places::list(folder, "crt")) {
        own.extend(certificates(&path)?.unwrap_or_default());
    }
    let mut roots = RootCertStore::empty();
    let (usable, _) = roots.add_parsable_certificates(own.iter().cloned());
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);

    let builder = ClientConfig::builder_with_provider(provider.clone());
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| unusable(&error))?;
    let builder = if usable == 0 {
        builder.with_root_certificates(roots)
    } else {
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let verifier = Verifier { usual: usual.map_err(|error| unusable(&error))?, own };
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
    };
    for path in folders.iter().flat_map(|folder| places::list(folder, "cert")) {
        if let Some(identity) = identity(&path, &provider)? {
            return Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))));
        }
    }
    Ok(builder.with_no_client_auth())
}

fn folders(reference: &Reference, places: &Places) -> Vec<PathBuf> {
    let host = reference.server().trim_end_matches(":443");
    let mut names = vec![host.to_owned(), format!("{host}:443")];
    if !names.contains(&reference.registry) {
        names.insert(0, reference.registry.clone());
    }
    let parents = places.all("").flat_map(|place| ["containers/certs.d", "docker/certs.d"].map(|it| place.join(it)));
    parents.flat_map(|parent| names.iter().map(move |name| parent.join(name))).collect()
}

fn certificates(path: &Path) -> Result<Option<Vec<CertificateDer<'static>>>> {
    let Some(pem) = places::read(path)? else { return Ok(None) };
    match CertificateDer::pem_slice_iter(&pem).collect::<std::result::Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(Some(all)),
        _ => Err(places::unusable(path, "it is not a certificate in PEM")),
    }
}

/// The client certificate at `path`, with the key beside it. None if they are another user's.
fn identity(path: &Path, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
    let key_path = path.with_extension("key");
    if !key_path.exists() {
        let problem = format!("its key {} is missing (a CA's certificate must end in .crt)", key_path.display());
        return Err(places::unusable(path, &problem));
    }
    let Some((chain, pem)) = certificates(path)?.zip(places::read(&key_path)?) else { return Ok(None) };
    let key = PrivateKeyDer::from_pem_slice(&pem).ok().and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.ok_or_else(|| places::unusable(&key_path, "it is not an unencrypted private key in PEM"))?;
    // `from_der` would refuse X.509 version 1, which `openssl x509 -req` writes and registries accept.
    Ok(Some(CertifiedKey::new(chain, key)))
}

/// Also accepts a server that shows one of `own` itself. `openssl req -x509` marks a self-signed certificate as a CA,
/// which Docker lets a server use and webpki does not.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    own: Vec<CertificateDer<'static>>,
}

type Verdict<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        match self.usual.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            // webpki has checked the dates by then.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(fault)))
                if format!("{fault:?}").contains("CaUsedAsEndEntity") && self.own.iter().any(|own| own == leaf) =>
            {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.usual.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.usual.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registrys_folder_is_sought_in_the_places_of_docker_and_podman() {
        let places = Places { user: vec!["/home/.config".into()], system: "/etc".into() };
        let has = |name, path: &str| folders(&Reference::parse(name).unwrap(), &places).contains(&path.into());
        for parent in ["/etc/docker", "/etc/containers", "/home/.config/docker", "/home/.config/containers"] {
            assert!(has("a.invalid:5000/app", &format!("{parent}/certs.d/a.invalid:5000")));
            assert!(!has("a.invalid:5000/app", &format!("{parent}/certs.d/a.invalid")));
        }
        assert!(has("a.invalid:443/app", "/etc/docker/certs.d/a.invalid"));
        assert!(has("python", "/etc/docker/certs.d/docker.io"));
    }
}
