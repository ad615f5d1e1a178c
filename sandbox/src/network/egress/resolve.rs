//! Looks up allowed names, with the system's resolver.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

use crate::base::describe;
use crate::types::policy::Name;

const MAX_LOOKUPS: usize = 16;

pub type Lookup = dyn Fn(&Name) -> io::Result<Vec<IpAddr>> + Send + Sync;

pub struct Resolver {
    lookup: Arc<Lookup>,
    turns: Arc<Semaphore>,
}

impl Resolver {
    pub fn new(lookup: Arc<Lookup>) -> Self {
        Self { lookup, turns: Arc::new(Semaphore::new(MAX_LOOKUPS)) }
    }

    pub async fn resolve(&self, name: &Name, timeout: Duration) -> Result<Vec<IpAddr>, String> {
        let (lookup, name) = (self.lookup.clone(), name.clone());
        let addresses = self.run(move || lookup(&name), timeout).await?;
        if addresses.is_empty() { Err("it has no address".into()) } else { Ok(addresses) }
    }

    /// Runs a `lookup` that blocks, when its turn has come.
    pub async fn run<T: Send + 'static>(
        &self,
        lookup: impl FnOnce() -> io::Result<T> + Send + 'static,
        timeout: Duration,
    ) -> Result<T, String> {
        let work = async {
            let turn = self.turns.clone().acquire_owned().await.map_err(io::Error::other)?;
            let (answer, answered) = oneshot::channel();
            // A lookup cannot be cancelled, and a runtime would wait for one in its own pool when it ends.
            std::thread::Builder::new().name("lookup".into()).spawn(move || {
                let _ = answer.send(lookup());
                drop(turn);
            })?;
            answered.await.map_err(io::Error::other)?
        };
        match tokio::time::timeout(timeout, work).await {
            Ok(result) => result.map_err(|error| describe(&error)),
            Err(_) => Err("the host's resolver does not answer".into()),
        }
    }
}

/// The final dot keeps the resolver from trying its search domains, which no rule allowed. The C library does not
/// find a name with that dot in /etc/hosts, so the file is read here.
pub fn system(name: &Name) -> io::Result<Vec<IpAddr>> {
    let listed = listed(&String::from_utf8_lossy(&std::fs::read("/etc/hosts").unwrap_or_default()), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    cinderbox_rootfs::source::registry::use_built_in_resolver();
    Ok((format!("{name}."), 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

fn listed(hosts: &str, name: &Name) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        words.any(|word| word.eq_ignore_ascii_case(name.as_str())).then(|| address.parse().ok())?
    };
    hosts.lines().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_is_matched_by_whole_names() {
        let hosts = "10.0.0.1 a.test\r\n#10.0.0.2 a.test\n::3\tb A.Test # c\n10.0.0.4 aa.test # a.test\nx a.test\n";
        let found = listed(hosts, &Name::new("a.test").unwrap());
        assert_eq!(found, ["10.0.0.1", "::3"].map(|text| text.parse::<IpAddr>().unwrap()));
    }
}
