//! Having the agent mount the images that a start attaches.

use cinderbox_protocol::{self as protocol, Request};

use crate::agent::Connection;
use crate::base::{ErrorKind, Result};
use crate::store::mounts::overlap;
use crate::types::Mount;
use crate::vm::Source;
use crate::workspace::GUEST_PATH;

/// A mount's files in a workspace would count as the sandbox's changes, and be applied to the host's folder.
pub fn check_workspace(source: &Source, gets_workspace: bool) -> Result<()> {
    if !gets_workspace && source.machine().1.has_workspace != Some(true) {
        return Ok(());
    }
    match source.mounts().iter().find(|mount| overlap(&mount.path, GUEST_PATH)) {
        Some(mount) => {
            let remedy = format!("mount it outside {GUEST_PATH}, and link to it from there");
            Err(Mount::describe(mount).refusal("the workspace is there", remedy))
        }
        None => Ok(()),
    }
}

pub fn to_make(source: &Source) -> Vec<protocol::Mount> {
    let slots = (0..).skip(source.machine().1.mounts().len());
    slots.zip(source.new_mounts()).map(|(slot, new)| protocol::Mount { slot, path: new.mount.path.clone() }).collect()
}

/// It waits for the answer, so that no command ever starts without its mounts.
pub fn make(mounts: Vec<protocol::Mount>, agent: &mut Connection) -> Result<()> {
    if mounts.is_empty() {
        return Ok(());
    }
    agent.send(&[Request::Mount(mounts)])?;
    agent.expect_done().map_err(|error| match error.kind() {
        ErrorKind::Invalid => {
            error.with_remedy("give --mount another path, or check its image with `cinderbox image verify`")
        }
        _ => error,
    })
}
