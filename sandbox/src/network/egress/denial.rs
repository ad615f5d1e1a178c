//! Why a connection was not made, or was cut short.

use std::fmt::{self, Display};
use std::net::IpAddr;

use crate::audit::{Event, Text};
use crate::base::one_line;
use crate::types::NetworkDenial;
use crate::types::policy::{Name, Target};

/// It displays as one line that is safe to print, with the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Denial {
    /// What was refused. For a late denial, that is the name which the guest's first bytes held.
    pub target: Target,
    /// A lookup has none.
    pub port: Option<u16>,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    NotAllowed,
    /// The name is allowed, but no rule names the special address that it has.
    Special(IpAddr),
    /// The guest sent something that cannot be let through.
    Refused(String),
    /// The rules allow it, but the network or the server failed.
    Failed(String),
}

impl Denial {
    pub fn of_name(name: Name) -> Self {
        Self { target: Target::Name(name), port: None, cause: Cause::NotAllowed }
    }

    pub fn not_allowed(target: Target, port: u16) -> Self {
        Self { target, port: Some(port), cause: Cause::NotAllowed }
    }

    /// False if the connection was allowed, and failed.
    pub fn is_by_policy(&self) -> bool {
        !matches!(self.cause, Cause::Failed(_))
    }

    /// The value of the `--allow` that would permit it.
    pub fn allow(&self) -> Option<String> {
        let target = match self.cause {
            Cause::NotAllowed => &self.target,
            Cause::Special(address) => &Target::Address(address),
            Cause::Refused(_) | Cause::Failed(_) => return None,
        };
        Some(match self.port {
            Some(80 | 443) | None if !target.is_host_alias() => target.to_string(),
            Some(port) => target.with_port(port),
            None => format!("{target}:PORT"),
        })
    }

    /// As it displays, but for a named `sandbox` with the command that permits it.
    pub fn advice(&self, sandbox: Option<&str>) -> String {
        let Some((name, rule)) = sandbox.zip(self.allow()) else { return self.to_string() };
        format!("{}; to permit it, run: cinderbox update {name} --allow {rule}", self.with_reason(self.reason()))
    }

    pub fn event(&self) -> Event {
        let (host, port, reason) = (Text::new(self.target.to_string()), self.port, Text::new(self.reason()));
        match self.is_by_policy() {
            true => Event::Denial { host, port, reason, allow: self.allow().map(Text::new) },
            false => Event::ConnectionFailure { host, port, reason },
        }
    }

    /// Without what it tells of the host's own network: addresses, proxies and files.
    pub fn redacted(&self) -> NetworkDenial {
        let reason = match self.cause {
            Cause::NotAllowed | Cause::Refused(_) => self.reason(),
            Cause::Special(_) => "its address is not public".into(),
            Cause::Failed(_) => "it is allowed, but the connection failed".into(),
        };
        self.with_reason(reason)
    }

    fn with_reason(&self, reason: String) -> NetworkDenial {
        let target = self.port.map_or_else(|| self.target.to_string(), |port| self.target.with_port(port));
        NetworkDenial { target, reason, by_policy: self.is_by_policy() }
    }

    /// The cause alone, in a few words.
    pub fn reason(&self) -> String {
        match &self.cause {
            Cause::NotAllowed => "no rule allows it".into(),
            Cause::Special(address) => format!("its address {address} is not public"),
            Cause::Refused(words) | Cause::Failed(words) => one_line(words),
        }
    }
}

impl Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_reason(self.reason()).fmt(f)?;
        self.allow().map_or(Ok(()), |rule| write!(f, "; to permit it, add --allow {rule}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_client_hears_nothing_of_the_hosts_network() {
        let redacted = |cause| Denial { target: Target::new("a.test").unwrap(), port: Some(443), cause }.redacted();
        let causes = [
            (Cause::NotAllowed, "denied a.test:443: no rule allows it"),
            (Cause::Special([10, 1, 2, 3].into()), "denied a.test:443: its address is not public"),
            (
                Cause::Failed("the proxy inner.test:3128 hung up".into()),
                "cannot reach a.test:443: it is allowed, but the connection failed",
            ),
        ];
        for (cause, line) in causes {
            assert_eq!(redacted(cause).to_string(), line);
        }
    }
}
