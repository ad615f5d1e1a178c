//! The options in `network` that say how a sandbox's ports are reached.

use hyper::http::uri::Authority;
use serde::Deserialize;

use super::bodies::parse;
use crate::domain::{Domain, is_servers_port};
use crate::fleet::records::Ingress;
use crate::http::{Failure, Result};

pub const OPTIONS: [&str; 4] = ["allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts"];
const MAX_HTTPS_PORTS: usize = 128;
const MAX_MASK: usize = 300;

#[derive(Deserialize)]
struct Create {
    network: Option<Wishes>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wishes {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    https_ports: Option<Vec<u16>>,
}

/// From the body of a request that creates a sandbox.
pub fn wanted(body: &[u8], domain: &Domain) -> Result<Ingress> {
    let wishes = parse::<Create>(body)?.network.unwrap_or_default();
    // The agent tries loopback first. Without a domain the wish holds anyway, and a later server asks for the token.
    let hides_loopback = wishes.expose_localhost_ports == Some(false);
    if hides_loopback && domain.check_is_set().is_ok() {
        return Err(Failure::unsupported("exposeLocalhostPorts: false"));
    }
    let ingress = Ingress {
        is_public: wishes.allow_public_traffic.unwrap_or(true) && !hides_loopback,
        host_mask: wishes.mask_request_host.filter(|mask| !mask.is_empty()),
        https_ports: wishes.https_ports.unwrap_or_default(),
    };
    let is_host = |host: String| host.len() <= MAX_MASK && !host.contains('@') && host.parse::<Authority>().is_ok();
    if !ingress.masked_host(u16::MAX).is_none_or(is_host) {
        return Err(Failure::invalid(
            "maskRequestHost must be a host with an optional port, such as localhost:${PORT}",
        ));
    }
    let ports = &ingress.https_ports;
    if ports.len() > MAX_HTTPS_PORTS || ports.iter().any(|port| *port == 0 || is_servers_port(*port)) {
        return Err(Failure::invalid(format!(
            "httpsPorts can have at most {MAX_HTTPS_PORTS} ports, and none of 0, 49983 and 49999"
        )));
    }
    Ok(ingress)
}

/// An update of the network may repeat these options, as a sandbox's info shows them. The one change that it can make
/// is to close public ports. Returns whether it does.
pub fn closes_ports(body: &[u8], ingress: &Ingress, domain: &Domain) -> Result<bool> {
    let wishes = parse::<Wishes>(body)?;
    let hides_loopback = wishes.expose_localhost_ports == Some(false);
    let changes = [
        wishes.allow_public_traffic == Some(true) && !ingress.is_public,
        hides_loopback && domain.check_is_set().is_ok(),
        wishes.mask_request_host.is_some_and(|mask| mask != ingress.host_mask.as_deref().unwrap_or_default()),
        wishes.https_ports.is_some_and(|ports| ports != ingress.https_ports),
    ];
    match OPTIONS.iter().zip(changes).find(|(_, is_changed)| *is_changed) {
        Some((name, _)) => Err(Failure::unsupported(format_args!("changing {name} after a sandbox's creation"))),
        None => Ok(wishes.allow_public_traffic == Some(false) || hides_loopback),
    }
}
