//! The operator's policy, and what is left of a request beneath it.

use cinderbox_sandbox::{Error, ErrorKind, Grants, Policy, Rule, format_size};
use serde::{Deserialize, Serialize};

use super::error::{FleetError, Result};
use super::records::Machine;

/// How the SDKs write "all traffic".
const EVERYTHING: &str = "0.0.0.0/0";
const MAX_RULES: usize = 1000;
const LEAST_MEMORY: u64 = 128 << 20;
const USUAL: Machine = Machine { cpus: 1, memory: 512 << 20, disk: 4 << 30 };

/// Network rules as E2B means them: all is open unless it is denied, and an allowed host wins over a denied one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Network {
    pub internet: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
}

/// The size that a request asks for.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub cpus: Option<u8>,
    pub memory: Option<u64>,
}

pub struct Ceiling(pub Policy);

impl Ceiling {
    pub fn new(policy: &Policy) -> cinderbox_sandbox::Result<Self> {
        let problem = match &policy.grants {
            Grants { workspace: Some(_), .. } => "a workspace, which would give every client a folder of the host",
            Grants { ports, .. } if !ports.is_empty() => "ports, which only one sandbox could have",
            _ => return Ok(Self(policy.clone())),
        };
        Err(Error::new(ErrorKind::Invalid, format!("a server's policy cannot have {problem}"), "remove that line"))
    }

    /// A secret opens its host, so a sandbox gets it only if `network` lets that host through.
    pub fn grants(&self, network: &Network) -> Result<Grants> {
        let mut grants = self.0.grants.clone();
        if let Some(wanted) = network.only()? {
            grants.allow = Rule::intersection(&wanted, &grants.allow);
            grants.secrets.retain(|secret| !Rule::intersection(&wanted, &[secret.rule().clone()]).is_empty());
        }
        Ok(grants)
    }

    /// The machine for an image. The largest is also the one that a request gets unless it asks for less.
    pub fn machine(&self, size: Size) -> Result<Machine> {
        let largest = self.limits_or(USUAL);
        let (cpus, memory) = (size.cpus.unwrap_or(largest.cpus), size.memory.unwrap_or(largest.memory));
        check_fits(Machine { cpus, memory, ..largest }, largest)?;
        Ok(Machine { cpus, memory: rounded(memory).min(largest.memory), ..largest })
    }

    /// For a saved machine, whose size the operator chose or once allowed.
    pub fn check(&self, machine: Machine) -> Result<()> {
        check_fits(machine, self.limits_or(machine))
    }

    fn limits_or(&self, unset: Machine) -> Machine {
        let Policy { cpus, memory, disk, .. } = self.0;
        Machine {
            cpus: cpus.unwrap_or(unset.cpus),
            memory: memory.unwrap_or(unset.memory),
            disk: disk.unwrap_or(unset.disk),
        }
    }
}

fn check_fits(machine: Machine, largest: Machine) -> Result<()> {
    // A guest's sizes are rounded up to a MiB.
    let is_over = |size: u64, limit: u64| size.div_ceil(1 << 20) > limit.div_ceil(1 << 20);
    let (limit, key) = if machine.cpus > largest.cpus {
        (format!("{} vCPUs", largest.cpus), "cpus")
    } else if is_over(machine.memory, largest.memory) {
        (format!("{} of memory", format_size(largest.memory)), "memory")
    } else if is_over(machine.disk, largest.disk) {
        (format!("{} of disk", format_size(largest.disk)), "disk")
    } else {
        return Ok(());
    };
    Err(FleetError::Invalid(format!("a sandbox may have at most {limit}, unless the server's policy raises `{key}`")))
}

/// Each size of memory costs a template on the host's disk, so a client gets few to choose from.
fn rounded(memory: u64) -> u64 {
    memory.max(LEAST_MEMORY).next_power_of_two()
}

impl Size {
    /// A saved guest cannot change its size.
    pub fn check_is(self, machine: Machine) -> Result<()> {
        let other_memory = |memory: u64| memory != machine.memory && rounded(memory) != machine.memory;
        match self.cpus.is_some_and(|cpus| cpus != machine.cpus) || self.memory.is_some_and(other_memory) {
            true => Err(FleetError::Unsupported("changing the size of a saved sandbox".into())),
            false => Ok(()),
        }
    }
}

impl Network {
    /// The hosts to which it is limited, if it is.
    fn only(&self) -> Result<Option<Vec<Rule>>> {
        if self.allow_out.len() > MAX_RULES {
            return Err(FleetError::Invalid(format!("allowOut has more than {MAX_RULES} entries")));
        }
        let rules = self.allow_out.iter().map(|host| on_any_port(host)).collect::<Result<_>>()?;
        let has_everything = |list: &[String]| list.iter().any(|entry| entry == EVERYTHING);
        let is_closed = self.internet == Some(false) || has_everything(&self.deny_out);
        let is_name = |host: &String| host.split('/').next().is_none_or(|it| it.parse::<std::net::IpAddr>().is_err());
        if has_everything(&self.allow_out) {
            Ok(None)
        } else if is_closed {
            Ok(Some(rules))
        } else if !self.deny_out.is_empty() {
            Err(FleetError::Unsupported(format!("a denyOut list without {EVERYTHING}")))
        } else if self.allow_out.iter().any(is_name) {
            Err(FleetError::Invalid(format!("allowOut limits nothing unless denyOut has {EVERYTHING}; add that")))
        } else {
            Ok(None)
        }
    }
}

