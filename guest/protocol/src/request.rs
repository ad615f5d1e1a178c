//! What the host sends. Paths, arguments and variables are bytes, as they are to Linux.

pub use minicbor::bytes::ByteVec as Bytes;
use minicbor::{Decode, Encode};

#[cfg(doc)]
use crate::Reply;

/// What the host asks. Any request may be answered with [`Reply::Failed`].
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Request {
    /// The first request after a boot or a restore. Answered with [`Reply::Awake`].
    #[n(0)]
    Wake(#[n(0)] Wake),
    /// Starts a process and attaches this connection to it. Answered with [`Reply::Started`], then its output,
    /// then [`Reply::Exited`].
    #[n(1)]
    Start(#[n(0)] Start),
    /// Attaches this connection to a process, in place of any other. Answered like `Start`, beginning with the
    /// output that was kept while no connection was attached.
    #[n(2)]
    Attach {
        #[n(0)]
        id: u64,
    },
    /// Signals a process, or its whole process group. Answered with [`Reply::Done`].
    #[n(3)]
    Signal {
        #[n(0)]
        id: u64,
        #[n(1)]
        signal: i32,
        #[n(2)]
        group: bool,
    },
    /// Kills a process and all its descendants. Answered with [`Reply::Done`] once none is left.
    /// With a job's id it says that the job's time is up, and so spares what an ended job has left behind.
    #[n(4)]
    Kill {
        #[n(0)]
        id: u64,
    },
    /// Changes the size of a process's terminal. Answered with [`Reply::Done`].
    #[n(5)]
    Resize {
        #[n(0)]
        id: u64,
        #[n(1)]
        size: TerminalSize,
    },
    /// Freezes every user process until `Thaw` or `Wake`. Answered with [`Reply::Done`] when all are frozen, or
    /// when the deadline has passed.
    #[n(6)]
    Freeze {
        #[n(0)]
        deadline_ms: u32,
    },
    /// Ends a freeze. Answered with [`Reply::Done`].
    #[n(7)]
    Thaw,
    /// Copies into the guest. Answered with [`Reply::Done`]; the host then sends a [tree](crate::tree), and a second
    /// reply says whether all of it was stored. A failure is reported at once, and further input is discarded.
    #[n(8)]
    CopyIn {
        #[n(0)]
        destination: Bytes,
        /// See [`Destination::name`](crate::tree::Destination::name).
        #[n(1)]
        name: Option<Bytes>,
        /// The `USER[:GROUP]` who gets the files; root if absent.
        #[n(2)]
        owner: Option<String>,
    },
    /// Copies out of the guest. Answered with [`Reply::Done`] and then a [tree](crate::tree).
    #[n(9)]
    CopyOut {
        #[n(0)]
        source: Bytes,
    },
    /// Answered with [`Reply::Done`] once the agent watches the guest. From then on the connection carries
    /// [`Reply::Observed`], until it closes, and takes no request but `CatchUp`.
    #[n(16)]
    Watch,
    /// On a connection that watches: answered with [`Reply::Done`], after all that has been observed so far.
    #[n(17)]
    CatchUp,
    /// From now on this connection carries [`Reply::Asked`], and takes only `Allow`, `Records` and `Refuse`. None of
    /// them is answered. When it closes, all of the guest's network connections are reset.
    #[n(32)]
    Network,
    /// The name in question `id` is allowed.
    #[n(33)]
    Allow {
        #[n(0)]
        id: u64,
    },
    /// Fails the lookup, or refuses or resets the connection, of question `id`.
    #[n(34)]
    Refuse {
        #[n(0)]
        id: u64,
        /// Passed on to every attached connection, as [`Reply::Denied`].
        #[n(1)]
        notice: Option<u64>,
    },
    /// Answered with [`Reply::Done`], after which this connection carries the raw bytes of that in question `id`.
    #[n(35)]
    Carry {
        #[n(0)]
        id: u64,
    },
    /// Like `Carry`, for a new connection to a server in the guest. If there is none, this one closes.
    #[n(36)]
    Reach {
        #[n(0)]
        port: u16,
    },
    /// Answered with [`Reply::Done`] once the host has all that the guest has written to its network connections.
    #[n(37)]
    Drain,
    /// The data of each record that question `id` asks for, with no compressed names. None if the lookup failed.
    #[n(38)]
    Records {
        #[n(0)]
        id: u64,
        #[n(1)]
        records: Option<Vec<Bytes>>,
    },
    /// Sets the scattered free pages aside, so that the next commands get theirs side by side. A template follows.
    #[n(39)]
    Settle,
    /// Mounts images, in order, and may come before `Wake`. Answered with [`Reply::Done`].
    #[n(40)]
    Mount(#[n(0)] Vec<crate::Mount>),
    /// Has the guest's kernel give all its free memory back to the monitor. Answered with [`Reply::Done`].
    #[n(41)]
    ReleaseMemory,
    /// Like `CopyIn`, but a folder's entries take the place of whatever is at `destination`.
    #[n(48)]
    CopyOver {
        #[n(0)]
        destination: Bytes,
        #[n(1)]
        owner: Option<String>,
    },
    /// One operation on a file, with root's rights. It is the connection's last request.
    #[n(64)]
    Files {
        /// The `USER[:GROUP]` at whose home a relative path starts, and who gets what is created; root if absent.
        #[n(0)]
        user: Option<String>,
        #[n(1)]
        path: Bytes,
        #[n(2)]
        action: crate::FileAction,
    },
    /// Answered with [`Reply::Usage`].
    #[n(74)]
    Usage,
    /// Kills all user processes, takes the host's grants out of the files, and writes everything to the disk, on which
    /// another guest can then boot. It may come before `Wake`. Answered with [`Reply::Done`].
    #[n(75)]
    ShutDown,
    /// Starts a job, and [follows](crate::JobAction::Follow) it. A missing or relative working folder starts at the
    /// user's home.
    #[n(65)]
    Spawn {
        #[n(0)]
        start: Start,
        #[n(1)]
        label: String,
        /// The job and its descendants are killed if it runs longer.
        #[n(2)]
        time_limit_ms: Option<u64>,
    },
    /// Answered with a [`Reply::Job`] for each job that runs, newest first, and then [`Reply::Done`].
    #[n(66)]
    Jobs,
    #[n(67)]
    Job {
        #[n(0)]
        pid: u32,
        #[n(1)]
        action: crate::JobAction,
    },
    /// Starts a job that nobody follows, in the working folder that `Start` would use. Answered with [`Reply::Job`].
    #[n(68)]
    Detach {
        #[n(0)]
        start: Start,
        #[n(1)]
        time_limit_ms: Option<u64>,
    },
    /// Answered with a [`Reply::JobFacts`] for each job that runs or has lately ended, newest first, and then
    /// [`Reply::Done`].
    #[n(69)]
    JobHistory,
    /// Answered with [`Reply::JobFacts`] once the job has ended.
    #[n(70)]
    AwaitJob {
        #[n(0)]
        id: u64,
    },
    /// Answered with [`Reply::JobOutput`], some frames of the job's output from the offset `from` on, and
    /// [`Reply::Done`].
    #[n(71)]
    ReadJob {
        #[n(0)]
        id: u64,
        #[n(1)]
        from: u64,
        /// The answer waits until there is such output or can be none, and may have only the first of it.
        #[n(2)]
        waits: bool,
    },
    /// Signals a job and all its descendants. Answered with [`Reply::Done`]; for `SIGKILL`, once none is left.
    #[n(72)]
    SignalJob {
        #[n(0)]
        id: u64,
        #[n(1)]
        signal: i32,
    },
    /// Passes this connection to the program at [`INTERPRETER_SOCKET`](crate::INTERPRETER_SOCKET), which speaks next.
    /// The agent answers only if it cannot.
    #[n(73)]
    Interpreter,
}

/// What makes a guest this one and not one of its clones. The agent applies all of it, and only then thaws.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Wake {
    /// The host's wall clock, in nanoseconds since 1970.
    #[n(0)]
    pub time_ns: u64,
    /// Random bytes from which the kernel's generator is reseeded.
    #[n(1)]
    pub entropy: Bytes,
    #[n(2)]
    pub hostname: String,
    /// How many processes and threads the commands may have together. `None` lifts an earlier limit.
    #[n(3)]
    pub max_processes: Option<u32>,
    #[n(4)]
    pub network: Option<crate::Granted>,
    /// Whether `user` may use sudo without a password. `None` takes an earlier grant back. From version 4.
    #[n(5)]
    pub sudo: Option<bool>,
}

/// A process to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Start {
    /// The program, which is looked up in the process's own `PATH`, and its arguments.
    #[n(0)]
    pub argv: Vec<Bytes>,
    /// `NAME=value` entries; the last for a name wins. The agent adds `PATH` and `HOME` where they are missing.
    #[n(1)]
    pub env: Vec<Bytes>,
    /// The working folder, `/` if absent.
    #[n(2)]
    pub workdir: Option<Bytes>,
    /// `USER[:GROUP]`, each a name or a number; root if absent.
    #[n(3)]
    pub user: Option<String>,
    /// Whether the host will send input. Otherwise the process reads `/dev/null`, or an idle terminal.
    #[n(4)]
    pub stdin: bool,
    /// Gives the process a terminal of this size for all three streams.
    #[n(5)]
    pub terminal: Option<TerminalSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct TerminalSize {
    #[n(0)]
    pub rows: u16,
    #[n(1)]
    pub columns: u16,
}
