//! What the log can say. All free text is a [`Text`] or a [`List`], which bounds the length of a line.
//!
//! Some of these types also travel from an `exec` to its supervisor: add optional fields, and never renumber.

use std::fmt::Write;
use std::time::Duration;

use cinderbox_protocol::{self as protocol, MAX_COMMAND_LINE, Spawned, Start};
use minicbor::{Decode, Encode};
use serde::Serialize;

use super::network::{Direction, Granted};
use crate::types::{Applied, Ending, Jail, Mount, Origin, Report, optional_milliseconds};

const MAX_TEXT: usize = 1024;
const MAX_NAMES: usize = 2048;
const MAX_MOUNTS: usize = 4096;
/// Ends whatever was cut short.
const CUT: &str = "...[cut]";

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Start(Box<StartEvent>),
    Command {
        command: u64,
        #[serde(flatten)]
        invocation: Invocation,
    },
    CommandEnd {
        command: u64,
        #[serde(flatten)]
        outcome: Option<Outcome>,
        caught_up: bool,
    },
    Fork {
        child: Text,
    },
    Save {
        snapshot: Text,
    },
    Workspace {
        path: Text,
    },
    Apply(Applied),
    Process {
        via: Via,
        pid: u32,
        parent: Option<u32>,
        uid: Option<u32>,
        program: Option<Text>,
        argv: Option<List>,
    },
    Limit {
        limit: Limit,
        count: u64,
    },
    Connection {
        connection: u64,
        direction: Direction,
        host: Text,
        port: u16,
    },
    ConnectionEnd {
        connection: u64,
        host: Text,
        port: u16,
        sent_bytes: u64,
        received_bytes: u64,
    },
    Denial {
        host: Text,
        port: Option<u16>,
        reason: Text,
        allow: Option<Text>,
    },
    ConnectionFailure {
        host: Text,
        port: Option<u16>,
        reason: Text,
    },
    UnreplacedPlaceholder {
        variable: Text,
        host: Text,
        port: u16,
        reason: Text,
    },
    Rules {
        allow: List,
    },
    /// The grants after it, and the time to live if that is new.
    Update {
        allow: List,
        ports: List,
        #[serde(rename = "ttl_ms", serialize_with = "optional_milliseconds")]
        ttl: Option<Duration>,
    },
    Failure {
        message: Text,
    },
    /// From here on, the events of this budget are only counted.
    LogFull {
        budget: Budget,
    },
    End {
        reason: Reason,
        caught_up: bool,
        dropped: u64,
        dropped_in_guest: u64,
    },
    /// In place of an end. A start or an end follows it.
    Stop {
        caught_up: bool,
        dropped: u64,
        dropped_in_guest: u64,
    },
}

/// Each kind of event has its own share of the log, so that a flood of one cannot crowd out another.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Budget {
    Host,
    Processes,
    GuestLimits,
    Connections,
    Denials,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    Fork,
    Exec,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Time,
    CpuTime,
    Ttl,
    Memory,
    Pids,
    Disk,
}

/// Why a sandbox ended.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Finished,
    Abandoned,
    Removed,
    Ttl,
    TimeLimit,
    CpuTimeLimit,
    GuestCrash,
    GuestShutdown,
    Failure,
    Stopped,
}

/// What the start of a sandbox says beyond what its machine knows.
#[derive(Default, Serialize)]
pub struct Lineage {
    pub snapshot: Option<String>,
    pub parent: Option<String>,
    #[serde(rename = "ttl_ms", serialize_with = "optional_milliseconds")]
    pub ttl: Option<Duration>,
}

#[derive(Serialize)]
pub struct StartEvent {
    pub image: Text,
    pub mounts: List,
    #[serde(flatten)]
    pub lineage: Lineage,
    pub start: Origin,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub pids: Option<u32>,
    #[serde(rename = "cpu_time_ms", serialize_with = "optional_milliseconds")]
    pub cpu_time: Option<Duration>,
    pub jail: Option<Jail>,
    pub grants: Granted,
}

/// A command, without the values of its variables.
#[derive(Debug, Serialize, Encode, Decode)]
pub struct Invocation {
    #[n(0)]
    argv: List,
    #[n(1)]
    user: Option<Text>,
    #[n(2)]
    workdir: Option<Text>,
    #[n(3)]
    #[serde(rename = "timeout_ms", serialize_with = "optional_milliseconds")]
    timeout: Option<Duration>,
    #[n(4)]
    env: List,
}

