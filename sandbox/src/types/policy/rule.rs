//! One `--allow`, and how it is written.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use super::{Name, Target, encode_as_text, port_number, quoted};
use crate::base::{Error, Result};

/// Hosts and ports that a guest may connect to.
///
/// It is written `HOST[:PORT]`. The host is a name, `*.` and a name for all below it, `.` and a name for both, an
/// address, a CIDR range, or `*` for any public host. The port is a number or `*`; without one, the rule is for 80
/// and 443.
#[derive(Clone, PartialEq, Eq)]
pub struct Rule {
    pub(super) hosts: Hosts,
    pub(super) ports: Ports,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Hosts {
    Public,
    Name(Name),
    /// Names at any depth below this one, and not itself.
    Below(Name),
    /// This name, and those below it.
    Domain(Name),
    Range(IpNet),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ports {
    Web,
    One(u16),
    Any,
}

type Parsed<T> = std::result::Result<T, String>;

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).map_err(|problem| {
            // What comes before an @ may be a password.
            let shown = text.rsplit_once('@').map_or(text.into(), |(_, host)| format!("...@{host}"));
            let remedy = "write HOST[:PORT], such as example.org, *.example.org:8443, 10.0.0.0/8:5432 or [::1]:80";
            Error::invalid(format!("{} is not a host to allow: {problem}", quoted(&shown)), remedy)
        })
    }
}

fn parse(text: &str) -> Parsed<Rule> {
    if text.contains('@') {
        return Err("a rule has no user name or password".into());
    }
    if text.contains([',', ' ']) {
        return Err("give each host a rule of its own".into());
    }
    let (text, usual_ports) = without_scheme(text)?;
    let (hosts, ports) = split_port(text);
    let ports = match ports {
        None => usual_ports,
        Some("*") => Ports::Any,
        Some(number) if number.contains('/') => return Err(NO_PATH.into()),
        Some(number) => Ports::One(port_number(number).ok_or("the port is not a number from 1 to 65535, or *")?),
    };
    let hosts = parse_hosts(hosts)?;
    if ports == Ports::Web && matches!(&hosts, Hosts::Name(name) if name.as_str() == super::target::HOST_ALIAS) {
        return Err("it needs the port of the host's service".into());
    }
    Ok(Rule { hosts, ports })
}

const NO_PATH: &str = "a rule is for a whole host, so leave out the URL's path";

/// A URL stands for its host and port. One with a path is refused, because the rule would grant more than it says.
fn without_scheme(text: &str) -> Parsed<(&str, Ports)> {
    let Some((scheme, rest)) = text.split_once("://") else { return Ok((text, Ports::Web)) };
    let ports = match scheme.to_ascii_lowercase().as_str() {
        "https" | "wss" => Ports::One(443),
        "http" | "ws" => Ports::One(80),
        "ssh" => Ports::One(22),
        "*" => Ports::Web,
        "tcp" if split_port(rest).1.is_some() => Ports::Web,
        _ => return Err("it is a URL; give only its host and port".into()),
    };
    let rest = ["/", "/*", "/**"].iter().find_map(|any_path| rest.strip_suffix(any_path)).unwrap_or(rest);
    if rest.contains(['/', '?', '#']) { Err(NO_PATH.into()) } else { Ok((rest, ports)) }
}

/// The last colon of a bare IPv6 address is part of it.
fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((hosts, port)) if !hosts.contains(':') || hosts.ends_with(']') || hosts.contains('/') => {
            (hosts, Some(port))
        }
        _ => (text, None),
    }
}

fn parse_hosts(text: &str) -> Parsed<Hosts> {
    // Some tools keep one star for one label, and write two for any depth.
    let text = text.strip_prefix('*').filter(|rest| rest.starts_with('*')).unwrap_or(text);
    if text == "*" {
        return Ok(Hosts::Public);
    }
    if text.is_empty() {
        return Err("it names no host".into());
    }
    if !text.is_ascii() {
        return Err("it has a character that is not ASCII; write an international name in its xn-- form".into());
    }
    if let Some(parent) = text.strip_prefix("*.").filter(|parent| !parent.contains('*')) {
        return Ok(Hosts::Below(Name::new(parent)?));
    }
    if text.contains('*') {
        return Err("a wildcard is written *. at the start of a name".into());
    }
    if let Some(domain) = text.strip_prefix('.') {
        return Ok(Hosts::Domain(Name::new(domain)?));
    }
    if text.contains('/') {
        return parse_range(&text.replace(['[', ']'], "")).map(Hosts::Range);
    }
    Ok(match Target::new(text)? {
        Target::Name(name) => Hosts::Name(name),
        Target::Address(address) => Hosts::Range(address.into()),
    })
}

fn parse_range(text: &str) -> Parsed<IpNet> {
    let (address, prefix) = text.split_once('/').unwrap_or_default();
    let address: IpAddr = address.parse().map_err(|_| Name::new(address).err().unwrap_or(NO_PATH))?;
    let range = prefix.parse().ok().and_then(|prefix| IpNet::new(address, prefix).ok());
    let range = range.ok_or("the range's prefix length is not valid")?;
    if range != range.trunc() {
        return Err(format!("write {} for the range, or {address} for the one address", range.trunc()));
    }
    Ok(match (address, address.to_canonical()) {
        (IpAddr::V6(_), IpAddr::V4(mapped)) => Ipv4Net::new_assert(mapped, range.prefix_len() - 96).into(),
        _ => range,
    })
}

impl Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Public => "*".into(),
            Hosts::Name(name) => name.to_string(),
            Hosts::Below(name) => format!("*.{name}"),
            Hosts::Domain(name) => format!(".{name}"),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => range.addr().to_string(),
            Hosts::Range(range) => range.to_string(),
        };
        let port = match self.ports {
            Ports::Web => return f.write_str(&hosts),
            Ports::One(port) => port.to_string(),
            Ports::Any => "*".into(),
        };
        if hosts.contains(':') { write!(f, "[{hosts}]:{port}") } else { write!(f, "{hosts}:{port}") }
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rule({self})")
    }
}

encode_as_text!(Rule);
