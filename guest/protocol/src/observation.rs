//! What an agent that watches its guest reports.

use minicbor::{Decode, Encode};

use crate::Bytes;

/// How many bytes of a command line the host keeps.
pub const MAX_COMMAND_LINE: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Observation {
    #[n(0)]
    Spawned(#[n(0)] Spawned),
    /// The workload hit `limit` another `count` times.
    #[n(1)]
    Limit {
        #[n(0)]
        limit: Limit,
        #[n(1)]
        count: u64,
    },
    /// Another `count` processes went unreported.
    #[n(2)]
    Dropped {
        #[n(0)]
        count: u64,
    },
}

/// A new process, or a new program in one. What the agent was too late to read is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Spawned {
    #[n(0)]
    pub pid: u32,
    #[n(1)]
    pub parent: Option<u32>,
    /// The effective user.
    #[n(2)]
    pub uid: Option<u32>,
    /// Otherwise it is a fork, which has no `program` and no `command_line`.
    #[n(3)]
    pub is_exec: bool,
    #[n(4)]
    pub program: Option<Bytes>,
    /// The arguments, each ended by a NUL, and cut one byte after [`MAX_COMMAND_LINE`].
    #[n(5)]
    pub command_line: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Limit {
    /// A process was killed for want of memory.
    #[n(0)]
    Memory,
    /// A process or thread could not be created.
    #[n(1)]
    Pids,
    /// The scratch disk became full.
    #[n(2)]
    Disk,
}
