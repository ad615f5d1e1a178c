//! How a sandbox starts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_snapshot::{CpuBaseline, Manifest, Shape};
use minicbor::{Decode, Encode};

use super::{Command, Grants, Mount, Transfer};
use crate::base::{Error, Result, format_size};

pub(crate) const DEFAULT_IMAGE: &str = "default";

/// What a sandbox starts from, and how large it is. Begin with `Options::default()` and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The image to start from; `default` if unset. One that the store lacks is pulled from its registry.
    pub image: Option<String>,
    /// Refuse an image that the store lacks, and contact no registry.
    pub no_pull: bool,
    /// The snapshot to start from instead. It fixes the machine: `cpus`, `cpu_baseline`, `memory` and `disk` must be
    /// unset or equal.
    pub snapshot: Option<String>,
    /// Boot the guest instead of restoring its template.
    pub cold: bool,
    /// Have [`Store::run`](crate::Store::run) neither learn which pages its command touches, nor use what earlier
    /// runs have taught. No run can then affect how long another takes to start.
    pub no_learning: bool,
    /// An uncompressed Linux kernel to use in place of the store's.
    pub kernel: Option<PathBuf>,
    /// 1 to 32 vCPUs; 1 if unset.
    pub cpus: Option<u8>,
    /// Show the guest only this level's CPU features, so that its snapshots move between unlike hosts of one vendor.
    pub cpu_baseline: Option<CpuBaseline>,
    /// Bytes of memory, rounded up to a MiB; 512 MiB if unset.
    pub memory: Option<u64>,
    /// Bytes of scratch disk, rounded up to a MiB; 4 GiB if unset.
    pub disk: Option<u64>,
    /// How many processes and threads the commands may have together. The guest's kernel enforces this.
    pub pids: Option<u32>,
    /// End the sandbox when its vCPUs and devices have used this much of the host's CPU time.
    pub cpu_time: Option<Duration>,
    /// What the sandbox may reach; nothing if unset.
    pub grants: Grants,
    /// Let the account `user` use sudo without a password. No snapshot or image keeps this right.
    #[doc(hidden)]
    pub sudo: bool,
    /// Refuse to start unless the host allows every layer of the monitor's jail.
    pub strict_jail: bool,
    /// Append the sandbox's audit log to this file, as JSON Lines. Forks inherit it.
    pub audit: Option<PathBuf>,
    /// Have [`Store::run`](crate::Store::run) apply the workspace's changes if its command succeeds, and save them
    /// if they are not applied. See [`Report::apply`](crate::Report::apply).
    pub apply: bool,
    /// Bring the workspace that the snapshot has up to date, and keep what is ignored in it, instead of replacing it.
    pub update_workspace: bool,
    /// Stored images to attach read-only. With those that the snapshot has, there may be eight.
    pub mounts: Vec<Mount>,
    /// What [`Store::run`](crate::Store::run) copies into the guest before its command.
    pub inputs: Vec<Transfer>,
    /// What it copies out afterwards, however the command has ended.
    pub outputs: Vec<Transfer>,
    /// How long the guest may take to answer before it counts as hung; 30 s if unset.
    pub start_timeout: Option<Duration>,
    /// Copy the guest's console to this process's standard error. A guest that boots also logs all that it does.
    pub console: bool,
    /// Give the report of [`Store::run`](crate::Store::run) a [`Trace`](crate::Trace).
    pub trace: bool,
    /// Start from a template in which the code interpreter is loaded, for this command's user and folder.
    #[doc(hidden)]
    pub interpreter: Option<Command>,
    pub(super) progress: Listener,
    pub(super) warnings: Listener,
}

/// What [`Store::create`](crate::Store::create) needs beyond the machine's [`Options`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Also the guest's host name; random if unset.
    pub name: Option<String>,
    /// Remove the sandbox this long after it was created.
    pub ttl: Option<Duration>,
    /// Variables for every command.
    pub env: Vec<(OsString, OsString)>,
    /// The working folder of commands that name none.
    pub workdir: Option<PathBuf>,
    /// The user of commands that name none.
    pub user: Option<String>,
    /// The time limit of commands that have none.
    pub timeout: Option<Duration>,
    /// Remove the sandbox when its handle and all clones of that are gone, even if this process is killed.
    /// Forks do not inherit this.
    pub transient: bool,
    /// If a transient sandbox loses its last handle before it is removed, first save its workspace's changes and
    /// commits, as [`Sandbox::conclude_workspace`](crate::Sandbox::conclude_workspace) does.
    pub save_if_abandoned: bool,
    /// Up to 64 notes by which to find it. A key has up to 256 bytes and no `=`, and a value up to 4 KiB. Forks inherit
    /// them.
    pub labels: BTreeMap<String, String>,
    /// Stop the sandbox when it has had no command, job, copy or connection for this long. Any of them starts it again.
    pub idle_stop: Option<Duration>,
}

/// Which changes [`Sandbox::apply_with`](crate::Sandbox::apply_with) takes, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// Merge a text file that changed on both sides, unless the changes overlap.
    pub merge: bool,
    /// Only these files and folders, from the workspace's top; all if empty.
    pub paths: Vec<PathBuf>,
}

