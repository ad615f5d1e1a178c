//! `cinderbox update`.

use std::time::Duration;

use cinderbox_sandbox::{Error, Result, Store, Update, units};
use clap::{ArgGroup, Args};

use crate::output;

#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
pub struct Arguments {
    name: String,
    /// Add a rule
    #[arg(long, value_name = "HOST[:PORT]", group = "change")]
    allow: Vec<String>,
    /// Remove a rule, and end the connections that needed it
    #[arg(long, value_name = "HOST[:PORT]", group = "change")]
    disallow: Vec<String>,
    /// Publish a port of the guest on the host's loopback
    #[arg(short, long, value_name = "[HOSTPORT:]PORT", group = "change")]
    publish: Vec<String>,
    /// Close a published port, and end its connections
    #[arg(long, value_name = "[HOSTPORT:]PORT", group = "change")]
    unpublish: Vec<String>,
    /// Remove it this long from now
    #[arg(long, value_name = "DURATION", value_parser = units::duration, group = "change")]
    ttl: Option<Duration>,
}

pub fn run(Arguments { name, allow, disallow, publish, unpublish, ttl }: Arguments) -> Result<()> {
    let mut update = Update::default();
    (update.allow, update.disallow) = (parse(&allow)?, parse(&disallow)?);
    (update.publish, update.unpublish, update.ttl) = (parse(&publish)?, parse(&unpublish)?, ttl);
    let sandbox = Store::open()?.sandbox(&name)?;
    sandbox.update(&update)?;
    // Only this tells which port of the host a 0 has become.
    if update.publish.iter().any(|port| port.host == 0) {
        sandbox.info().grants.ports.iter().try_for_each(output::print)?;
    }
    Ok(())
}

fn parse<T: std::str::FromStr<Err = Error>>(words: &[String]) -> Result<Vec<T>> {
    words.iter().map(|word| word.parse()).collect()
}
