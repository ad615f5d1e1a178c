//! From a target to a connection: the rules, the lookup, the check of the address, and the dial.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_relay::{Proxy, Stream, TIMEOUT, Verifier};

use super::bridge::Bridge;
use super::denial::Cause;
use super::{Denial, Egress, Target, dial, proxy};
use crate::base::describe;
use crate::types::policy::Rules;

pub(super) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
/// Behind a proxy, the host's own resolver often knows no outside name, or never answers.
pub(super) const LOOKUP_TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(1);

/// A connection that was allowed and dialled.
pub(crate) struct Upstream {
    pub socket: Arc<OwnedFd>,
    pub(super) route: Route,
    /// Set if `socket` still ends at this proxy. Most proxies tunnel nothing to port 80, and want each request.
    pub(super) proxy: Option<Proxy>,
    /// Set if `socket` leads to a proxy that is spoken to in TLS.
    pub(super) bridge: Option<Bridge>,
}

#[derive(Clone)]
pub(super) struct Route {
    pub target: Target,
    pub port: u16,
    /// What a name was resolved to and dialled at.
    pub address: Option<IpAddr>,
}

impl Route {
    pub fn denial(&self, cause: Cause) -> Denial {
        Denial { target: self.target.clone(), port: Some(self.port), cause }
    }

    pub fn check(&self, rules: &Rules) -> Result<(), Cause> {
        match self.address {
            _ if !rules.allow(&self.target, self.port) => Err(Cause::NotAllowed),
            Some(address) if rules.dialable(&[address], self.port).is_empty() => Err(Cause::Special(address)),
            _ => Ok(()),
        }
    }
}

impl Egress {
    /// Checks, resolves and dials, within a deadline.
    pub async fn open(&self, target: Target, port: u16) -> Result<Upstream, Denial> {
        let target = match target {
            Target::Address(address) => Target::Address(address.to_canonical()),
            name => name,
        };
        let route = Route { target, port, address: None };
        route.check(&self.rules.borrow()).map_err(|cause| route.denial(cause))?;
        let dialled = tokio::time::timeout(TIMEOUT, self.dial(route.clone())).await;
        dialled.unwrap_or_else(|_| Err(Cause::Failed("it does not answer".into()))).map_err(|cause| route.denial(cause))
    }

    async fn dial(&self, mut route: Route) -> Result<Upstream, Cause> {
        let port = route.port;
        let proxy = match &route.target {
            // To a proxy, these would mean its own machine.
            Target::Name(name) if name.is_loopback() => None,
            Target::Address(address) if address.is_loopback() => None,
            target => proxy::choose(&self.proxy_settings, target, port).map_err(Cause::Failed)?,
        };
        if let Some(proxy) = proxy {
            return self.dial_through(proxy, route).await;
        }
        let found = self.addresses(&route.target, LOOKUP_TIMEOUT).await.map_err(Cause::Failed)?;
        let is_looked_up = matches!(&route.target, Target::Name(name) if !name.is_loopback());
        let addresses = if is_looked_up { self.dialable(&found, port)? } else { found };
        let stream = dial::connect(&addresses, port).await.map_err(Cause::Failed)?;
        route.address = stream.peer_addr().ok().map(|peer| peer.ip()).filter(|_| is_looked_up);
        Ok(Upstream { socket: Arc::new(stream.into_std().map_err(broken)?.into()), route, proxy: None, bridge: None })
    }

    async fn dial_through(&self, proxy: Proxy, route: Route) -> Result<Upstream, Cause> {
        // The proxy chooses the address. A name that is known here to lead inside is refused all the same.
        if let Ok(found) = self.addresses(&route.target, LOOKUP_TIMEOUT_BEHIND_PROXY).await {
            self.dialable(&found, route.port)?;
        }
        let failed = |words| Cause::Failed(format!("the proxy {}: {words}", proxy.host.with_port(proxy.port)));
        let addresses = self.addresses(&proxy.host, LOOKUP_TIMEOUT).await.map_err(failed)?;
        let mut stream = dial::connect(&addresses, proxy.port).await.map_err(failed)?;
        let tunnels = route.port != 80 || self.secrets_for(&route).next().is_some();
        let (socket, bridge) = if proxy.has_tls {
            let verifier = Verifier::new(self.roots()).map_err(failed)?;
            let (mut stream, _) = verifier.connect(&proxy.host, stream, false).await.map_err(failed)?;
            tunnel_if(tunnels, &proxy, &mut stream, &route).await?;
            Bridge::to(stream).map(|(socket, bridge)| (socket, Some(bridge))).map_err(broken)?
        } else {
            tunnel_if(tunnels, &proxy, &mut stream, &route).await?;
            (stream.into_std().map_err(broken)?.into(), None)
        };
        Ok(Upstream { socket: socket.into(), route, proxy: (!tunnels).then_some(proxy), bridge })
    }

    /// Never none.
    async fn addresses(&self, target: &Target, timeout: Duration) -> Result<Vec<IpAddr>, String> {
        match target {
            Target::Address(address) => Ok(vec![*address]),
            Target::Name(name) if name.is_loopback() => Ok(Rules::LOOPBACK.into()),
            Target::Name(name) => self.resolver.resolve(name, timeout).await,
        }
    }

    fn dialable(&self, found: &[IpAddr], port: u16) -> Result<Vec<IpAddr>, Cause> {
        let addresses = self.rules.borrow().dialable(found, port);
        if addresses.is_empty() { Err(Cause::Special(found[0].to_canonical())) } else { Ok(addresses) }
    }
}

async fn tunnel_if(tunnels: bool, proxy: &Proxy, stream: &mut impl Stream, route: &Route) -> Result<(), Cause> {
    if tunnels { proxy.tunnel(stream, &route.target, route.port).await.map_err(Cause::Failed) } else { Ok(()) }
}

fn broken(error: std::io::Error) -> Cause {
    Cause::Failed(describe(&error))
}
