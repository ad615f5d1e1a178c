//! From a target to a connection: the rules, the lookup, the check of the address, and the dial.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::denial::Cause;
use super::dial::{self, Verifier};
use super::proxy::Proxy;
use super::{Denial, Egress, Stream, TIMEOUT, Target, Traffic};
use crate::types::policy::Rules;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
/// Behind a proxy, the host's own resolver often knows no outside name, or never answers.
const LOOKUP_TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(1);

/// A connection that was allowed and dialled.
pub(crate) struct Upstream {
    pub(super) stream: Box<dyn Stream>,
    pub(super) route: Route,
    /// Set if `stream` still ends at this proxy. Most proxies tunnel nothing to port 80, and want each request.
    pub(super) proxy: Option<Proxy>,
    pub(super) traffic: Arc<Traffic>,
}

#[derive(Clone)]
pub(super) struct Route {
    pub target: Target,
    pub port: u16,
    /// What a name was resolved to and dialled at.
    pub address: Option<IpAddr>,
}

impl Upstream {
    /// The counts, for whoever may drop the relay before it ends.
    pub fn traffic(&self) -> Arc<Traffic> {
        self.traffic.clone()
    }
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
            target => Proxy::choose(&self.proxy_settings, target, port).map_err(Cause::Failed)?,
        };
        if let Some(proxy) = proxy {
            return self.dial_through(proxy, route).await;
        }
        let found = self.addresses(&route.target, LOOKUP_TIMEOUT).await.map_err(Cause::Failed)?;
        let is_looked_up = matches!(&route.target, Target::Name(name) if !name.is_loopback());
        let addresses = if is_looked_up { self.dialable(&found, port)? } else { found };
        let stream = dial::connect(&addresses, port).await.map_err(Cause::Failed)?;
        route.address = stream.peer_addr().ok().map(|peer| peer.ip()).filter(|_| is_looked_up);
        Ok(Upstream { stream: Box::new(stream), route, proxy: None, traffic: Arc::default() })
    }

    async fn dial_through(&self, proxy: Proxy, route: Route) -> Result<Upstream, Cause> {
        // The proxy chooses the address. A name that is known here to lead inside is refused all the same.
        if let Ok(found) = self.addresses(&route.target, LOOKUP_TIMEOUT_BEHIND_PROXY).await {
            self.dialable(&found, route.port)?;
        }
        let reach = async {
            let stream = dial::connect(&self.addresses(&proxy.host, LOOKUP_TIMEOUT).await?, proxy.port).await?;
            match proxy.has_tls {
                true => self.verifier()?.connect(&proxy.host, stream).await,
                false => Ok(Box::new(stream) as Box<dyn Stream>),
            }
        };
        let failed = |words| Cause::Failed(format!("the proxy {}: {words}", proxy.host.with_port(proxy.port)));
        let mut stream = reach.await.map_err(failed)?;
        let tunnels = route.port != 80 || self.secrets_for(&route).next().is_some();
        if tunnels {
            proxy.tunnel(&mut stream, &route.target, route.port).await.map_err(Cause::Failed)?;
        }
        Ok(Upstream { stream, route, proxy: (!tunnels).then_some(proxy), traffic: Arc::default() })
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

    pub(super) fn verifier(&self) -> Result<&Verifier, String> {
        self.verifier.get_or_init(|| Verifier::load(&self.proxy_settings)).as_ref().map_err(Clone::clone)
    }
}