/// The options that hold for a sandbox's whole life, and for its forks. A sandbox's record stores them.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub(crate) struct Limits {
    /// How long the guest may take to answer.
    #[n(0)]
    pub timeout: Duration,
    #[n(1)]
    pub pids: Option<u32>,
    #[n(2)]
    pub cpu_time: Option<Duration>,
    #[n(3)]
    pub strict_jail: bool,
    /// How long the guest's writes wait for room on the host's disk before the sandbox ends.
    #[n(4)]
    pub wait_for_space: Duration,
    /// Whether `user` may use sudo.
    #[n(5)]
    pub sudo: Option<bool>,
    /// The part of `cpu_time` that was used before the sandbox was last stopped.
    #[cbor(skip)]
    pub cpu_spent: Duration,
}

/// What the caller wants to see of one launch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Diagnostics {
    pub console: bool,
    pub trace: bool,
}

#[derive(Clone, Default)]
pub(super) struct Listener(Option<Arc<Callback>>);
type Callback = dyn Fn(&str) + Send + Sync;

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listener")
    }
}

impl Settings {
    pub(crate) fn check_labels(&self) -> Result<()> {
        let is_bad = |(key, value): &(&String, &String)| {
            let has_control = key.contains(char::is_control) || value.contains(char::is_control);
            !(1..=256).contains(&key.len()) || key.contains('=') || value.len() > 4096 || has_control
        };
        if let Some((key, _)) = self.labels.iter().find(is_bad) {
            let remedy = "give a key of 1 to 256 bytes without `=`, a value of up to 4 KiB, and no control characters";
            return Err(Error::invalid(format!("the label {:.100} is not valid", format!("{key:?}")), remedy));
        }
        match self.labels.len() {
            count @ 65.. => Err(Error::invalid(format!("a sandbox cannot have {count} labels"), "give at most 64")),
            _ => Ok(()),
        }
    }
}

impl Options {
    /// Tells `listener` of each slow step before the start, such as building a template.
    pub fn on_progress(&mut self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.progress = Listener(Some(Arc::new(listener)));
    }

    /// Tells `listener` what its user should know of a start, such as that git will not work in the workspace. Each is
    /// one line that is safe to print.
    pub fn on_warning(&mut self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.warnings = Listener(Some(Arc::new(listener)));
    }

    pub(crate) fn warn(&self, warnings: &[String]) {
        if let Some(listener) = &self.warnings.0 {
            warnings.iter().for_each(|warning| listener(warning));
        }
    }

    pub(crate) fn progress(&self, step: &str) {
        if let Some(listener) = &self.progress.0 {
            listener(step);
        }
    }

    pub(crate) fn image_name(&self) -> &str {
        self.image.as_deref().unwrap_or(DEFAULT_IMAGE)
    }

    pub(crate) fn limits(&self) -> Limits {
        let timeout = self.start_timeout.unwrap_or(Duration::from_secs(30));
        let Self { pids, cpu_time, strict_jail, .. } = *self;
        Limits { timeout, pids, cpu_time, strict_jail, sudo: self.sudo.then_some(true), ..Limits::default() }
    }

    /// Refuses what would change the machine of the snapshot `name`.
    pub(crate) fn check_fits(&self, name: &str, manifest: &Manifest) -> Result<()> {
        let (shape, baseline) = (manifest.shape, manifest.guest.cpu_baseline);
        let differs = |wanted: Option<u64>, size: u64| {
            wanted.is_some_and(|bytes| bytes.div_ceil(Shape::UNIT) != size / Shape::UNIT)
        };
        let conflicts = [
            (self.image.is_some(), "--image"),
            (self.kernel.is_some(), "--kernel"),
            (self.cold, "--cold"),
            (self.cpus.is_some_and(|cpus| cpus != shape.cpus), "--cpus"),
            (self.cpu_baseline.is_some() && self.cpu_baseline != baseline, "--cpu-baseline"),
            (differs(self.memory, shape.memory), "--memory"),
            (differs(self.disk, shape.disk), "--disk"),
        ];
        let Some((_, option)) = conflicts.iter().find(|(conflict, _)| *conflict) else { return Ok(()) };
        let (cpus, memory, disk) = (shape.cpus, format_size(shape.memory), format_size(shape.disk));
        let baseline = baseline.map(|level| format!(" --cpu-baseline {level}")).unwrap_or_default();
        let message =
            format!("the snapshot {name} fixes its machine (--cpus {cpus} --memory {memory} --disk {disk}{baseline})");
        Err(Error::invalid(message, format!("leave out {option}, or start without --from")))
    }

    pub(crate) fn shape(&self) -> Result<Shape> {
        let cpus = self.cpus.unwrap_or(1);
        if !Shape::CPUS.contains(&cpus) {
            let remedy = format!("give --cpus from {} to {}", Shape::CPUS.start(), Shape::CPUS.end());
            return Err(Error::invalid(format!("a guest cannot have {cpus} vCPUs"), remedy));
        }
        let memory = size("memory", self.memory.unwrap_or(512 << 20), Shape::MEMORY)?;
        Ok(Shape { cpus, memory, disk: size("disk", self.disk.unwrap_or(4 << 30), Shape::DISK)? })
    }
}

fn size(name: &str, bytes: u64, range: RangeInclusive<u64>) -> Result<u64> {
    if range.contains(&bytes) {
        return Ok(bytes.next_multiple_of(Shape::UNIT));
    }
    let [given, least, most] = [bytes, *range.start(), *range.end()].map(format_size);
    let problem = if bytes < *range.start() { "too little" } else { "too much" };
    Err(Error::invalid(
        format!("{given} is {problem} {name} for a guest"),
        format!("give --{name} from {least} to {most}"),
    ))
}
