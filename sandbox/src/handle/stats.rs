//! What a named sandbox uses, as the host measures it. The guest has no say in any of it.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use cinderbox_protocol::GuestUsage;
use serde::Serialize;

use super::{Sandbox, SandboxState};
use crate::agent;
use crate::base::Result;
use crate::store::entries;
use crate::types::milliseconds;
use crate::vm::usage;

/// As JSON, this is one entry of `cinderbox stats --json`. CPU time and traffic add up over stops and starts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The sandbox's name.
    pub name: String,
    /// Whether it runs.
    pub state: SandboxState,
    /// The CPU time of its vCPUs and devices so far.
    #[serde(rename = "cpu_ms", serialize_with = "milliseconds")]
    pub cpu: Duration,
    /// Its monitor's resident memory now, with the pages that it shares with other sandboxes.
    pub memory_bytes: u64,
    /// The part of that which it has alone.
    pub private_memory_bytes: u64,
    /// The size of the guest's memory.
    pub memory_limit_bytes: u64,
    /// The room in the store that removing it would free.
    pub disk_bytes: u64,
    /// What its network connections have carried out of the guest so far.
    pub sent_bytes: u64,
    /// What they have carried into it.
    pub received_bytes: u64,
}

impl Sandbox {
    /// What it uses by the guest's own word. Nothing, if its agent is too old to tell.
    #[doc(hidden)]
    pub fn guest_usage(&self) -> Result<Option<GuestUsage>> {
        agent::usage::ask(&self.remote.for_calls())
    }

    /// It wakes neither the guest nor a sandbox that has stopped for being idle.
    pub fn stats(&self) -> Stats {
        let (state, status) = self.look();
        // A supervisor of the first release does not tell.
        let measure = || usage::memory(status.monitor_pid).ok().flatten().map(|it| (it.resident, it.private));
        let memory = (state == SandboxState::Running).then(|| status.memory.or_else(measure));
        let (memory_bytes, private_memory_bytes) = memory.flatten().unwrap_or_default();
        let files =
            entries(self.folder()).unwrap_or_default().into_iter().filter_map(|path| path.symlink_metadata().ok());
        let network = status.network.unwrap_or_default();
        Stats {
            name: self.name().into(),
            state,
            cpu: status.usage.map(|(cpu, _)| cpu).unwrap_or_default(),
            memory_bytes,
            private_memory_bytes,
            memory_limit_bytes: self.record.shape.memory,
            disk_bytes: files.filter(|file| file.nlink() == 1).map(|file| file.blocks() * 512).sum(),
            sent_bytes: network.sent,
            received_bytes: network.received,
        }
    }
}
