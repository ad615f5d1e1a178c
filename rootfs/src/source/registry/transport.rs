//! The HTTP client: proxies, deadlines, and where it may go without TLS.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Client, NoProxy, Proxy, Url};
use rustls::ClientConfig;

use crate::source::{invalid, quoted, words};
use crate::{Error, ErrorKind, Result};

const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// Where plain HTTP is allowed. It holds for redirects and token servers too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Nowhere,
    Loopback,
    Anywhere,
}

impl Rule {
    pub fn new(registry: &Url, plain_http: bool) -> Self {
        match (plain_http, is_loopback(registry)) {
            (true, _) => Self::Anywhere,
            (false, true) => Self::Loopback,
            (false, false) => Self::Nowhere,
        }
    }

    pub fn check(self, url: &Url) -> Result<()> {
        match (url.scheme(), self) {
            ("https", _) | ("http", Self::Anywhere) => Ok(()),
            ("http", Self::Loopback) if is_loopback(url) => Ok(()),
            (scheme, _) => Err(Error::new(
                ErrorKind::Denied,
                format!("the registry points to {}://{}, which has no TLS", quoted(scheme), host_of(url)),
                "if you trust the network, give --plain-http to `cinderbox image pull`, or to `snapshot push` or `pull`",
            )),
        }
    }
}

/// The rest of an address may hold a signature, which belongs in no message.
pub fn host_of(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    quoted(&format!("{}{port}", url.host_str().unwrap_or_default()))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// It follows no redirect. `silence` bounds the wait for an answer, and for each part of it.
pub fn client(rule: Rule, tls: &ClientConfig, timeout: Duration, silence: Option<Duration>) -> Result<Client> {
    use_built_in_resolver();
    let localhost = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|ip| SocketAddr::new(ip, 0));
    let mut builder = Client::builder()
        .tls_backend_preconfigured(tls.clone())
        .user_agent(concat!("cinderbox/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(timeout)
        .redirect(Policy::none())
        .resolve_to_addrs("localhost", &localhost)
        .no_proxy();
    if let Some(silence) = silence {
        builder = builder.read_timeout(silence);
    }
    let exceptions = proxy_exceptions(&variable("NO_PROXY").map(|(_, hosts)| hosts).unwrap_or_default());
    for (name, make) in [("HTTPS_PROXY", Proxy::https as fn(String) -> _), ("HTTP_PROXY", Proxy::http)] {
        let Some((name, address)) = variable(name).or_else(|| variable("ALL_PROXY")) else { continue };
        let is_http = address.split_once("://").is_none_or(|(scheme, _)| matches!(scheme, "http" | "https"));
        match make(address) {
            _ if exceptions.split(',').any(|host| host == "*") => {}
            Ok(proxy) if is_http => builder = builder.proxy(proxy.no_proxy(NoProxy::from_string(&exceptions))),
            _ if rule == Rule::Loopback => {}
            // The value may hold a password.
            _ => return Err(invalid(format!("{name} names no HTTP proxy"), "set it to http://HOST:PORT, or unset it")),
        }
    }
    builder.build().map_err(|error| unusable(&error))
}

/// The hosts that get no proxy. reqwest would never match an entry with a port, so ports are dropped.
pub fn proxy_exceptions(no_proxy: &str) -> String {
    let hosts = no_proxy.split(',').map(str::trim).map(|entry| match entry.split_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => entry,
    });
    hosts.chain([LOOPBACK]).collect::<Vec<_>>().join(",")
}

/// The variable's name and value, in upper or else in lower case.
fn variable(name: &str) -> Option<(String, String)> {
    let get = |name: String| std::env::var(&name).ok().filter(|value| !value.is_empty()).map(|value| (name, value));
    get(name.into()).or_else(|| get(name.to_lowercase()))
}

pub fn unusable(error: &dyn std::error::Error) -> Error {
    Error::new(ErrorKind::Host, format!("cannot set up an HTTP client: {}", words(error)), "")
}

/// A static glibc would load the host's name service modules, which crash unless they are of its own version.
/// Whatever resolves names calls this first.
pub fn use_built_in_resolver() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: <nss.h> declares it so, and both strings are terminated and last for ever.
        ONCE.call_once(|| _ = unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_needs_loopback_at_both_ends_or_the_users_word() {
        let allows = |registry: &str, asked, target: &str| {
            Rule::new(&registry.parse().unwrap(), asked).check(&target.parse().unwrap()).is_ok()
        };
        for host in ["localhost:5000", "127.0.0.9", "[::1]:80"] {
            assert!(allows(&format!("https://{host}"), false, &format!("http://{host}")));
            assert!(!allows(&format!("https://{host}"), false, "http://a.invalid"));
            assert!(!allows("https://a.invalid", false, &format!("http://{host}")));
        }
        assert!(!allows("https://localhost.invalid", false, "http://localhost.invalid"));
        assert!(allows("https://a.invalid", false, "https://b.invalid"));
        assert!(allows("http://a.invalid", true, "http://b.invalid"));
        assert!(!allows("http://a.invalid", true, "file:///x"));
    }
}
