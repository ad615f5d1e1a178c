//! Puts secrets into a request's head, and takes them out of a reply's.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, HOST, HeaderValue, IF_RANGE, RANGE, SEC_WEBSOCKET_EXTENSIONS, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use hyper::{HeaderMap, Request, Uri};
use memchr::memmem;

use crate::mask::Masker;
use crate::wire::Replacement;

/// Bounds what a head full of placeholders can grow to.
const MAX_REPLACEMENTS: usize = 32;

/// The secrets of one host.
pub struct Substitution {
    in_headers: Pairs,
    in_query: Pairs,
    pub masker: Masker,
}

/// Placeholders, and what takes their place.
struct Pairs(Vec<(String, String)>);

impl Substitution {
    pub fn new(secrets: &[Replacement]) -> Self {
        let in_headers: Vec<_> = secrets.iter().map(|it| (it.placeholder.clone(), it.value.clone())).collect();
        let opted_in = secrets.iter().filter(|secret| secret.in_query);
        let in_query: Vec<_> = opted_in.map(|it| (it.placeholder.clone(), percent_encoded(&it.value))).collect();
        let masker = Masker::new(in_headers.iter().chain(&in_query).map(|(_, value)| value.as_bytes()));
        Self { in_headers: Pairs(in_headers), in_query: Pairs(in_query), masker }
    }

    pub fn fill_in<Body>(&self, request: &mut Request<Body>) -> Result<(), &'static str> {
        let mut left = MAX_REPLACEMENTS;
        if let Some(query) = self.in_query.replace(request.uri().query().unwrap_or_default().as_bytes(), &mut left)? {
            *request.uri_mut() = with_query(request.uri(), &query).ok_or("a URL cannot carry the secret")?;
        }
        let headers = request.headers_mut();
        for (_, value) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
            let filled = match basic_credentials(value.as_bytes()) {
                Some(login) => self
                    .in_headers
                    .replace(&login, &mut left)?
                    .map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)).into()),
                None => self.in_headers.replace(value.as_bytes(), &mut left)?,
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
        // Nothing can be masked in what is compressed, as are the headers after an upgrade to HTTP/2.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
            headers.remove(name);
        }
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        if !only_has(headers, TE.as_str(), "trailers") {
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
}

impl Pairs {
    /// None if `text` has no placeholder.
    fn replace(&self, text: &[u8], left: &mut usize) -> Result<Option<Vec<u8>>, &'static str> {
        let (mut filled, mut rest) = (Vec::new(), text);
        // Of two grants of one variable, the later one counts.
        let next = |rest| {
            let found = self.0.iter().rev().filter_map(|pair| Some((memmem::find(rest, pair.0.as_bytes())?, pair)));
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

fn percent_encoded(value: &str) -> String {
    let is_unreserved = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    value
        .bytes()
        .map(|byte| if is_unreserved(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

fn with_query(uri: &Uri, query: &[u8]) -> Option<Uri> {
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some([uri.path().as_bytes(), b"?", query].concat().try_into().ok()?);
    Uri::from_parts(parts).ok()
}

pub fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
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
    let encodings = [CONTENT_ENCODING.as_str(), "grpc-encoding", "connect-content-encoding"];
    !encodings.iter().all(|name| only_has(headers, name, "identity"))
        || !only_has(headers, TRANSFER_ENCODING.as_str(), "chunked")
}

fn only_has(headers: &HeaderMap, name: &str, word: &str) -> bool {
    headers.get_all(name).iter().all(|value| value.is_empty() || value.as_bytes().eq_ignore_ascii_case(word.as_bytes()))
}
