//! Which part of the server a request is for, by its host name, its headers and its path.

use hyper::header::HOST;

use crate::control::templates::upload;
use crate::domain::{CODE_PORT, Domain, ENVD_PORT, Site, bad_port, parse_port};
use crate::envd;
use crate::http::{Failure, Request, Result};

pub enum Route {
    Health,
    Metrics,
    Control,
    /// The files of a template build.
    Upload,
    /// The sandbox API. A signed URL may come without an id.
    Envd(Option<String>),
    Code(String),
    Port(Address),
}

/// A server in a guest.
pub struct Address {
    pub id: String,
    pub port: u16,
    /// Whether the host name says so. Otherwise the headers do, and the origin is not the guest's own.
    pub is_named: bool,
}

impl Route {
    pub fn of(request: &Request, domain: &Domain) -> Result<Self> {
        let (site, path) = (domain.site(host(request)?)?, request.uri().path());
        let address = match &site {
            // No header can lead from one sandbox's name to another sandbox, or to the control API.
            Site::Sandbox { id, port } => Some(Address { id: id.clone(), port: *port, is_named: true }),
            _ => address_in_headers(request)?,
        };
        let serves_api = matches!(site, Site::Api | Site::Other);
        let may_control = serves_api && request.headers().contains_key("x-api-key") && path != "/health";
        Ok(match address {
            Some(Address { id, port: CODE_PORT, .. }) => Self::Code(id),
            Some(Address { port: ENVD_PORT, .. }) if may_control && !envd::owns(path) => Self::Control,
            Some(Address { id, port: ENVD_PORT, .. }) => Self::Envd(Some(id)),
            Some(Address { id, port, .. }) if site == Site::Api => return Err(domain.misdirected(&id, port)),
            Some(address) => domain.check_is_set().map(|()| Self::Port(address))?,
            None if path == "/health" => Self::Health,
            None if envd::owns(path) || !serves_api => Self::Envd(None),
            None if path == "/metrics" => Self::Metrics,
            None if path.starts_with(upload::PATH) => Self::Upload,
            None => Self::Control,
        })
    }

    /// Its label in the metrics.
    pub fn api(&self) -> &'static str {
        match self {
            Self::Health | Self::Metrics => "server",
            Self::Control | Self::Upload => "control",
            Self::Envd(_) | Self::Code(_) => "sandbox",
            Self::Port(_) => "port",
        }
    }

    pub fn sandbox(&self) -> Option<&str> {
        match self {
            Self::Envd(Some(id)) | Self::Code(id) | Self::Port(Address { id, .. }) => Some(id),
            _ => None,
        }
    }
}

/// The host that a request is for, with its port. It is empty if the request names none.
pub fn host(request: &Request) -> Result<&str> {
    let mut headers = request.headers().get_all(HOST).iter();
    let named = headers.next().map_or(Some(""), |host| host.to_str().ok()).filter(|_| headers.next().is_none());
    // A proxy in front could choose the other one.
    match (named, request.uri().authority()) {
        (Some(host), None) => Ok(host),
        (Some(host), Some(target)) if host.is_empty() || *target == *host => Ok(target.as_str()),
        _ => Err(Failure::invalid("the request must name one host, in ASCII")),
    }
}

fn address_in_headers(request: &Request) -> Result<Option<Address>> {
    let header = |name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let Some(id) = header("e2b-sandbox-id") else { return Ok(None) };
    let port = header("e2b-sandbox-port").map_or(Some(ENVD_PORT), |port| parse_port(&port)).ok_or_else(bad_port)?;
    Ok(Some(Address { id: id.into(), port, is_named: false }))
}
