//! What the agent sends.

use minicbor::{Decode, Encode};

use crate::Bytes;
#[cfg(doc)]
use crate::Request;

/// What the agent answers. The host trusts none of it.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Reply {
    #[n(0)]
    Done,
    #[n(1)]
    Failed {
        #[n(0)]
        kind: Failure,
        /// What failed, on what, and why.
        #[n(1)]
        message: String,
    },
    #[n(2)]
    Awake {
        /// The agent's [`VERSION`](crate::VERSION).
        #[n(0)]
        version: u32,
    },
    #[n(3)]
    Started {
        /// Names the process in later requests. Never reused within a guest.
        #[n(0)]
        id: u64,
        #[n(1)]
        pid: u32,
        /// Bytes of output lost while no connection was attached.
        #[n(2)]
        dropped: u64,
    },
    /// The last frame of a process: everything that it wrote has been sent.
    #[n(4)]
    Exited(#[n(0)] Exit),
    /// Comes unasked, after [`Request::Watch`].
    #[n(16)]
    Observed(#[n(0)] crate::Observation),
    /// Comes unasked, after [`Request::Network`].
    #[n(32)]
    Asked {
        #[n(0)]
        id: u64,
        #[n(1)]
        question: crate::Question,
    },
    /// Among a process's output: the host has refused something, and has a `notice` of it for the user.
    #[n(33)]
    Denied {
        #[n(0)]
        notice: u64,
    },
    /// Just before `Exited`: a host that is about to end the guest should first send [`Request::Drain`].
    #[n(34)]
    Unsent,
    #[n(74)]
    Usage(#[n(0)] crate::GuestUsage),
    #[n(64)]
    File(#[n(0)] crate::FileFacts),
    #[n(65)]
    Changed {
        /// Relative to the watched folder.
        #[n(0)]
        name: Bytes,
        #[n(1)]
        kind: crate::FileEventKind,
        #[n(2)]
        facts: Option<Box<crate::FileFacts>>,
    },
    #[n(66)]
    Job {
        #[n(0)]
        pid: u32,
        #[n(1)]
        label: String,
        /// From version 4.
        #[n(2)]
        id: Option<u64>,
    },
    #[n(67)]
    JobFacts(#[n(0)] crate::JobFacts),
    /// Comes before some of a job's output. Offsets count the bytes of both streams, from the job's start.
    #[n(68)]
    JobOutput {
        /// Where that output begins: later than was asked for, if some has been dropped.
        #[n(0)]
        offset: u64,
        /// Whether no more will ever follow it.
        #[n(1)]
        is_final: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Failure {
    #[n(0)]
    Other,
    /// The agent does not know the request.
    #[n(1)]
    Unsupported,
    /// There is no such program or file, or no process with that id.
    #[n(2)]
    NotFound,
    /// The program exists but cannot be run.
    #[n(3)]
    NotExecutable,
    /// The folder is there already.
    #[n(64)]
    Exists,
    /// The file system has no room.
    #[n(65)]
    Full,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Exit {
    #[n(0)]
    pub status: Status,
    /// Whether the guest's kernel killed a user process for want of memory while this one ran.
    #[n(1)]
    pub out_of_memory: bool,
    /// CPU time of the process and the descendants that it waited for.
    #[n(2)]
    pub cpu_us: u64,
    /// The largest resident set among them.
    #[n(3)]
    pub peak_memory: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Status {
    #[n(0)]
    Code(#[n(0)] u8),
    #[n(1)]
    Signal(#[n(0)] u8),
}