/// E2B's rules have no ports. One that has a port keeps it.
fn on_any_port(host: &str) -> Result<Rule> {
    let is_ipv6 = host.matches(':').count() > 1 && !host.starts_with('[');
    let widened = if is_ipv6 { format!("[{host}]:*") } else { format!("{host}:*") };
    // Here the remedy is about the client's own spelling.
    widened.parse().or_else(|_| host.parse()).map_err(|error: Error| FleetError::Invalid(error.to_string()))
}

#[cfg(test)]
mod tests {
    use cinderbox_sandbox::Secret;

    use super::*;
    use crate::http::Failure;

    /// The rules and secrets that are granted, or the status of the refusal.
    fn narrowed(internet: Option<bool>, allow: &[&str], deny: &[&str]) -> String {
        let mut policy = Policy::default();
        policy.grants.allow = ["*.a.test", "10.0.0.0/8:5432", "[fd00::1]:80"].map(|it| it.parse().unwrap()).into();
        policy.grants.secrets = vec![Secret::new("TOKEN", "b.test", "value").unwrap()];
        let owned = |list: &[&str]| list.iter().map(ToString::to_string).collect();
        match Ceiling(policy).grants(&Network { internet, allow_out: owned(allow), deny_out: owned(deny) }) {
            Ok(grants) => {
                let secrets = grants.secrets.iter().map(|secret| secret.variable().into());
                grants.allow.iter().map(ToString::to_string).chain(secrets).collect::<Vec<_>>().join(" ")
            }
            Err(error) => Failure::from(error).status.as_str().into(),
        }
    }

    #[test]
    fn a_request_gets_what_it_shares_with_the_ceiling() {
        let all = "*.a.test 10.0.0.0/8:5432 [fd00::1]:80 TOKEN";
        assert_eq!(narrowed(None, &[], &[]), all);
        assert_eq!(narrowed(None, &[EVERYTHING], &[EVERYTHING]), all);
        assert_eq!(narrowed(Some(false), &[], &[]), "");
        assert_eq!(narrowed(Some(true), &[], &[EVERYTHING]), "");
        assert_eq!(narrowed(None, &["x.a.test", "c.test", "10.1.1.1"], &[EVERYTHING]), "x.a.test 10.1.1.1:5432");
        assert_eq!(narrowed(Some(false), &["b.test", "fd00::1", "x.a.test:22"], &[]), "[fd00::1]:80 TOKEN");
    }

    #[test]
    fn rules_that_cannot_be_kept_are_refused() {
        assert_eq!(narrowed(None, &[], &["10.1.1.1"]), "501");
        assert_eq!(narrowed(None, &["x.a.test"], &[]), "400");
        assert_eq!(narrowed(None, &["no host"], &[EVERYTHING]), "400");
    }

    #[test]
    fn a_limit_is_both_the_default_size_and_the_largest() {
        let mut policy = Policy::default();
        policy.memory = Some(300 << 20);
        let memory = |mib: Option<u64>| {
            let size = Size { cpus: None, memory: mib.map(|mib| mib << 20) };
            Ceiling(policy.clone()).machine(size).ok().map(|machine| machine.memory >> 20)
        };
        assert_eq!([None, Some(130), Some(290), Some(301)].map(memory), [Some(300), Some(256), Some(300), None]);
    }

    #[test]
    fn a_client_has_few_sizes_to_choose_from() {
        let sizes = |policy: Policy| {
            let asked = (1..=8).flat_map(|cpus| (1..=8192).map(move |mib| (cpus, mib << 20)));
            let ceiling = Ceiling(policy);
            let given =
                asked.filter_map(|(cpus, it)| ceiling.machine(Size { cpus: Some(cpus), memory: Some(it) }).ok());
            Vec::from_iter(given.map(|it| (it.cpus, it.memory >> 20)).collect::<std::collections::BTreeSet<_>>())
        };
        let mut policy = Policy::default();
        assert_eq!(sizes(policy.clone()), [(1, 128), (1, 256), (1, 512)]);
        assert!(Ceiling(policy.clone()).check(Machine { cpus: 4, ..USUAL }).is_ok(), "the operator saved it");
        policy.memory = Some(3 << 30);
        assert_eq!(sizes(policy), [128, 256, 512, 1024, 2048, 3072].map(|mib| (1, mib)));
    }
}
