//! Run untrusted code in a fresh microVM.
//!
//! ```no_run
//! use cinderbox_sandbox::{Command, Options, Store};
//!
//! let command = Command::new(["python3", "-c", "print(6 * 7)"]);
//! let output = Store::open()?.run(&Options::default(), &command)?.output()?;
//! assert_eq!(output.stdout, b"42\n");
//! # Ok::<(), cinderbox_sandbox::Error>(())
//! ```
//!
//! [`Store::create`] starts a named [`Sandbox`], which can be saved and forked. `examples/` shows both.
//!
//! The store needs a kernel and an image, which [`Store::setup`] builds. The supervisor of a named sandbox
//! is a copy of the calling program, which this library takes over before `main`. From inside a shared library,
//! name another with [`Store::with_supervisor`].
//!
//! All that this page lists is public, and keeps working in later releases. Hidden items are not.

#![warn(missing_docs, missing_debug_implementations)]

mod admin;
mod agent;
mod audit;
mod base;
mod build;
#[doc(hidden)]
pub mod emulated;
mod entry;
mod handle;
mod instance;
mod network;
mod store;
mod supervisor;
#[doc(hidden)]
pub mod testing;
mod types;
mod vm;
mod workspace;

pub use admin::Collected;
#[doc(hidden)]
pub use agent::interpreter::{Cell, CodeContext, CodeError, CodeEvent, CodeExecution, CodeResult, Interpreter};
pub use agent::{
    Control, Copied, Detached, FileEvent, FileInfo, FileKind, FileReader, FileWriter, Files, Follower, Input, Job,
    JobEvent, JobInfo, JobLog, JobOutput, JobRecord, Output, Process, Watcher,
};
pub use base::{Error, ErrorKind, Result, format_size, printable, printable_json};
#[doc(hidden)]
pub use base::{text_file, units};
pub use build::BuildOptions;
#[doc(hidden)]
pub use build::steps;
pub use cinderbox_protocol::FileEventKind;
#[doc(hidden)]
pub use cinderbox_protocol::GuestUsage;
pub use cinderbox_snapshot::CpuBaseline;
pub use handle::{Checkpoint, Logs, Sandbox, SandboxInfo, SandboxState, Stats};
pub use store::Store;
pub use store::image::{ImageInfo, ImageOptions, ImageProgress, ImageSettings};
pub use store::snapshots::SnapshotInfo;
#[doc(hidden)]
pub use testing::released_names::{rig, stand_in};
#[doc(hidden)]
pub use types::policy::ImagePattern;
pub use types::{
    Applied, ApplyOptions, Bundle, Check, Command, Ending, Grants, GrantsInfo, Jail, Mount, NetworkDenial, Options,
    Origin, OutputOutcome, OutputReport, Phases, Policy, Port, Report, Rule, SaveOptions, Secret, Settings, Span,
    TerminalSize, Trace, Transfer, Update, Usage, Verdict,
};
pub use workspace::{Changes, FileStat};
