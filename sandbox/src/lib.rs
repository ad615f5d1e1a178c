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
//! [`Store::create`] starts a [`Sandbox`] that lasts, which can be saved and forked. `examples/` shows both.
//!
//! The store needs a kernel and an image, which [`Store::setup`] builds. The supervisor of a lasting sandbox
//! is a copy of the calling program, which this library takes over before `main`. So link it into an executable, and
//! not into a shared library.

mod agent;
mod archive;
mod audit;
mod carried;
mod command;
mod copy;
mod doctor;
mod egress;
#[doc(hidden)]
pub mod emulated;
mod error;
mod exchange;
mod files;
mod gateway;
mod gc;
mod helper;
mod host;
mod image;
mod installed;
mod jail;
mod job;
mod lasting;
mod link;
mod monitor;
mod options;
mod policy;
mod process;
mod report;
#[doc(hidden)]
pub mod rig;
mod setup;
mod snapshots;
mod staging;
#[doc(hidden)]
pub mod stand_in;
mod start;
mod store;
mod template;
mod text;
#[doc(hidden)]
pub mod text_file;
mod trace;
mod transfer;
#[doc(hidden)]
pub mod units;
mod vm;
mod workspace;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cinderbox_protocol::FileEventKind;
pub use cinderbox_snapshot::CpuBaseline;
pub use command::{Command, TerminalSize};
pub use copy::Copied;
pub use doctor::{Check, Verdict};
pub use error::{Error, ErrorKind, Result};
pub use files::{FileEvent, FileInfo, FileKind, FileReader, FileWriter, Files, Watcher};
pub use gc::Collected;
pub use image::{ImageInfo, ImageOptions, ImageProgress};
pub use jail::Jail;
pub use job::{Follower, Job, JobEvent, JobInfo};
pub use lasting::{Checkpoint, GrantsInfo, Logs, Sandbox, SandboxInfo, SandboxState, Settings};
pub use options::Options;
pub use policy::{Grants, Policy, Port, Rule, Secret};
pub use process::{Control, Input, Output, Process};
pub use report::{Ending, Origin, Phases, Report, Usage};
pub use snapshots::SnapshotInfo;
pub use store::Store;
pub use text::{format_size, printable, printable_json};
pub use trace::{Span, Trace};
pub use workspace::{Applied, Changes};

/// What these locks guard stays consistent if a thread panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
