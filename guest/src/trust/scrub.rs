//! Takes the CA out of any file that holds it, for an image.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Certificate, find, java};

/// Before a certificate in UEFI's `EFI_SIGNATURE_LIST`, which `update-ca-trust` writes: a type, the size of all, two more
/// sizes and an owner.
const EFI_HEADER: usize = 44;

impl Certificate {
    /// `file` without it. It is an error if that has it in a form that is not known here.
    pub fn scrub(&self, mut file: Vec<u8>) -> io::Result<Vec<u8>> {
        file = self.without_pem_blocks(&file).unwrap_or(file);
        if find(&file, &self.der).is_none() {
            return Ok(file);
        }
        let rest = java::remove(&file, &self.der).or_else(|| self.without_efi_list(&file));
        rest.filter(|rest| find(rest, &self.der).is_none())
            .ok_or_else(|| io::Error::other("it holds the sandbox's certificate authority, so remove it first"))
    }

    /// Lines may have any length, and OpenSSL's "trusted certificates" have more after the certificate.
    fn without_pem_blocks(&self, file: &[u8]) -> Option<Vec<u8>> {
        const BEGIN: &[u8] = b"-----BEGIN ";
        let mut at = find(file, BEGIN)?;
        let (mut kept, ours) = (file[..at].to_vec(), BASE64_STANDARD.encode(&self.der[..self.der.len() / 3 * 3]));
        while at < file.len() {
            let rest = &file[at..];
            let len = find(&rest[1..], BEGIN).map_or(rest.len(), |next| next + 1);
            let mut lines = rest[..len].split_inclusive(|byte| *byte == b'\n');
            let body = lines.clone().skip(1).flatten().filter(|byte| !byte.is_ascii_whitespace());
            if body.take(ours.len()).eq(ours.as_bytes()) {
                lines.find(|line| find(line, b"-----END ").is_some());
            }
            lines.for_each(|line| kept.extend_from_slice(line));
            at += len;
        }
        Some(kept)
    }

    fn without_efi_list(&self, file: &[u8]) -> Option<Vec<u8>> {
        let (start, len) = (find(file, &self.der)?.checked_sub(EFI_HEADER)?, EFI_HEADER + self.der.len());
        let is_list = file[start + 16..].starts_with(&u32::try_from(len).ok()?.to_le_bytes());
        is_list.then(|| [&file[..start], &file[start + len..]].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pem(label: &str, bytes: &[u8], width: usize, end: &str) -> String {
        let lines: String = bytes.chunks(width).map(|line| BASE64_STANDARD.encode(line) + end).collect();
        format!("-----BEGIN {label}-----{end}{lines}-----END {label}-----{end}")
    }

    #[test]
    fn every_known_form_goes_and_an_unknown_one_is_refused() {
        let der: Vec<u8> = (0..200).collect();
        let ca = Certificate::new(pem("CERTIFICATE", &der, 48, "\n").as_bytes()).unwrap();
        let other = pem("CERTIFICATE", &[7; 200], 48, "\n");
        let trusted = pem("TRUSTED CERTIFICATE", &[&der[..], b"uses"].concat(), 48, "\n");
        for ours in [pem("CERTIFICATE", &der, 48, "\n"), pem("CERTIFICATE", &der, 57, "\r\n"), trusted] {
            let bundle = format!("# a\n{ours}{other}{ours}# b\n");
            assert_eq!(ca.scrub(bundle.into()).unwrap(), format!("# a\n{other}# b\n").as_bytes());
        }
        let list = [&b"before"[..], &[1; 16], &244u32.to_le_bytes(), &[2; 24], &der, b"after"].concat();
        assert_eq!(ca.scrub(list).unwrap(), b"beforeafter");
        assert!(ca.scrub(der).is_err());
    }
}
