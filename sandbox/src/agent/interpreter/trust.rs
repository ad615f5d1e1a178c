//! The variables that name bundles of CAs. The agent adds the CA for secrets to them as it starts a command, but it is
//! the interpreter that starts a context.

use std::sync::Arc;

use cinderbox_protocol::{Bytes, Start, TRUST_BUNDLE, TRUST_VARIABLES};

use crate::agent::{Connection, Process, Transport};
use crate::base::{Result, to_bytes};

const MAX_ENVIRONMENT: usize = 1 << 20;

/// Those that a command with `env` gets, if the agent would change any.
pub fn amended(transport: &Arc<dyn Transport>, env: &[Bytes]) -> Result<Vec<Bytes>> {
    let is_ours = |entry: &Bytes| entry.ends_with(TRUST_BUNDLE.as_bytes());
    let bundles = || env.iter().filter(|entry| names_bundle(entry));
    if !bundles().any(is_ours) || bundles().all(is_ours) {
        return Ok(Vec::new());
    }
    let start = Start { argv: ["cat", "/proc/self/environ"].map(to_bytes).into(), env: env.into(), ..Start::default() };
    let connection = Connection::open(Arc::clone(transport))?;
    let process = Process::start(Arc::clone(transport), connection, None, start, Some(transport.timeout()))?;
    let mut environment = vec![0; MAX_ENVIRONMENT];
    process.wait(&mut &mut environment[..], &mut std::io::sink());
    Ok(environment
        .split(|byte| *byte == 0)
        .filter(|entry| names_bundle(entry))
        .map(|entry| entry.to_vec().into())
        .collect())
}

/// Java's keystore is below its home.
fn names_bundle(entry: &[u8]) -> bool {
    let name = entry.split(|byte| *byte == b'=').next().unwrap_or_default();
    name == b"JAVA_HOME" || TRUST_VARIABLES.iter().any(|known| name == known.as_bytes())
}
