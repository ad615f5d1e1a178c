//! What a sandbox's supervisor is asked, and what it records.
//!
//! A supervisor outlives an upgrade, so add optional fields and new variants here, and never renumber.

use std::collections::BTreeMap;
use std::time::Duration;

use cinderbox_protocol::Bytes;
use cinderbox_snapshot::{CpuBaseline, Guest, Image, Mount, Shape};
use cinderbox_vmm::jail::Layers;
use minicbor::{Decode, Encode};

use crate::agent::Notice;
use crate::audit::{Audit, Event, Invocation, Log, Reason, Text};
use crate::base::{Error, Result, now, path_from_bytes};
use crate::network::Totals;
use crate::store::Store;
use crate::types::{Applied, Grants, GrantsInfo, Limits, NetworkDenial, Port, Rule, Secret, Update, Usage};
use crate::workspace::{GitEnvironment, Workspace};

/// The name under which a program that has this library becomes a supervisor.
pub const PROGRAM_NAME: &str = "cinderbox-supervisor";

/// The `record` file: what a sandbox is. It changes only as a stopped sandbox starts.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Record {
    #[n(0)]
    pub host: HostId,
    /// Seconds since 1970.
    #[n(1)]
    pub created_at: u64,
    #[n(2)]
    pub shape: Shape,
    #[n(3)]
    pub image: Image,
    /// The snapshot that it was restored from.
    #[n(4)]
    pub snapshot: Option<String>,
    /// The sandbox that it was forked from.
    #[n(5)]
    pub parent: Option<String>,
    #[n(6)]
    pub terms: Terms,
    /// Tells it from an earlier or later sandbox of the same name.
    #[n(7)]
    pub id: u64,
    #[n(8)]
    pub cpu_baseline: Option<CpuBaseline>,
    /// Its snapshot's, and then its own. Its folder has a link to each one's image.
    #[n(9)]
    pub mounts: Option<Vec<Mount>>,
}

/// What a sandbox's forks inherit, and its snapshots do not.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Terms {
    #[n(0)]
    pub env: Vec<(Bytes, Bytes)>,
    #[n(1)]
    pub workdir: Option<Bytes>,
    #[n(2)]
    pub user: Option<String>,
    #[n(3)]
    pub ttl: Option<Duration>,
    #[n(4)]
    pub limits: Limits,
    /// The absolute path of the audit log.
    #[n(5)]
    pub audit: Option<Bytes>,
    #[n(8)]
    pub timeout: Option<Duration>,
    /// The absolute path of the workspace.
    #[n(7)]
    pub workspace: Option<Bytes>,
    #[n(9)]
    pub save_if_abandoned: Option<bool>,
    #[n(10)]
    pub update_workspace: Option<bool>,
    #[n(11)]
    pub labels: Option<BTreeMap<String, String>>,
    #[n(12)]
    pub idle_stop: Option<Duration>,
}

/// The `stopped` file: what a start needs besides the record and the state. While it is there, that state is the latest.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Stopped {
    /// Its supervisor has stayed, unless the host has restarted.
    #[n(0)]
    pub is_idle: bool,
    #[n(1)]
    pub expiry: Expiry,
    #[n(2)]
    pub used: Used,
    #[n(3)]
    pub allow: Vec<Rule>,
    /// Without their values.
    #[n(4)]
    pub secrets: Vec<Secret>,
    #[n(5)]
    pub ports: Vec<Port>,
    #[n(6)]
    pub audit_id: Option<String>,
    /// Each command that has a time limit, with what is left of that.
    #[n(7)]
    pub time_limits: Vec<(u64, Duration)>,
}

/// When a sandbox's time runs out, and what happens then.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Expiry {
    /// Since 1970.
    #[n(0)]
    pub at: Option<Duration>,
    /// The snapshot to leave behind.
    #[n(1)]
    pub save_as: Option<String>,
    /// It is stopped and not removed, and each start gives it this long again.
    #[n(2)]
    pub stop_after: Option<Duration>,
}

/// What adds up over a sandbox's stops and starts.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Used {
    #[n(0)]
    pub host: Usage,
    #[n(1)]
    pub network: Totals,
    /// Those in its audit log.
    #[n(2)]
    pub commands: u64,
}

/// Tells the hosts that share a store apart.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct HostId {
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub machine_id: String,
    #[n(2)]
    pub boot_id: String,
}

