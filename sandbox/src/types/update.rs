//! Changes to what a named sandbox is granted.

use std::time::Duration;

use minicbor::{Decode, Encode};

use super::{Port, Rule};
use crate::base::{Error, Result};

/// What [`Sandbox::update`](crate::Sandbox::update) changes. Removals come before additions.
#[derive(Clone, Debug, Default, Encode, Decode)]
#[non_exhaustive]
pub struct Update {
    /// Rules to add.
    #[n(0)]
    pub allow: Vec<Rule>,
    /// Rules to remove. The sandbox must have each.
    #[n(1)]
    pub disallow: Vec<Rule>,
    /// Ports to publish.
    #[n(2)]
    pub publish: Vec<Port>,
    /// Ports to close. One number stands for the guest's port, or failing that for the host's.
    #[n(3)]
    pub unpublish: Vec<Port>,
    /// A new time to live, from now.
    #[n(4)]
    pub ttl: Option<Duration>,
}

impl Update {
    pub(crate) fn rules_after(&self, rules: &[Rule]) -> Result<Vec<Rule>> {
        if let Some(absent) = self.disallow.iter().find(|rule| !rules.contains(rule)) {
            return Err(Error::invalid(format!("the sandbox has no rule {absent}"), name_one_of(rules)));
        }
        let mut rules: Vec<_> = rules.iter().filter(|rule| !self.disallow.contains(rule)).cloned().collect();
        for rule in &self.allow {
            rules.extend((!rules.contains(rule)).then(|| rule.clone()));
        }
        Ok(rules)
    }

    pub(crate) fn ports_after(&self, published: &[Port]) -> Result<Vec<Port>> {
        let mut ports = published.to_vec();
        for meant in &self.unpublish {
            let is_bare = meant.host == meant.guest;
            let is_guests =
                |port: &Port| port.guest == meant.guest && (is_bare || [0, port.host].contains(&meant.host));
            let is_hosts = |port: &Port| is_bare && port.host == meant.host;
            if published.iter().any(is_guests) {
                ports.retain(|port| !is_guests(port));
            } else if published.iter().any(is_hosts) {
                ports.retain(|port| !is_hosts(port));
            } else {
                return Err(Error::invalid(format!("the sandbox does not publish {meant}"), name_one_of(published)));
            }
        }
        for port in &self.publish {
            match ports.iter().find(|other| other.host == port.host && port.host != 0) {
                None => ports.push(*port),
                Some(other) if other == port => {}
                Some(other) => {
                    let remedy = format!("choose another port of the host, or add --unpublish {other}");
                    return Err(Error::invalid(format!("the sandbox publishes {other} already"), remedy));
                }
            }
        }
        Ok(ports)
    }
}

fn name_one_of(grants: &[impl ToString]) -> String {
    match grants.iter().take(20).map(ToString::to_string).collect::<Vec<_>>().join(", ") {
        all if all.is_empty() => "it has none".into(),
        all => format!("name one that it has: {all}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<T: std::str::FromStr<Err = Error>>(words: &str) -> Vec<T> {
        words.split_whitespace().map(|word| word.parse().unwrap()).collect()
    }

    #[test]
    fn a_rule_is_added_once_and_removed_only_as_it_was_given() {
        let after = |allow, disallow| {
            Update { allow: parse(allow), disallow: parse(disallow), ..Update::default() }
                .rules_after(&parse("a.test *.b.test"))
        };
        assert_eq!(after("c.test a.test c.test", "*.b.test").unwrap(), parse("a.test c.test"));
        assert!(after("", "x.b.test").unwrap_err().to_string().ends_with("a.test, *.b.test"));
    }

    #[test]
    fn one_number_closes_the_guests_port_or_else_the_hosts() {
        let after = |publish, unpublish| {
            Update { publish: parse(publish), unpublish: parse(unpublish), ..Update::default() }
                .ports_after(&parse("80:81 8000:80 8001:80"))
        };
        for (publish, unpublish, left) in [
            ("", "80", "80:81"),
            ("", "8000", "80:81 8001:80"),
            ("80:82 8000:80 0:1 0:1", "80:81 8001:80", "8000:80 80:82 0:1 0:1"),
        ] {
            assert_eq!(after(publish, unpublish).unwrap(), parse(left));
        }
        assert!(after("", "81:80").is_err() && after("80:82", "").is_err());
    }
}
