//! Puts secrets into a request's head, and takes them out of a reply's.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, HOST, HeaderValue, IF_RANGE, RANGE, SEC_WEBSOCKET_EXTENSIONS, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use memchr::memmem;

use super::mask::Masker;
use crate::types::Secret;

/// Bounds what a head full of placeholders can grow to.
const MAX_REPLACEMENTS: usize = 32;

/// The secrets of one host.
pub struct Substitution {
    /// Placeholders and their values.
    pairs: Vec<(String, String)>,
    pub masker: Masker,
}

impl Substitution {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a Secret>) -> Self {
        let pairs: Vec<_> = secrets.map(|secret| (secret.placeholder(), secret.value().to_owned())).collect();
        Self { masker: Masker::new(pairs.iter().map(|(_, value)| value.as_bytes())), pairs }
    }

    pub fn fill_in(&self, headers: &mut HeaderMap) -> Result<(), &'static str> {
        let mut left = MAX_REPLACEMENTS;
        for (_, value) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
            let filled = match basic_credentials(value.as_bytes()) {
                Some(login) => self
                    .replace(&login, &mut left)?
                    .map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)).into()),
                None => self.replace(value.as_bytes(), &mut left)?,
            };
            if let Some(filled) = filled {
                *value = HeaderValue::from_bytes(&filled).map_err(|_| "a header cannot carry the secret")?;
                value.set_sensitive(true);
            }
        }
        // A reply that repeats the secret could be fetched in pieces, none of which holds all of it.
        if left < MAX_REPLACEMENTS {
            headers.remove(RANGE);
            headers.remove(IF_RANGE);
        }
        // Nothing can be masked in what is compressed, as HTTP/2's headers are.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        if !only_has(headers, &TE, "trailers") {
            headers.remove(TE);
        }
        if headers
            .get_all(UPGRADE)
            .iter()
            .any(|value| memmem::find(&value.as_bytes().to_ascii_lowercase(), b"h2").is_some())
        {
            headers.remove(UPGRADE);
        }
        Ok(())
    }

    /// None if `text` has no placeholder.
    fn replace(&self, text: &[u8], left: &mut usize) -> Result<Option<Vec<u8>>, &'static str> {
        let (mut filled, mut rest) = (Vec::new(), text);
        // Of two grants of one variable, the later one counts.
        let next = |rest| {
            let found = self.pairs.iter().rev().filter_map(|pair| Some((memmem::find(rest, pair.0.as_bytes())?, pair)));
            found.min_by_key(|(at, _)| *at)
        };
        while let Some((at, (placeholder, value))) = next(rest) {
            *left = left.checked_sub(1).ok_or("a request has too many placeholders")?;
            filled.extend([&rest[..at], value.as_bytes()].concat());
            rest = &rest[at + placeholder.len()..];
        }
        Ok((rest.len() < text.len()).then(|| [&filled, rest].concat()))
    }
}

fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
    let (_, encoded) = value.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "))?;
    BASE64_STANDARD.decode(encoded.trim_ascii()).ok()
}

pub fn mask_headers(masker: &Masker, headers: &mut HeaderMap) {
    let telling: Vec<_> = headers.keys().filter(|name| masker.is_in(name.as_str())).cloned().collect();
    telling.iter().for_each(|name| _ = headers.remove(name));
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&masker.whole(value.as_bytes())).unwrap_or(HeaderValue::from_static("*"));
    }
}

pub fn is_compressed(headers: &HeaderMap) -> bool {
    !only_has(headers, &CONTENT_ENCODING, "identity") || !only_has(headers, &TRANSFER_ENCODING, "chunked")
}

fn only_has(headers: &HeaderMap, name: &hyper::header::HeaderName, word: &str) -> bool {
    headers.get_all(name).iter().all(|value| value.is_empty() || value.as_bytes().eq_ignore_ascii_case(word.as_bytes()))
}
