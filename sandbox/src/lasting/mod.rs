//! Sandboxes that outlive the process that made them. There is no daemon: each has a supervisor of its own, and a
//! folder in the store through which anyone finds it.

mod audited;
mod checkpoint;
mod create;
mod folder;
mod info;
mod lifetime;
#[cfg(test)]
mod recorded;
mod remote;
mod sandbox;
pub(crate) mod supervisor;
mod wire;

pub(crate) use audited::Entry;
pub use checkpoint::Checkpoint;
pub use create::Settings;
pub use info::{GrantsInfo, Logs, SandboxInfo, SandboxState};
pub use sandbox::Sandbox;
