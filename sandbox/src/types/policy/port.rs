//! A published port.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::{encode_as_text, port_number, quoted};
use crate::base::{Error, Result};

/// A port of the guest, published on the host's loopback. It is written `[HOSTPORT:]PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// 0 asks for any free port.
    pub host: u16,
    /// The port on which the guest's server listens.
    pub guest: u16,
}

impl Port {
    /// Joins the host's port `host` to the guest's port `guest`.
    pub fn new(host: u16, guest: u16) -> Self {
        Self { host, guest }
    }
}

impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ports = text.trim();
        let ports = ports.strip_suffix("/tcp").unwrap_or(ports);
        // Docker's spelling of what is always the case here.
        let ports = ports.strip_prefix("127.0.0.1:").filter(|rest| rest.contains(':')).unwrap_or(ports);
        let (host, guest) = ports.split_once(':').unwrap_or((ports, ports));
        match (if host == "0" { Some(0) } else { port_number(host) }, port_number(guest)) {
            (Some(host), Some(guest)) => Ok(Self { host, guest }),
            _ => Err(Error::invalid(
                format!("{} is not a port to publish", quoted(text)),
                "write PORT or HOSTPORT:PORT, from 1 to 65535; only TCP is published, and only on the host's loopback",
            )),
        }
    }
}

impl Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.guest)
    }
}

encode_as_text!(Port);
