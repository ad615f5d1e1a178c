//! How a command ended, and what is reported with that.

use std::path::PathBuf;
use std::time::Duration;

use cinderbox_protocol::{Exit, Status};
use cinderbox_vmm::jail::Layers;
use minicbor::{Decode, Encode};
use serde::{Serialize, Serializer};

use super::{OutputReport, Trace};
use crate::base::{Error, ErrorKind, printable};

/// How a command ended, and what it cost. As JSON, this is what `--report` writes.
#[derive(Clone, Debug, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Report {
    /// The exit status that `cinderbox run` gives for this ending.
    #[n(0)]
    pub status: u8,
    /// What ended it.
    #[n(1)]
    pub ending: Ending,
    /// The command's own exit code, if it exited.
    #[n(2)]
    pub exit_code: Option<u8>,
    /// The signal that killed the command, if one did.
    #[n(3)]
    pub signal: Option<u8>,
    /// What went wrong, for people. It is safe to print.
    #[n(4)]
    pub message: Option<String>,
    /// How the guest started, if it started for this command.
    #[n(5)]
    pub start: Option<Origin>,
    /// Where the time went.
    #[serde(rename = "phases_ms")]
    #[n(6)]
    pub phases: Phases,
    /// What the sandbox used, as the host measures it, if it was started for this command alone.
    #[n(7)]
    pub host: Option<Usage>,
    /// What the command and the children that it waited for used, as the guest reports it.
    #[n(8)]
    pub guest: Option<Usage>,
    /// Whether the guest's kernel killed any of the sandbox's processes for want of memory while the command ran. The
    /// command itself may have gone on, and succeeded.
    #[n(9)]
    pub oom_killed: bool,
    /// What became of the workspace's changes, if the options asked to apply them and the command started.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cbor(skip)]
    pub apply: Option<Box<Applied>>,
    /// What became of each of the options' outputs, in their order, if the guest got as far as the command.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cbor(skip)]
    pub outputs: Vec<OutputReport>,
    /// Present if the options asked for it, and the guest started.
    #[serde(skip)]
    #[cbor(skip)]
    pub trace: Option<Box<Trace>>,
    #[serde(skip)]
    #[cbor(skip)]
    error: Option<Box<Error>>,
}

/// What ended a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Encode, Decode)]
#[serde(rename_all = "snake_case")]
#[cbor(index_only)]
#[non_exhaustive]
pub enum Ending {
    /// It exited, with any code.
    #[n(0)]
    Exit,
    /// A signal killed it.
    #[n(1)]
    Signal,
    /// The command ran past its timeout.
    #[n(2)]
    TimeLimit,
    /// The sandbox used up its CPU time.
    #[n(3)]
    CpuTimeLimit,
    /// The guest's kernel killed the command, or a child whose status it passed on, for want of memory.
    #[n(4)]
    OutOfMemory,
    /// There is no such program.
    #[n(5)]
    NotFound,
    /// The program is there, but cannot run.
    #[n(6)]
    NotExecutable,
    /// The guest panicked, stopped answering or broke the rules.
    #[n(7)]
    GuestCrash,
    /// The guest rebooted or powered off.
    #[n(8)]
    GuestShutdown,
    /// cinderbox itself failed.
    #[n(9)]
    Failure,
}

/// How a guest started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Encode, Decode)]
#[serde(rename_all = "snake_case")]
#[cbor(index_only)]
#[non_exhaustive]
pub enum Origin {
    /// From a template or a snapshot.
    #[n(0)]
    Restored,
    /// From a kernel and an image.
    #[n(1)]
    Booted,
}

/// The phases follow one another without gaps.
#[derive(Clone, Copy, Debug, Default, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Phases {
    /// Opening the template, and building it if this is its first use.
    #[serde(serialize_with = "milliseconds")]
    #[n(0)]
    pub prepare: Duration,
    /// From starting the monitor until the guest's first instruction.
    #[serde(serialize_with = "milliseconds")]
    #[n(1)]
    pub monitor: Duration,
    /// The guest boots or wakes, and starts the command.
    #[serde(serialize_with = "milliseconds")]
    #[n(2)]
    pub guest: Duration,
    /// From the command's start to the end of its output.
    #[serde(serialize_with = "milliseconds")]
    #[n(3)]
    pub command: Duration,
}

/// CPU time and memory, of a sandbox or of a command.
#[derive(Clone, Copy, Debug, Default, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Usage {
    /// In user and kernel mode together.
    #[serde(rename = "cpu_ms", serialize_with = "milliseconds")]
    #[n(0)]
    pub cpu: Duration,
    /// The largest resident set. On the host, that includes pages which clones share.
    #[n(1)]
    pub peak_memory_bytes: u64,
}