/// How a command ended.
#[derive(Debug, Serialize, Encode, Decode)]
pub struct Outcome {
    #[n(0)]
    pub ending: Ending,
    #[n(1)]
    status: u8,
    #[n(2)]
    exit_code: Option<u8>,
    #[n(3)]
    signal: Option<u8>,
    #[n(4)]
    pub message: Option<Text>,
}

/// Any bytes as a string of limited length. Those that are not UTF-8 are spelt `\xff`.
#[derive(Clone, Debug, Default, Serialize, Encode, Decode)]
#[cbor(transparent)]
pub struct Text(#[n(0)] String);

/// Strings of a limited length together.
#[derive(Debug, Serialize, Encode, Decode)]
#[cbor(transparent)]
pub struct List(#[n(0)] Vec<Text>);

impl Event {
    pub fn budget(&self) -> Budget {
        match self {
            Self::Process { .. } => Budget::Processes,
            Self::Limit { limit: Limit::Memory | Limit::Pids | Limit::Disk, .. } => Budget::GuestLimits,
            Self::Connection { .. } | Self::ConnectionEnd { .. } => Budget::Connections,
            Self::Denial { .. } | Self::ConnectionFailure { .. } | Self::UnreplacedPlaceholder { .. } => {
                Budget::Denials
            }
            _ => Budget::Host,
        }
    }
}

impl From<Spawned> for Event {
    fn from(Spawned { pid, parent, uid, is_exec, program, command_line }: Spawned) -> Self {
        let argv = command_line
            .map(|line| List::new(line.strip_suffix(&[0]).unwrap_or(&line).split(|&byte| byte == 0), MAX_COMMAND_LINE));
        let via = if is_exec { Via::Exec } else { Via::Fork };
        Self::Process { via, pid, parent, uid, program: program.as_deref().map(Text::new), argv }
    }
}

impl From<protocol::Limit> for Limit {
    fn from(limit: protocol::Limit) -> Self {
        match limit {
            protocol::Limit::Memory => Self::Memory,
            protocol::Limit::Pids => Self::Pids,
            protocol::Limit::Disk => Self::Disk,
        }
    }
}

impl Invocation {
    pub fn new(start: &Start, timeout: Option<Duration>) -> Self {
        let names = start.env.iter().filter_map(|entry| entry.split(|&byte| byte == b'=').next());
        Self {
            argv: List::new(start.argv.iter().map(|word| word.as_slice()), MAX_COMMAND_LINE),
            user: start.user.as_ref().map(Text::new),
            workdir: start.workdir.as_deref().map(Text::new),
            timeout,
            env: List::new(names, MAX_NAMES),
        }
    }
}

impl From<&Report> for Outcome {
    fn from(report: &Report) -> Self {
        let &Report { ending, status, exit_code, signal, .. } = report;
        Self { ending, status, exit_code, signal, message: report.message.as_ref().map(Text::new) }
    }
}

impl Text {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        Self::spell(&bytes[..bytes.len().min(MAX_TEXT)], bytes.len() > MAX_TEXT)
    }

    fn spell(bytes: &[u8], is_cut: bool) -> Self {
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            let _ = write!(text, "{}{}", chunk.valid(), chunk.invalid().escape_ascii());
        }
        Self(if is_cut { text + CUT } else { text })
    }
}

impl List {
    pub fn of_mounts(mounts: &[cinderbox_snapshot::Mount]) -> Self {
        let words: Vec<_> = mounts.iter().map(|mount| Mount::describe(mount).to_string()).collect();
        Self::new(words.iter().map(String::as_bytes), MAX_MOUNTS)
    }

    /// Each word takes one byte of the `room` beyond its own, as it does in a command line.
    pub(super) fn new<'a>(words: impl Iterator<Item = &'a [u8]>, mut room: usize) -> Self {
        let mut list = Vec::new();
        for word in words {
            let is_cut = word.len() >= room;
            list.push(Text::spell(&word[..word.len().min(room)], is_cut));
            if is_cut {
                break;
            }
            room -= word.len() + 1;
        }
        Self(list)
    }
}
