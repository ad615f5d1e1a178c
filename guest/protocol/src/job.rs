//! Jobs: commands that belong to no connection. The host finds them by their pid.

use minicbor::{Decode, Encode};

use crate::{Bytes, TerminalSize};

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
