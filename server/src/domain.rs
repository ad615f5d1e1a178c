//! The server's host names: `api.DOMAIN`, `sandbox.DOMAIN` and `PORT-ID.DOMAIN`.

use cinderbox_sandbox::{Error, ErrorKind, printable};
use hyper::StatusCode;

use crate::http::{Failure, Result};

/// The port of the sandbox API, as the SDKs name it. The server answers for it, and no guest does.
pub const ENVD_PORT: u16 = 49983;
/// That of the code interpreter, likewise.
pub const CODE_PORT: u16 = 49999;
/// What DNS leaves of its 253 characters after the label of a sandbox.
const MAX_NAME: usize = 225;
/// `get_host` makes no request, so its result is all that can tell of a missing option.
const UNSET: &str = "serve-needs-domain.localhost";

pub struct Domain {
    /// Without the port. `None` if the operator gave no domain.
    name: Option<String>,
    /// What the SDKs put after a sandbox's label.
    pub advertised: String,
}

/// The scheme and host of the API, as the sender of a control request sees them.
#[derive(Clone)]
pub struct BaseUrl(pub String);

/// What a request's host name stands for.
#[derive(Debug, PartialEq, Eq)]
pub enum Site {
    Api,
    /// Any sandbox that the request's headers name.
    Sandboxes,
    Sandbox {
        id: String,
        port: u16,
    },
    /// An address, or a name of the operator's own.
    Other,
}

impl Domain {
    /// `text` is `HOST[:PORT]`.
    pub fn parse(text: &str) -> cinderbox_sandbox::Result<Self> {
        let advertised = text.to_ascii_lowercase();
        let (name, port) = advertised.split_once(':').map_or((&*advertised, None), |(name, port)| (name, Some(port)));
        if is_domain_name(name) && port.is_none_or(|port| parse_port(port).is_some()) {
            return Ok(Self { name: Some(name.into()), advertised });
        }
        Err(Error::new(
            ErrorKind::Invalid,
            format!("the domain {:.300} is not a host name with an optional port", printable(text.as_bytes())),
            "write it like sandboxes.example.com or cinderbox.localhost:8070, with no scheme, wildcard or IP address",
        ))
    }

    /// Where `*.localhost` resolves, a request for a port still arrives at `own_port`, and learns what is missing.
    pub fn unset(own_port: u16) -> Self {
        Self { name: None, advertised: format!("{UNSET}:{own_port}") }
    }

    pub fn check_is_set(&self) -> Result<()> {
        let message = "reaching a sandbox's ports is not supported by a server that has no domain\n  \
                       its operator has to start `cinderbox serve` with --domain HOST[:PORT]";
        self.name.as_ref().map(drop).ok_or_else(|| Failure::new(StatusCode::NOT_IMPLEMENTED, message))
    }

    pub fn host_of(&self, id: &str, port: u16) -> String {
        format!("{port}-{id}.{}", self.advertised)
    }

    /// The port in `host` is ignored, since a proxy or a container may have mapped it.
    pub fn site(&self, host: &str) -> Result<Site> {
        let name = host.split(':').next().unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
        let Some((label, parent)) = name.split_once('.') else { return Ok(Site::Other) };
        let is_ours = self.name.as_deref() == Some(parent);
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        match (label, label.split_once('-')) {
            ("api", _) if is_ours => Ok(Site::Api),
            ("sandbox", _) if is_ours => Ok(Site::Sandboxes),
            (_, Some((port, id))) if is_number(port) && (is_ours || is_meant_for_sandbox(id, parent)) => {
                let port = parse_port(port).ok_or_else(bad_port)?;
                if !is_ours && !is_servers_port(port) {
                    self.check_is_set()?;
                    return Err(self.misdirected(id, port));
                }
                Ok(Site::Sandbox { id: id.into(), port })
            }
            _ => Ok(Site::Other),
        }
    }

    pub fn misdirected(&self, id: &str, port: u16) -> Failure {
        let host = self.host_of(&format!("{id:.63}"), port);
        Failure::new(StatusCode::MISDIRECTED_REQUEST, format!("this host name serves no sandbox's ports; use {host}"))
    }
}

pub fn is_servers_port(port: u16) -> bool {
    [ENVD_PORT, CODE_PORT].contains(&port)
}

pub fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'))
}

pub fn bad_port() -> Failure {
    Failure::invalid("a sandbox's port must be a number from 1 to 65535")
}

fn is_domain_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_plain && (1..=63).contains(&label.len()) && label.trim_matches('-') == label
    };
    // An IP address has no subdomains.
    let ends_in_word = name.rsplit('.').next().is_some_and(|last| !last.bytes().all(|byte| byte.is_ascii_digit()));
    name.len() <= MAX_NAME && name.split('.').all(is_label) && ends_in_word
}

/// Outside the domain, a name such as `10-0-0-1.example.com` is the server's own.
fn is_meant_for_sandbox(id: &str, parent: &str) -> bool {
    let is_hex = |digits: &str| digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    parent == "localhost" || parent == UNSET || id.strip_prefix('i').is_some_and(is_hex)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "i0123456789abcdef0123";

    fn site(domain: &Domain, host: &str) -> std::result::Result<Site, u16> {
        domain.site(host).map_err(|failure| failure.status.as_u16())
    }

    #[test]
    fn a_domain_is_a_name_with_an_optional_port() {
        for good in ["localhost", "A-b.example.com:8443", "127.0.0.1.example.com"] {
            assert_eq!(Domain::parse(good).unwrap().advertised, good.to_lowercase());
        }
        let long = "a.".repeat(113) + "b";
        for bad in ["", "a..b", "*.a.b", "https://a.b", "a.b/", "a.b:", "a.b:0", "a.b:+1", "10.0.0.1", "[::1]", &long] {
            assert!(Domain::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_the_label_just_below_the_domain_names_a_site() {
        let domain = Domain::parse("a.test:8443").unwrap();
        assert_eq!(site(&domain, "API.a.test"), Ok(Site::Api));
        assert_eq!(site(&domain, "sandbox.a.test:1"), Ok(Site::Sandboxes));
        assert_eq!(site(&domain, "80-I1.A.test.:8443"), Ok(Site::Sandbox { id: "i1".into(), port: 80 }));
        for other in ["", "a.test", "[::1]:80", "127.0.0.1:80", "10-0-0-1.b.test", "x.80-i1.a.test", "80-i1.a.test.b"] {
            assert_eq!(site(&domain, other), Ok(Site::Other), "{other}");
        }
        assert_eq!(["0-i1.a.test", "65536-i1.a.test"].map(|host| site(&domain, host)), [Err(400), Err(400)]);
        assert_eq!(site(&domain, &format!("80-{ID}.b.test")), Err(421));
    }

    #[test]
    fn without_a_domain_no_name_leads_to_a_guest() {
        let domain = Domain::unset(8070);
        for host in [&domain.host_of("i1", 80), "80-i1.localhost", &format!("80-{ID}.a.test")] {
            assert_eq!(site(&domain, host), Err(501), "{host}");
        }
        assert_eq!(site(&domain, "api.a.test"), Ok(Site::Other));
    }
}
