//! The API key, the sandboxes' tokens and the server's certificate.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_sandbox::{Error, ErrorKind, Result, text_file};
use ring::digest::{SHA256, digest};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;

use crate::fleet::records;
use crate::log;

/// `BYTES` random bytes, in hex.
pub fn random<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    SystemRandom::new().fill(&mut bytes).expect("Linux has getrandom");
    hex(&bytes)
}

pub fn fingerprint(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

/// The token for a sandbox's ports. It is derived, so that old records have one too, and it tells nothing of the other.
pub fn traffic_token(access_token: &str) -> String {
    hex(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, access_token.as_bytes()), b"traffic").as_ref())
}

fn hex(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(2 * bytes.len());
    bytes.iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
    text
}

/// Compares digests, so that the time tells neither the secret's bytes nor its length.
pub fn matches(given: Option<&[u8]>, secret: &str) -> bool {
    let [given, secret] = [given.unwrap_or_default(), secret.as_bytes()].map(|bytes| digest(&SHA256, bytes));
    given.as_ref().ct_eq(secret.as_ref()).into()
}

/// The operator's `own` key, or else the one in `folder`, which is made if it is missing.
pub fn api_key(own: Option<&str>, folder: &Path) -> Result<String> {
    let path = folder.join("key");
    let (key, origin) = match own {
        Some(key) => (key.to_owned(), "CINDERBOX_API_KEY".into()),
        None => {
            if !path.exists() {
                records::write(&path, format!("e2b_{}\n", random::<20>()).as_bytes(), true)?;
            }
            (String::from_utf8_lossy(&text_file::read(&path)?).into(), path.display().to_string())
        }
    };
    let key = key.trim();
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        let message = format!("the API key in {origin} is empty, or has a character that a header cannot carry");
        return Err(Error::new(ErrorKind::Invalid, message, "use letters, digits and punctuation, or remove it"));
    }
    log::info("api_key", json!({ "from": origin }));
    if key.len() < 16 {
        log::warning("weak_api_key", json!({ "message": "the API key has fewer than 16 characters" }));
    }
    Ok(key.into())
}

/// The server's certificate, which is read again when its files have changed.
pub struct Tls {
    files: [PathBuf; 2],
    stamps: [Option<Stamp>; 2],
    acceptor: TlsAcceptor,
    /// When they last failed to load. The cause may pass while they stay the same.
    failed: Option<Instant>,
}

const RETRY_AFTER: Duration = Duration::from_secs(60);

/// A file's inode, length and time of change.
type Stamp = (u64, u64, i64, i64);

impl Tls {
    pub fn new(chain: &Path, key: &Path) -> Result<Self> {
        let stamps = [chain, key].map(stamp);
        Ok(Self { stamps, acceptor: load(chain, key)?, files: [chain.into(), key.into()], failed: None })
    }

    /// The two files are renewed one after the other, so the old pair serves until the new one fits together.
    pub fn acceptor(&mut self) -> TlsAcceptor {
        let stamps = self.files.each_ref().map(|file| stamp(file));
        let has_changed = std::mem::replace(&mut self.stamps, stamps) != stamps;
        if has_changed || self.failed.is_some_and(|time| time.elapsed() > RETRY_AFTER) {
            let loaded = load(&self.files[0], &self.files[1]);
            self.failed = loaded.is_err().then(Instant::now);
            match loaded {
                Ok(acceptor) => {
                    self.acceptor = acceptor;
                    log::info("certificate_reloaded", json!({}));
                }
                Err(error) => log::warning("certificate_kept", json!({ "message": error.message() })),
            }
        }
        self.acceptor.clone()
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().map(|about| (about.ino(), about.len(), about.ctime(), about.ctime_nsec()))
}

fn load(chain_path: &Path, key_path: &Path) -> Result<TlsAcceptor> {
    let lacks = |path: &Path, what: &str| {
        Error::new(ErrorKind::Invalid, format!("{} has no {what}", path.display()), "give it in PEM form, unencrypted")
    };
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&text_file::read(chain_path)?)
        .collect::<std::result::Result<_, _>>()
        .ok()
        .filter(|chain: &Vec<_>| !chain.is_empty())
        .ok_or_else(|| lacks(chain_path, "certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(&text_file::read(key_path)?).map_err(|_| lacks(key_path, "private key"))?;
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
    let mut config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| {
            let message = format!("cannot use {} with {}: {error}", chain_path.display(), key_path.display());
            Error::new(ErrorKind::Invalid, message, "put the server's own certificate first, and give its key")
        })?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