/// The first message to a new supervisor. With `/dev/kvm`, the staging lock and, for a boot, the kernel.
#[derive(Debug, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub store: Bytes,
    /// The sandbox's folder, which gets its name once the guest is ready. Without `boot` it holds a snapshot.
    #[n(1)]
    pub staging: Bytes,
    #[n(2)]
    pub name: String,
    #[n(3)]
    pub boot: Option<Guest>,
    #[n(4)]
    pub console: bool,
    /// What the audit log calls the sandbox.
    #[n(5)]
    pub audit_id: Option<String>,
    /// They hold the secrets' values, so they are no part of the record.
    #[n(6)]
    pub grants: Grants,
    /// The sandbox ends when the connection that brought this plan does.
    #[n(16)]
    pub transient: bool,
    /// The creator's. If it is there, the answer is `Started`.
    #[n(17)]
    pub git: Option<GitEnvironment>,
    /// The record of a stopped sandbox, as it is from now on. `staging` is then its folder, and no lock comes with it.
    #[n(18)]
    pub resume: Option<Record>,
    /// A command waits for the guest.
    #[n(19)]
    pub has_work: Option<bool>,
}

/// The first message on a connection to a supervisor.
#[derive(Debug, Encode, Decode)]
pub enum Request {
    /// The rest of this connection goes to the agent. There is no answer.
    #[n(0)]
    Connect,
    /// Saves the guest into an empty folder. With the folder's staging lock.
    #[n(1)]
    Save {
        #[n(0)]
        folder: Bytes,
        /// Take longer, for a shorter pause. The first release ignores it.
        #[n(1)]
        copy_ahead: Option<bool>,
    },
    #[n(2)]
    Status,
    /// Waits a moment for the sandbox to end, and then answers like `Status`.
    #[n(3)]
    Explain,
    #[n(4)]
    End(#[n(0)] Error),
    /// Logs a command that is about to start. After the answer comes its `Outcome`, which is answered too.
    #[n(5)]
    Command(#[n(0)] Invocation),
    #[n(6)]
    Notes(#[n(0)] Vec<Note>),
    /// Replaces the time to live.
    #[n(16)]
    Expire {
        #[n(0)]
        ttl: Duration,
        #[n(1)]
        save_as: Option<String>,
    },
    /// Gives the guest the time and fresh randomness again.
    #[n(17)]
    Wake,
    /// Kills a command and its descendants `after` a time, unless a byte comes first. If the guest does not confirm,
    /// it ends the sandbox.
    #[n(7)]
    Kill {
        #[n(0)]
        id: u64,
        #[n(1)]
        after: Duration,
    },
    /// The grants as they are now, for a fork.
    #[n(32)]
    Grants,
    /// Replaces the allow rules.
    #[n(33)]
    Allow(#[n(0)] Vec<Rule>),
    /// The words for a denial that the agent has mentioned.
    #[n(34)]
    Notice(#[n(0)] u64),
    /// The denials from this time on, which is since 1970.
    #[n(35)]
    Denials(#[n(0)] Duration),
    /// Saves the guest in the sandbox's folder. The supervisor exits after its answer.
    #[n(48)]
    Stop,
    /// Starts the guest if it has stopped for being idle.
    #[n(49)]
    Start,
    #[n(50)]
    Update(#[n(0)] Update),
    /// Replaces the time to live with a time after which the sandbox stops.
    #[n(51)]
    StopAfter(#[n(0)] Duration),
}

/// Something for the audit log that was done to a sandbox.
#[derive(Debug, Encode, Decode)]
pub enum Note {
    /// With the snapshot's name.
    #[n(0)]
    Saved(#[n(0)] Text),
    /// With the new sandbox's name.
    #[n(1)]
    Forked(#[n(0)] Text),
    #[n(2)]
    Failed(#[n(0)] Text),
    #[n(48)]
    Applied(#[n(0)] Applied),
}

#[derive(Debug, Encode, Decode)]
pub enum Answer {
    #[n(0)]
    Done,
    #[n(1)]
    Failed(#[n(0)] Error),
    #[n(2)]
    Status(#[n(0)] Box<Status>),
    #[n(32)]
    Grants(#[n(0)] Box<Grants>),
    #[n(33)]
    Notice(#[n(0)] Option<Notice>),
    #[n(34)]
    Denials(#[n(0)] Vec<NetworkDenial>),
    /// Answers a plan, with warnings for the user.
    #[n(35)]
    Started(#[n(0)] Vec<String>),
}

/// Also the `status` file, which keeps the latest for when the supervisor is gone.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Status {
    #[n(0)]
    pub supervisor_pid: u32,
    #[n(1)]
    pub monitor_pid: u32,
    #[n(2)]
    pub console: String,
    #[n(3)]
    pub log: String,
    #[n(4)]
    pub usage: Option<(Duration, u64)>,
    #[n(5)]
    pub last_pause: Option<Duration>,
    #[n(6)]
    pub ending: Option<Error>,
    /// Seconds since 1970.
    #[n(16)]
    pub expires_at: Option<u64>,
    #[n(7)]
    pub jail: Option<Layers>,
    #[n(8)]
    pub grants: Option<GrantsInfo>,
    #[n(9)]
    pub denials: Option<String>,
    /// How long ago a save last kept the guest from answering. Zero while one does.
    #[n(17)]
    pub paused_ago: Option<Duration>,
    /// Why a connection did not reach the guest a moment ago.
    #[n(18)]
    pub connect_failure: Option<Error>,
    #[n(19)]
    pub network: Option<Totals>,
    /// The monitor's resident bytes, and the private ones among them.
    #[n(20)]
    pub memory: Option<(u64, u64)>,
}

impl From<Result<()>> for Answer {
    fn from(result: Result<()>) -> Self {
        result.map_or_else(Self::Failed, |()| Self::Done)
    }
}

impl From<Note> for Event {
    fn from(note: Note) -> Self {
        match note {
            Note::Saved(snapshot) => Self::Save { snapshot },
            Note::Forked(child) => Self::Fork { child },
            Note::Applied(applied) => Self::Apply(applied),
            Note::Failed(message) => Self::Failure { message },
        }
    }
}

impl Expiry {
    pub fn after(ttl: Option<Duration>, save_as: Option<String>) -> Self {
        Self { at: ttl.and_then(|ttl| now().checked_add(ttl)), save_as, stop_after: None }
    }

    pub fn stopping_after(time: Duration) -> Self {
        Self { stop_after: Some(time), ..Self::after(Some(time), None) }
    }

    /// The same end at another time.
    pub fn moved(&self, ttl: Duration) -> Self {
        if self.stop_after.is_some() { Self::stopping_after(ttl) } else { Self::after(Some(ttl), self.save_as.clone()) }
    }

    pub fn left(&self) -> Duration {
        self.at.map_or(Duration::MAX, |at| at.saturating_sub(now()))
    }
}

impl Stopped {
    /// A time after which it stops means nothing once it has.
    pub fn removal_time(&self) -> Option<Duration> {
        self.expiry.at.filter(|_| self.expiry.stop_after.is_none())
    }

    /// Its secrets have no values.
    pub fn grants(&self, record: &Record) -> Grants {
        let workspace = record.terms.workspace.as_ref().map(|path| String::from_utf8_lossy(path).into_owned().into());
        let Self { allow, secrets, ports, .. } = self.clone();
        Grants { allow, secrets, ports, workspace, proxy_settings: None }
    }
}

impl Record {
    pub fn workspace(&self, store: &Store) -> Option<Workspace> {
        let root = path_from_bytes(self.terms.workspace.as_ref()?);
        let own = self.terms.env.iter().rfind(|(name, _)| **name == b"PATH").map(|(_, path)| path.as_slice());
        Some(Workspace::new(store, root, self.shape.disk).with_search_path(own, &self.image))
    }

    /// The audit log of a sandbox that has no guest.
    pub fn open_log(&self, name: &str, id: Option<String>) -> Result<Option<Log>> {
        self.terms.audit.as_ref().map(|file| Log::open(path_from_bytes(file), id, Some(name))).transpose()
    }

    /// For a sandbox that ends while it is stopped.
    pub fn log_end(&self, name: &str, id: Option<String>, reason: Reason) {
        if let Ok(Some(log)) = self.open_log(name, id) {
            Audit::new(log).end(reason, None, true);
        }
    }

    /// Stands for a record that is empty or damaged, as after a loss of power.
    pub fn lost() -> Self {
        Self {
            host: HostId::of_this_host(),
            created_at: 0,
            shape: Shape { cpus: 0, memory: 0, disk: 0 },
            image: Image::default(),
            snapshot: None,
            parent: None,
            terms: Terms::default(),
            id: 0,
            cpu_baseline: None,
            mounts: None,
        }
    }

    pub fn is_lost(&self) -> bool {
        self.shape.cpus == 0
    }
}

impl HostId {
    pub fn of_this_host() -> Self {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { name, machine_id: read("/etc/machine-id"), boot_id: read("/proc/sys/kernel/random/boot_id") }
    }

    /// Whether this host has started again since it ran the sandbox.
    pub fn has_restarted(&self) -> bool {
        Self::of_this_host().boot_id != self.boot_id
    }

    /// Whether this host can tell if a sandbox of that one lives: they share a kernel, as containers do, or it
    /// is the same host after a reboot.
    pub fn is_this_host(&self) -> bool {
        let here = Self::of_this_host();
        !here.boot_id.is_empty() && here.boot_id == self.boot_id
            || (&here.name, &here.machine_id) == (&self.name, &self.machine_id)
    }
}
