//! The file through which TLS clients trust the host's CA, beside those of the image.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use cinderbox_protocol::TRUST_BUNDLE;

/// Where Debian and Alpine, Fedora, SUSE and plain OpenSSL builds keep theirs.
const IMAGE_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE: u64 = 2 << 20;

#[derive(Default)]
pub struct Trust {
    /// The file, and the length of the image's part. A template has it ready, so a start only appends.
    bundle: Option<(File, u64)>,
    has_ca: bool,
}

impl Trust {
    /// Replaces the host's part of the bundle.
    pub fn set(&mut self, ca_pem: Option<&[u8]>) -> io::Result<()> {
        if let (Some((file, len)), true) = (&self.bundle, std::mem::take(&mut self.has_ca)) {
            file.set_len(*len)?;
        }
        let Some(ca_pem) = ca_pem else { return Ok(()) };
        let (file, len) = match &mut self.bundle {
            Some(bundle) => bundle,
            none => none.insert(copy_the_images()?),
        };
        self.has_ca = !ca_pem.is_empty();
        file.write_all_at(ca_pem, *len)
    }
}

#[cold]
fn copy_the_images() -> io::Result<(File, u64)> {
    let mut text = Vec::new();
    // Opening a FIFO would wait for ever.
    if let Some(path) = IMAGE_BUNDLES.iter().find(|path| std::fs::metadata(path).is_ok_and(|it| it.is_file())) {
        File::open(path)?.take(MAX_BUNDLE).read_to_end(&mut text)?;
    }
    text.push(b'\n');
    let file = File::create(TRUST_BUNDLE)?;
    file.write_all_at(&text, 0)?;
    Ok((file, text.len() as u64))
}
