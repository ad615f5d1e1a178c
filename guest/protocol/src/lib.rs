//! The wire format between the host and the guest's agent.
//!
//! The agent is a vsock server on [`AGENT_PORT`]. A connection carries [frames](frame). The host sends
//! [`Request`]s, as many at once as it likes, and the agent answers each with one [`Reply`], in order.
//! A request that attaches the connection to a process is the last: from then on it carries that process's streams.
//! So is a request to copy, which a [tree] follows.
//!
//! Snapshots contain an agent, so every released version stays in use. Messages are CBOR with numbered fields
//! and variants: add optional fields and new variants, and never renumber or reuse one.

#![forbid(unsafe_code)]

mod files;
pub mod frame;
mod job;
pub mod layer;
mod mount;
mod network;
mod observation;
mod reply;
mod request;
pub mod tree;
mod usage;

pub use files::*;
pub use job::*;
pub use mount::*;
pub use network::*;
pub use observation::*;
pub use reply::*;
pub use request::*;
pub use usage::*;

/// The version that this agent speaks.
pub const VERSION: u32 = 4;
/// The first version that has a network.
pub const NETWORK_VERSION: u32 = 2;
/// The first version that knows [`Request::Mount`].
pub const MOUNT_VERSION: u32 = 4;

/// The guest's vsock port on which the agent listens.
pub const AGENT_PORT: u32 = 1024;

/// The host's vsock port to which the agent connects once, after a boot, to say that it listens.
/// The host need not accept.
pub const READY_PORT: u32 = 1025;

/// The port at which the agent knocks in the same way when it needs a [`Request::Network`].
pub const NETWORK_PORT: u32 = 1026;

/// As a variable on the kernel's command line, it has the agent show the files of a used disk, and change none.
pub const RECOVERY_VARIABLE: &str = "CINDERBOX_RECOVERY";
/// Likewise, but the disk is that of a guest that was [shut down](Request::ShutDown), and this one goes on with it.
pub const REBOOT_VARIABLE: &str = "CINDERBOX_REBOOT";

/// The datagram socket at which the code interpreter takes connections, in the folder that has its files.
pub const INTERPRETER_SOCKET: &str = "/dev/cinderbox-code/socket";
