//! Content digests.

use std::fmt::{self, Display, Write};
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};

use super::{invalid, quoted};
use crate::Result;

/// `ALGORITHM:HEX`, checked, so that it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest(String);

impl Digest {
    pub fn parse(text: &str) -> Result<Self> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':') {
            Some((name, hex)) if matches!((name, hex.len()), ("sha256", 64) | ("sha512", 128)) && is_hex(hex) => {
                Ok(Self(text.into()))
            }
            _ => Err(invalid(
                format!("\"{}\" is not a digest", quoted(text)),
                "a digest is sha256: and 64 hexadecimal digits, or sha512: and 128",
            )),
        }
    }

    /// The SHA-256 of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(ring::digest::digest(&SHA256, bytes))
    }

    /// The SHA-256 of all that `input` holds.
    pub fn of_stream(mut input: impl Read) -> io::Result<Self> {
        let (mut hasher, mut buffer) = (Context::new(&SHA256), vec![0; super::stream::CHUNK]);
        loop {
            match input.read(&mut buffer)? {
                0 => return Ok(Self::from_hash(hasher.finish())),
                len => hasher.update(&buffer[..len]),
            }
        }
    }

    fn from_hash(hash: ring::digest::Digest) -> Self {
        let mut text = String::from(if hash.algorithm() == &SHA256 { "sha256:" } else { "sha512:" });
        for byte in hash.as_ref() {
            let _ = write!(text, "{byte:02x}");
        }
        Self(text)
    }

    fn algorithm(&self) -> &'static Algorithm {
        if self.0.starts_with("sha256") { &SHA256 } else { &SHA512 }
    }

    pub(super) fn hasher(&self) -> Context {
        Context::new(self.algorithm())
    }

    /// Refuses `what` unless `hasher`, which has seen all of it, arrives at this digest.
    pub(super) fn check_hashed(&self, what: &str, hasher: Context) -> Result<()> {
        match Self::from_hash(hasher.finish()) {
            actual if actual == *self => Ok(()),
            actual => Err(invalid(
                format!("{what} has the wrong digest: {actual} in place of {self}"),
                "it was damaged or altered at its source or on the way; try again, or have it published again",
            )),
        }
    }

    pub(super) fn check(&self, what: &str, bytes: &[u8]) -> Result<()> {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        self.check_hashed(what, hasher)
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_algorithms_agree_with_the_published_vectors() {
        let sha256 = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let sha512 = "sha512:ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a\
                      2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f";
        for digest in [sha256, sha512].map(|text| Digest::parse(text).unwrap()) {
            digest.check("it", b"abc").unwrap();
            assert!(digest.check("it", b"abd").unwrap_err().message.contains("wrong digest"));
        }
    }

    #[test]
    fn a_path_is_no_digest() {
        assert!(Digest::parse(&format!("sha256:{}x", "../".repeat(21))).is_err());
    }
}
