//! Jobs: commands that belong to no connection. The host finds them by their pid or, from version 4, their id.

use minicbor::{Decode, Encode};

use crate::{Bytes, Exit, TerminalSize};

/// How much of a job's command line the agent remembers.
pub const MAX_JOB_COMMAND: usize = 1 << 10;

/// What [`Request::Job`](crate::Request::Job) does. All but `Follow` need a job that runs, and are answered with `Done`.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum JobAction {
    /// Answered like `Attach`, with `Job` in place of `Started`. Others go on following, and it takes no input.
    #[n(0)]
    Follow,
    /// Answered once the job's input has taken all of it.
    #[n(1)]
    Write(#[n(0)] Bytes),
    #[n(2)]
    CloseInput,
    /// Signals its process group.
    #[n(3)]
    Signal(#[n(0)] i32),
    #[n(4)]
    Resize(#[n(0)] TerminalSize),
}

/// What the agent remembers of a job.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct JobFacts {
    /// Never reused within a guest.
    #[n(0)]
    pub id: u64,
    #[n(1)]
    pub pid: u32,
    /// The start of its arguments, each of which a NUL ends.
    #[n(2)]
    pub command: Bytes,
    /// Seconds since 1970.
    #[n(3)]
    pub started_at: u64,
    #[n(4)]
    pub end: Option<JobEnd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct JobEnd {
    #[n(0)]
    pub exit: Exit,
    /// Seconds since 1970.
    #[n(1)]
    pub ended_at: u64,
    /// Its time limit, if it was killed for that.
    #[n(2)]
    pub exceeded_limit_ms: Option<u64>,
}