/// What became of a workspace's changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Applied {
    /// How many new files were written to the host's folder.
    #[n(0)]
    pub added: usize,
    /// How many of the host's files were replaced.
    #[n(1)]
    pub changed: usize,
    /// How many were removed.
    #[n(2)]
    pub removed: usize,
    /// If there is any, nothing was written.
    #[n(3)]
    pub conflicts: usize,
    /// The folder that holds the changes of a run, if they were not all applied.
    #[n(4)]
    pub saved: Option<String>,
    /// The path of the git bundle with the new commits of the workspace's own repository.
    #[n(5)]
    pub bundle: Option<String>,
    /// That bundle, and those of the repositories inside the workspace.
    #[serde(skip)]
    #[cbor(skip)]
    pub bundles: Vec<Bundle>,
    /// Why not all was applied, and what became of it, for people. It is safe to print.
    #[serde(skip)]
    #[cbor(skip)]
    pub problem: Option<String>,
    /// Whether some of the work was neither applied nor saved, so that only the sandbox has it.
    #[serde(skip)]
    #[cbor(skip)]
    pub is_incomplete: bool,
}

/// A file with the commits that were made in a sandbox, in one repository.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bundle {
    /// The file, as an absolute path.
    pub path: PathBuf,
    /// Where the repository is in the workspace; empty for the top. The guest may have chosen it.
    pub folder: PathBuf,
    /// A line for a shell that checks the commits and fetches them into `refs/cinderbox/`. It holds no guest's text.
    pub fetch_command: String,
    /// The folder with the files of Git LFS that the commits add, laid out like `.git/lfs/objects`.
    pub lfs_objects: Option<PathBuf>,
}

impl Applied {
    /// Says where the commits are saved and how to fetch them, if there are any. It is safe to print.
    pub fn describe_bundles(&self) -> Option<String> {
        let describe = |bundle: &Bundle| {
            let objects = bundle.lfs_objects.as_ref().map(|folder| printable(folder.as_os_str().as_encoded_bytes()));
            let lfs = objects.map(|folder| format!("\n  # and copy what is in {folder} to its .git/lfs/objects"));
            format!("\n  {}{}", bundle.fetch_command, lfs.unwrap_or_default())
        };
        let lines: Vec<_> = self.bundles.iter().map(describe).collect();
        (!lines.is_empty()).then(|| format!("the sandbox made commits; to take them, run:{}", lines.concat()))
    }
}

/// The layers that are in force around a monitor. `docs/security.md` says what each prevents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Jail {
    /// An allow-list of system calls, no capabilities and `no_new_privs`. No monitor starts without them.
    pub seccomp: bool,
    /// The monitor does not run as root.
    pub not_root: bool,
    /// User and mount namespaces of its own, with an empty root folder.
    pub namespaces: bool,
    /// Landlock denies it every path.
    pub landlock: bool,
}

impl From<Layers> for Jail {
    fn from(Layers { not_root, namespaces, landlock }: Layers) -> Self {
        Self { seccomp: true, not_root, namespaces, landlock }
    }
}

impl Report {
    /// The parts of [`message`](Self::message), as far as that is about the command's ending.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }

    fn new(ending: Ending, status: u8) -> Self {
        Self {
            status,
            ending,
            exit_code: None,
            signal: None,
            message: None,
            start: None,
            phases: Phases::default(),
            host: None,
            guest: None,
            oom_killed: false,
            apply: None,
            outputs: Vec::new(),
            trace: None,
            error: None,
        }
    }

    pub(crate) fn failed(ending: Ending, status: u8, error: Error) -> Self {
        Self { message: Some(error.to_string()), error: Some(error.into()), ..Self::new(ending, status) }
    }

    pub(crate) fn killed_by(signal: u8) -> Self {
        Self { signal: Some(signal), ..Self::new(Ending::Signal, 128 | signal) }
    }

    pub(crate) fn of_exit(exit: Exit) -> Self {
        const KILLED: u8 = 128 + 9;
        let mut report = match exit.status {
            Status::Code(code) => Self { exit_code: Some(code), ..Self::new(Ending::Exit, code) },
            Status::Signal(signal) => Self::killed_by(signal),
        };
        if exit.out_of_memory && report.status == KILLED {
            let message = "the command was killed: the guest ran out of memory";
            let error = Error::new(ErrorKind::Limit, message, "give it more with --memory");
            let Self { exit_code, signal, .. } = report;
            report = Self { exit_code, signal, ..Self::failed(Ending::OutOfMemory, KILLED, error) };
        }
        report.oom_killed = exit.out_of_memory;
        report.guest = Some(Usage { cpu: Duration::from_micros(exit.cpu_us), peak_memory_bytes: exit.peak_memory });
        report
    }
}

/// The report of a command that `error` kept from starting or from ending.
impl From<&Error> for Report {
    fn from(error: &Error) -> Self {
        let (ending, status) = match error.kind() {
            ErrorKind::CpuTimeLimit => (Ending::CpuTimeLimit, 124),
            ErrorKind::GuestCrash => (Ending::GuestCrash, 125),
            ErrorKind::GuestShutdown => (Ending::GuestShutdown, 125),
            _ => (Ending::Failure, 125),
        };
        Self::failed(ending, status, error.clone())
    }
}

pub(crate) fn milliseconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_micros() as f64 / 1000.0)
}

pub(crate) fn optional_milliseconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => milliseconds(time, serializer),
        None => serializer.serialize_none(),
    }
}
