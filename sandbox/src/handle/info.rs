//! What `ls`, `inspect` and `logs` tell of a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::Sandbox;
use crate::base::{one_line, printable};
use crate::supervisor::wire::Status;
use crate::types::{GrantsInfo, Jail, Mount, Usage, optional_milliseconds};

/// A named sandbox at one moment. As JSON, this is what `cinderbox inspect` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Also the guest's host name.
    pub name: String,
    /// Whether it runs.
    pub state: SandboxState,
    /// Why it is dead.
    pub reason: Option<String>,
    /// The name of the host that runs it.
    pub host: String,
    /// The name of the image that its guest booted from.
    pub image: String,
    /// The images that it has mounted, by the names that they had then.
    pub mounts: Vec<Mount>,
    /// The snapshot that it was restored from.
    pub snapshot: Option<String>,
    /// The sandbox that it was forked from.
    pub parent: Option<String>,
    /// How many vCPUs it has.
    pub cpus: u8,
    /// Such as `x86-64-v3`.
    pub cpu_baseline: Option<String>,
    /// The size of the guest's memory.
    pub memory_bytes: u64,
    /// The size of its scratch disk.
    pub disk_bytes: u64,
    /// Its limit on processes and threads.
    pub pids: Option<u32>,
    /// Its limit on the host's CPU time.
    #[serde(rename = "cpu_time_ms", serialize_with = "optional_milliseconds")]
    pub cpu_time: Option<Duration>,
    /// The layers of its monitor's jail that are in force.
    pub jail: Option<Jail>,
    /// What it may reach.
    pub grants: GrantsInfo,
    /// Seconds since 1970.
    pub created_at: u64,
    /// When its time to live runs out, in seconds since 1970.
    pub expires_at: Option<u64>,
    /// Its [labels](crate::Settings::labels).
    pub labels: BTreeMap<String, String>,
    /// How long it may be idle before it stops.
    #[serde(rename = "idle_stop_ms", serialize_with = "optional_milliseconds")]
    pub idle_stop: Option<Duration>,
    /// Present while it runs, or has stopped for being idle.
    pub supervisor_pid: Option<u32>,
    /// Present while it runs.
    pub monitor_pid: Option<u32>,
    /// What it has used over all its starts, as the host measures it.
    pub usage: Option<Usage>,
    /// How long its processes stood still for its latest save or fork.
    #[serde(rename = "last_pause_ms", serialize_with = "optional_milliseconds")]
    pub last_pause: Option<Duration>,
}

/// Whether a named sandbox runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SandboxState {
    /// It takes commands.
    Running,
    /// Its guest, its monitor or its supervisor has ended. Only its logs and its disk are left.
    Dead,
    /// It belongs to another host that shares the store, and only that one can tell.
    Elsewhere,
    /// It is saved in the store, and can be started again.
    Stopped,
}

/// Safe to print. The console and the monitor have at least their last 64 KiB.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Logs {
    /// The guest's serial console.
    pub console: String,
    /// The monitor's warnings, and why it ended.
    pub monitor: String,
    /// What was denied or could not be reached: the last 256 lines that differ.
    pub network: String,
}

impl Sandbox {
    /// Asks its supervisor how it is. If there is no answer, this tells what that last recorded.
    pub fn info(&self) -> SandboxInfo {
        let (record, (state, status)) = (&self.record, self.look());
        let reason = || status.ending.map_or_else(|| self.remote.silent_death().into(), |ending| ending.summary());
        let running = state == SandboxState::Running;
        SandboxInfo {
            name: self.name().into(),
            state,
            reason: (state == SandboxState::Dead).then(reason),
            host: printable(self.remote.host().name.as_bytes()),
            image: one_line(&record.image.name),
            mounts: record.mounts.iter().flatten().map(Mount::describe).collect(),
            snapshot: record.snapshot.clone(),
            parent: record.parent.clone(),
            cpus: record.shape.cpus,
            cpu_baseline: record.cpu_baseline.map(|level| level.to_string()),
            memory_bytes: record.shape.memory,
            disk_bytes: record.shape.disk,
            pids: record.terms.limits.pids,
            cpu_time: record.terms.limits.cpu_time,
            jail: status.jail.map(Jail::from),
            grants: status.grants.unwrap_or_default(),
            created_at: record.created_at,
            expires_at: status.expires_at,
            labels: self.labels(),
            idle_stop: record.terms.idle_stop,
            supervisor_pid: (running || state == SandboxState::Stopped && self.is_running())
                .then_some(status.supervisor_pid),
            monitor_pid: running.then_some(status.monitor_pid),
            usage: status.usage.map(|(cpu, peak_memory_bytes)| Usage { cpu, peak_memory_bytes }),
            last_pause: status.last_pause,
        }
    }

    /// Its [labels](crate::Settings::labels). Unlike [`info`](Self::info), this asks no other process.
    pub fn labels(&self) -> BTreeMap<String, String> {
        self.record.terms.labels.clone().unwrap_or_default()
    }

    /// Whether it was started with [`Options::sudo`](crate::Options::sudo).
    #[doc(hidden)]
    pub fn has_sudo(&self) -> bool {
        self.record.terms.limits.sudo == Some(true)
    }

    pub(super) fn look(&self) -> (SandboxState, Status) {
        let (record, status) = (&self.record, self.remote.status());
        if let Some(stopped) = self.remote.stopped() {
            let (used, grants) = (stopped.used, Some(GrantsInfo::from(&stopped.grants(record))));
            let (usage, network) = (Some((used.host.cpu, used.host.peak_memory_bytes)), Some(used.network));
            let expires_at = stopped.removal_time().map(|time| time.as_secs());
            return (
                SandboxState::Stopped,
                Status { usage, network, grants, expires_at, ending: None, memory: None, ..status },
            );
        }
        let state = match status.ending {
            _ if !self.remote.is_on_this_host() => SandboxState::Elsewhere,
            None if self.is_running() => SandboxState::Running,
            _ => SandboxState::Dead,
        };
        let expires_at =
            status.expires_at.or(record.terms.ttl.map(|ttl| record.created_at.saturating_add(ttl.as_secs())));
        (state, Status { expires_at, ..status })
    }

    /// The ends of its logs, which a dead sandbox keeps until it is removed.
    pub fn logs(&self) -> Logs {
        let (_, status) = self.look();
        let ending = status.ending.map(|ending| format!("ended: {}\n", ending.summary()));
        Logs {
            console: status.console,
            monitor: status.log + &ending.unwrap_or_default(),
            network: status.denials.unwrap_or_default(),
        }
    }
}
