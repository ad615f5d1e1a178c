//! Where distributions keep the CAs that they trust.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use cinderbox_protocol::{TRUST_BUNDLE, TRUST_VARIABLES};

use super::{Certificate, create, edit, find, read};

/// Those of Debian and Alpine, Fedora, SUSE and plain OpenSSL builds.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// From here `update-ca-certificates` takes it, when it builds the bundle and Java's keystore again.
const ANCHOR: &str = "/usr/local/share/ca-certificates/cinderbox.crt";
/// The same for Fedora and SUSE. The last is named by OpenSSL's hash of the CA's subject, which never changes.
const OTHER_ANCHORS: [&str; 3] = [
    "/etc/pki/ca-trust/source/anchors/cinderbox.crt",
    "/etc/pki/trust/anchors/cinderbox.crt",
    "/etc/ssl/certs/843f98db.0",
];
/// What `update-ca-certificates` makes of the anchor, on Debian and on Alpine. A Java that is installed later
/// fills its keystore from Debian's.
const LINKS: [&str; 2] = ["/etc/ssl/certs/cinderbox.pem", "/etc/ssl/certs/ca-cert-cinderbox.pem"];
/// `su -` and `sudo` clear the environment, through which alone some clients can be told.
const PROFILE: &str = "/etc/profile.d/cinderbox-ca.sh";
const SUDOERS: &str = "/etc/sudoers.d/cinderbox-ca";

pub fn add(ca: &Certificate) -> io::Result<()> {
    let create_with_folder = |path: &str, contents: &[u8], mode| {
        let _ = Path::new(path).parent().map(fs::create_dir_all);
        let _ = create(path.as_ref(), contents, mode);
    };
    create_with_folder(ANCHOR, &ca.pem, 0o644);
    if !BUNDLES.iter().any(|bundle| Path::new(bundle).exists()) {
        create_with_folder(BUNDLES[0], b"", 0o644);
    }
    BUNDLES.iter().for_each(|bundle| edit(bundle.as_ref(), |old| ca.added_to(old)));
    let _ = symlink(ANCHOR, LINKS[0]);
    OTHER_ANCHORS.iter().for_each(|anchor| _ = create(anchor.as_ref(), &ca.pem, 0o644));
    let exports = TRUST_VARIABLES.map(|name| format!("export {name}=\"${{{name}:-{TRUST_BUNDLE}}}\"\n"));
    create_with_folder(PROFILE, exports.concat().as_bytes(), 0o644);
    create_with_folder(SUDOERS, format!("Defaults env_keep += \"{}\"\n", TRUST_VARIABLES.join(" ")).as_bytes(), 0o440);

    let _ = fs::remove_file(TRUST_BUNDLE);
    match BUNDLES.iter().find_map(|bundle| Some((bundle, read(bundle.as_ref()).ok()?))) {
        // Through a link, the variables also name the CAs that are installed later.
        Some((bundle, text)) if text != ca.pem && find(&text, &ca.pem).is_some() => symlink(bundle, TRUST_BUNDLE),
        other => {
            let text = other.map(|(_, text)| text).filter(|text| *text != ca.pem).unwrap_or_else(public_roots);
            create(TRUST_BUNDLE.as_ref(), &ca.added_to(&text).unwrap_or(text), 0o644)
        }
    }
}

/// Whether `add` creates this folder where it is missing.
pub fn may_create(folder: &Path) -> bool {
    [ANCHOR, BUNDLES[0], PROFILE, SUDOERS].iter().any(|file| Path::new(file).starts_with(folder))
}

/// Mozilla's. In an image without a bundle, clients bring their own copy of these, which a variable would replace.
fn public_roots() -> Vec<u8> {
    let pem = |root: &[u8]| {
        let lines: Vec<_> = root.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n")).into_bytes()
    };
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().flat_map(|root| pem(root)).collect()
}

pub fn remove(ca: &Certificate) {
    for path in [ANCHOR, PROFILE, SUDOERS].iter().chain(&OTHER_ANCHORS).chain(&LINKS) {
        let _ = fs::remove_file(path);
    }
    if read(BUNDLES[0].as_ref()).is_ok_and(|bundle| bundle == ca.pem) {
        let _ = fs::remove_file(BUNDLES[0]);
    }
    BUNDLES.iter().chain([&TRUST_BUNDLE]).for_each(|bundle| edit(bundle.as_ref(), |old| ca.removed_from(old)));
}

/// Those of Debian and Fedora, and of each Java in a usual place. Most are links to the same file.
pub fn keystores() -> impl Iterator<Item = PathBuf> {
    let homes = ["/usr/lib/jvm", "/usr/java", "/opt/java"].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let shared = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"].map(PathBuf::from);
    shared.into_iter().chain(homes.flat_map(|home| keystores_of(&home.path())))
}

pub fn keystores_of(java_home: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    ["lib/security/cacerts", "jre/lib/security/cacerts"].map(|path| java_home.join(path)).into_iter()
}
