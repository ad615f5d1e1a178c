//! Which headers pass between a client and a guest's server.

use std::net::IpAddr;

use hyper::body::Body;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, StatusCode, Uri, Version};
use subtle::ConstantTimeEq;

use super::bad_gateway;
use crate::http::{self, Failure, Result};

/// They describe one connection, and each side has its own.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// These are for this server, whatever their values.
const OURS: [&str; 7] = [
    "e2b-sandbox-id",
    "e2b-sandbox-port",
    "e2b-traffic-access-token",
    "expect",
    "proxy-connection",
    "x-access-token",
    "x-api-key",
];
/// They act on a whole origin, or make a cache overrule `no-store`.
const ORIGIN_WIDE: [&str; 7] = [
    "alt-svc",
    "cdn-cache-control",
    "clear-site-data",
    "set-cookie",
    "strict-transport-security",
    "surrogate-control",
    "x-accel-expires",
];
/// A shorter API key could be part of any header by chance.
const DISTINCTIVE: usize = 16;

pub struct Forwarding<'a> {
    pub host: String,
    /// What the guest sees in place of the host.
    pub mask: Option<String>,
    pub peer: IpAddr,
    pub scheme: &'static str,
    pub secrets: [&'a str; 3],
}

/// Afterwards the request has `Upgrade` only if it asks for a WebSocket.
pub fn for_guest(request: &mut Request<impl Body>, forwarding: &Forwarding<'_>) -> Result<()> {
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    *request.version_mut() = Version::HTTP_11;
    let (len, headers) = (request.body().size_hint().exact(), request.headers_mut());
    // After an upgrade to HTTP/2, later requests would pass with all their headers.
    let (upgrades, has_length) = (is_websocket(headers), headers.contains_key(header::CONTENT_LENGTH));
    remove_hop_by_hop(headers);
    let is_secret = |value: &HeaderValue| forwarding.secrets.iter().any(|secret| reveals(value.as_bytes(), secret));
    let kept = headers.iter().filter(|(name, value)| !OURS.contains(&name.as_str()) && !is_secret(value));
    *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();

    let earlier = headers.get_all("x-forwarded-for").iter().filter_map(|value| value.to_str().ok());
    let peers = earlier.map(|peers| format!("{peers}, ")).collect::<String>() + &forwarding.peer.to_string();
    let mut set = |name: &'static str, value: &str| {
        let value = HeaderValue::try_from(value).map_err(|_| Failure::invalid(format!("{name} is not valid")))?;
        let full = |_| Failure::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request has too many headers");
        headers.try_insert(name, value).map(drop).map_err(full)
    };
    set("host", forwarding.mask.as_ref().unwrap_or(&forwarding.host))?;
    set("x-forwarded-host", &forwarding.host)?;
    set("x-forwarded-proto", forwarding.scheme)?;
    set("x-forwarded-for", &peers)?;
    match len {
        Some(0) if !has_length => {}
        Some(len) => set("content-length", &len.to_string())?,
        None => set("transfer-encoding", "chunked")?,
    }
    if upgrades { set("connection", "Upgrade").and(set("upgrade", "websocket")) } else { set("connection", "close") }
}

/// The body is framed anew, so that no reply can pass for two.
pub fn for_client(headers: &mut HeaderMap, status: StatusCode, is_head: bool) -> Result<()> {
    if headers.get_all(header::TRANSFER_ENCODING).iter().any(|it| !it.as_bytes().eq_ignore_ascii_case(b"chunked")) {
        return Err(bad_gateway("the sandbox's server used a transfer encoding other than chunked".into()));
    }
    let upgrades = status == StatusCode::SWITCHING_PROTOCOLS;
    if upgrades && !is_websocket(headers) {
        return Err(bad_gateway("the sandbox's server switched to a protocol other than WebSocket".into()));
    }
    let len = headers.get(header::CONTENT_LENGTH).and_then(|len| len.to_str().ok()?.parse::<u64>().ok());
    remove_hop_by_hop(headers);
    // With this, an nginx in front would serve one of its own internal locations.
    headers.remove("x-accel-redirect");
    if upgrades {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    } else if let Some(len) = len.filter(|_| is_head) {
        headers.insert(header::CONTENT_LENGTH, len.into());
    }
    Ok(())
}

/// For a reply under a name that is not the guest's own. No link leads a browser there, but a cache could.
pub fn for_shared_origin(headers: &mut HeaderMap) {
    for name in ORIGIN_WIDE {
        headers.remove(name);
    }
    http::deny_origin(headers);
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named = lists.flat_map(|list| list.split(',')).filter_map(|name| HeaderName::try_from(name.trim()).ok());
    for name in named.chain(HOP_BY_HOP.map(HeaderName::from_static)).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Whether `secret` is in `value`. An ordinary search would take longer the more of it a stranger has guessed. This
/// one compares only where the bytes have the right sum, and then in constant time.
fn reveals(value: &[u8], secret: &str) -> bool {
    let secret = secret.as_bytes();
    if secret.len() < DISTINCTIVE {
        return value.split(|byte| *byte == b' ').any(|word| word.ct_eq(secret).into());
    }
    let sum = |bytes: &[u8]| bytes.iter().map(|byte| usize::from(*byte)).sum::<usize>();
    let (wanted, mut running) = (sum(secret), sum(value.get(..secret.len() - 1).unwrap_or_default()));
    value.windows(secret.len()).any(|window| {
        let whole = running + usize::from(window[secret.len() - 1]);
        running = whole - usize::from(window[0]);
        whole == wanted && window.ct_eq(secret).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_found_anywhere_in_a_value_but_a_short_one_only_as_a_word() {
        let secret = "e2b_0123456789abcdef";
        for value in [secret, &format!("Bearer {secret}"), &format!("a={secret}; b=c")] {
            assert!(reveals(value.as_bytes(), secret), "{value}");
        }
        for value in ["", &secret[1..], "e2b_1023456789abcdef"] {
            assert!(!reveals(value.as_bytes(), secret), "{value}");
        }
        assert_eq!(["Bearer key", "key", "monkey"].map(|value| reveals(value.as_bytes(), "key")), [true, true, false]);
    }
}
