//! How a command ended, and what it cost. As JSON, this is what `--report` writes.

use std::time::Duration;

use cinderbox_protocol::{Exit, Status};
use minicbor::{Decode, Encode};
use serde::{Serialize, Serializer};

use crate::{Applied, Error, ErrorKind, Trace};

#[derive(Clone, Debug, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Report {
    /// The exit status that `cinderbox run` gives for this ending.
    #[n(0)]
    pub status: u8,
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
    #[serde(rename = "phases_ms")]
    #[n(6)]
    pub phases: Phases,
    /// What the sandbox used, as the host measures it, if it was started for this command alone.
    #[n(7)]
    pub host: Option<Usage>,
    /// What the command and the children that it waited for used, as the guest reports it.
    #[n(8)]
    pub guest: Option<Usage>,
    /// What became of the workspace's changes, if the options asked to apply them and the command started.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cbor(skip)]
    pub apply: Option<Box<Applied>>,
    /// Present if the options asked for it, and the guest started.
    #[serde(skip)]
    #[cbor(skip)]
    pub trace: Option<Box<Trace>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Encode, Decode)]
#[serde(rename_all = "snake_case")]
#[cbor(index_only)]
#[non_exhaustive]
pub enum Ending {
    #[n(0)]
    Exit,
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
    #[n(5)]
    NotFound,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Encode, Decode)]
#[serde(rename_all = "snake_case")]
#[cbor(index_only)]
#[non_exhaustive]
pub enum Origin {
    #[n(0)]
    Restored,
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

#[derive(Clone, Copy, Debug, Default, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Usage {
    #[serde(rename = "cpu_ms", serialize_with = "milliseconds")]
    #[n(0)]
    pub cpu: Duration,
    /// The largest resident set. On the host, that includes pages which clones share.
    #[n(1)]
    pub peak_memory_bytes: u64,
}

impl Report {
    pub(crate) fn new(ending: Ending, status: u8, message: Option<String>) -> Self {
        let (exit_code, signal, start, host, guest) = (None, None, None, None, None);
        Self {
            status,
            ending,
            exit_code,
            signal,
            message,
            start,
            phases: Phases::default(),
            host,
            guest,
            apply: None,
            trace: None,
        }
    }

    pub(crate) fn killed_by(signal: u8) -> Self {
        Self { signal: Some(signal), ..Self::new(Ending::Signal, 128 | signal, None) }
    }

    pub(crate) fn of_exit(exit: Exit) -> Self {
        const KILLED: u8 = 128 + 9;
        let mut report = match exit.status {
            Status::Code(code) => Self { exit_code: Some(code), ..Self::new(Ending::Exit, code, None) },
            Status::Signal(signal) => Self::killed_by(signal),
        };
        if exit.out_of_memory && report.status == KILLED {
            report.ending = Ending::OutOfMemory;
            report.message =
                Some("the command was killed: the guest ran out of memory\n  give it more with --memory".into());
        }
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
        Self::new(ending, status, Some(error.to_string()))
    }
}

fn milliseconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_micros() as f64 / 1000.0)
}

pub(crate) fn optional_milliseconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => milliseconds(time, serializer),
        None => serializer.serialize_none(),
    }
}
