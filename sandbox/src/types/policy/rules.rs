//! What rules mean.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::address::{self, is_special};
use super::rule::{Hosts, Ports};
use super::target::LOCALHOST;
use super::{Name, Rule, Secret, Target};

/// All that one sandbox may connect to.
pub(crate) struct Rules(Vec<Rule>);

impl Rules {
    pub const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

    pub fn new(allow: &[Rule], secrets: &[Secret]) -> Self {
        Self(allow.iter().chain(secrets.iter().map(Secret::rule)).cloned().collect())
    }

    pub fn allow_name(&self, name: &Name) -> bool {
        let wanted = Hosts::Name(name.clone());
        self.0.iter().any(|rule| rule.hosts.cover(&wanted, &[]))
    }

    /// Whether a rule other than `*` allows `name`.
    pub fn name_domain_of(&self, name: &Name) -> bool {
        let wanted = Hosts::Name(name.clone());
        self.0.iter().any(|rule| rule.hosts != Hosts::Public && rule.hosts.cover(&wanted, &[]))
    }

    pub fn allow(&self, target: &Target, port: u16) -> bool {
        match target {
            Target::Name(name) => self.cover(&Hosts::Name(name.clone()), port, &[]),
            Target::Address(address) => self.cover(&Hosts::Range(address.to_canonical().into()), port, &address::own()),
        }
    }

    /// Those of an allowed name's `addresses` that may be dialled.
    pub fn dialable(&self, addresses: &[IpAddr], port: u16) -> Vec<IpAddr> {
        self.dialable_from(&address::own(), addresses, port)
    }

    pub(super) fn dialable_from(&self, own: &[IpAddr], addresses: &[IpAddr], port: u16) -> Vec<IpAddr> {
        let permitted = |address: &IpAddr| {
            let wanted = Hosts::Range((*address).into());
            Hosts::Public.cover(&wanted, own) || self.cover(&wanted, port, own)
        };
        addresses.iter().map(IpAddr::to_canonical).filter(permitted).collect()
    }

    fn cover(&self, wanted: &Hosts, port: u16, own: &[IpAddr]) -> bool {
        self.0.iter().any(|rule| rule.ports.cover(Ports::One(port)) && rule.hosts.cover(wanted, own))
    }
}

impl Rule {
    /// Rules that allow only what both lists allow. Use it to keep a request within an operator's ceiling.
    ///
    /// Nothing is looked up, so a name and an address have nothing in common.
    pub fn intersection(first: &[Self], second: &[Self]) -> Vec<Self> {
        Self::intersection_on(&address::own(), first, second)
    }

    pub(super) fn intersection_on(own: &[IpAddr], first: &[Self], second: &[Self]) -> Vec<Self> {
        let mut common = Vec::new();
        for (a, b) in first.iter().flat_map(|a| second.iter().map(move |b| (a, b))) {
            let hosts = narrower(&a.hosts, &b.hosts, |wide, narrow| wide.cover(narrow, own));
            let ports = narrower(&a.ports, &b.ports, |wide, narrow| wide.cover(*narrow));
            let rule = hosts.zip(ports).map(|(hosts, ports)| Self { hosts, ports });
            common.extend(rule.filter(|rule| !common.contains(rule)));
        }
        common
    }
}

fn narrower<T: Clone>(a: &T, b: &T, covers: impl Fn(&T, &T) -> bool) -> Option<T> {
    if covers(a, b) { Some(b.clone()) } else { covers(b, a).then(|| a.clone()) }
}

impl Hosts {
    /// Whether these include all that `other` does, on a host whose addresses are `own`.
    fn cover(&self, other: &Self, own: &[IpAddr]) -> bool {
        // A range with public addresses in it, such as 0.0.0.0/0, stands for those alone.
        let is_inside = |range: &IpNet| is_special(*range) || own.iter().any(|own| IpNet::from(*own) == *range);
        match (self, other) {
            _ if self == other => true,
            (Self::Name(name), Self::Name(other)) => name.as_str() == LOCALHOST && other.is_loopback(),
            (Self::Name(name), Self::Range(range)) => {
                name.as_str() == LOCALHOST && Rules::LOOPBACK.map(IpNet::from).contains(range)
            }
            (_, Self::Name(name)) if name.is_loopback() => false,
            (Self::Public, Self::Name(_) | Self::Below(_) | Self::Domain(_)) => true,
            (Self::Public, Self::Range(range)) => !is_inside(range),
            (Self::Domain(parent), Self::Name(name) | Self::Below(name)) if name == parent => true,
            (Self::Below(parent) | Self::Domain(parent), Self::Name(name) | Self::Below(name) | Self::Domain(name)) => {
                name.is_below(parent)
            }
            (Self::Range(wide), Self::Range(range)) => wide.contains(range) && (is_special(*wide) || !is_inside(range)),
            _ => false,
        }
    }
}

impl Ports {
    fn cover(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::Any, _) | (Self::Web, Self::One(80 | 443)))
    }
}
