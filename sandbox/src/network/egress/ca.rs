//! The store's certificate authority (CA), which only its guests trust.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use cinderbox_relay::wire::{Interception, Replacement};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::Store;
use crate::store::staging::Staging;
use crate::types::policy::Target;

const FOLDER: &str = "authority";
const CERTIFICATE: &str = "certificate.pem";
const KEY: &str = "key.der";

pub struct Ca {
    folder: PathBuf,
    pem: String,
}

impl Ca {
    pub fn exists(store: &Store) -> bool {
        store.root().join(FOLDER).join(CERTIFICATE).exists()
    }

    pub fn open(store: &Store) -> Result<Self> {
        let folder = store.root().join(FOLDER);
        if !Self::exists(store) {
            match create(store, &folder) {
                // Another process was quicker, and everyone uses its authority.
                Err(error) if error.kind() == ErrorKind::Exists => {}
                other => other?,
            }
        }
        let pem = fs::read_to_string(folder.join(CERTIFICATE)).map_err(|error| damaged(&folder, error))?;
        Ok(Self { folder, pem })
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// Issues a certificate with which guests take the relay for `host`.
    pub fn intercept(&self, host: &Target, secrets: Vec<Replacement>) -> Result<Interception> {
        let issue = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            let issuer = Issuer::new(own_parameters(), KeyPair::try_from(fs::read(self.folder.join(KEY))?)?);
            let mut leaf = named(CertificateParams::new([host.to_string()])?, "cinderbox interception");
            leaf.is_ca = IsCa::ExplicitNoCa;
            leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            // Strict clients, such as Python 3.13, demand it.
            leaf.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let certificate = leaf.signed_by(&key, &issuer)?.der().to_vec().into();
            Ok(Interception { certificate, key: key.serialize_der().into(), secrets })
        };
        issue().map_err(|error| damaged(&self.folder, error))
    }
}

fn create(store: &Store, folder: &Path) -> Result<()> {
    let failed = |error| Error::new(ErrorKind::Host, format!("cannot make a certificate authority: {error}"), "");
    let key = KeyPair::generate().map_err(failed)?;
    let text = BASE64_STANDARD.encode(own_parameters().self_signed(&key).map_err(failed)?.der());
    let lines: Vec<_> = text.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    let pem = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"));
    let staging = Staging::new(store)?;
    for (name, bytes) in [(CERTIFICATE, pem.into_bytes()), (KEY, key.serialize_der())] {
        let path = staging.path().join(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&bytes)).on("write", &path)?;
    }
    staging.publish(folder)
}

/// Stored authorities are not parsed but described again, so the name here can never change.
fn own_parameters() -> CertificateParams {
    let mut parameters = named(CertificateParams::default(), "cinderbox secrets");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

/// Snapshots keep their trust for as long as they last, so nothing expires.
fn named(mut parameters: CertificateParams, name: &str) -> CertificateParams {
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.not_before, parameters.not_after) =
        (rcgen::date_time_ymd(2000, 1, 1), rcgen::date_time_ymd(2200, 1, 1));
    parameters
}

fn damaged(folder: &Path, error: impl std::fmt::Display) -> Error {
    let message = format!("cannot use the certificate authority in {}: {error}", folder.display());
    Error::new(ErrorKind::Host, message, "remove that folder, and a new one is made")
}
