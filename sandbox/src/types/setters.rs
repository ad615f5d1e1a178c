//! Chainable setters, for those who would rather not assign to the fields.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cinderbox_snapshot::CpuBaseline;

use super::{Command, Mount, Options, Port, Rule, Secret, Settings, TerminalSize};

impl Options {
    /// Sets [`image`](field@Self::image).
    #[must_use]
    pub fn image(self, name: impl Into<String>) -> Self {
        Self { image: Some(name.into()), ..self }
    }

    /// Sets [`no_pull`](field@Self::no_pull).
    #[must_use]
    pub fn no_pull(self, no_pull: bool) -> Self {
        Self { no_pull, ..self }
    }

    /// Sets [`snapshot`](field@Self::snapshot).
    #[must_use]
    pub fn snapshot(self, name: impl Into<String>) -> Self {
        Self { snapshot: Some(name.into()), ..self }
    }

    /// Sets [`cold`](field@Self::cold).
    #[must_use]
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// Adds to [`mounts`](field@Self::mounts).
    #[must_use]
    pub fn mount(mut self, image: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.mounts.push(Mount { image: image.into(), path: path.into() });
        self
    }

    /// Sets [`no_learning`](field@Self::no_learning).
    #[must_use]
    pub fn no_learning(self, no_learning: bool) -> Self {
        Self { no_learning, ..self }
    }

    /// Sets [`kernel`](field@Self::kernel).
    #[must_use]
    pub fn kernel(self, path: impl Into<PathBuf>) -> Self {
        Self { kernel: Some(path.into()), ..self }
    }

    /// Sets [`cpus`](field@Self::cpus).
    #[must_use]
    pub fn cpus(self, count: u8) -> Self {
        Self { cpus: Some(count), ..self }
    }

    /// Sets [`cpu_baseline`](field@Self::cpu_baseline).
    #[must_use]
    pub fn cpu_baseline(self, level: CpuBaseline) -> Self {
        Self { cpu_baseline: Some(level), ..self }
    }

    /// Sets [`memory`](field@Self::memory).
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Sets [`disk`](field@Self::disk).
    #[must_use]
    pub fn disk(self, bytes: u64) -> Self {
        Self { disk: Some(bytes), ..self }
    }

    /// Sets [`pids`](field@Self::pids).
    #[must_use]
    pub fn pids(self, count: u32) -> Self {
        Self { pids: Some(count), ..self }
    }

    /// Sets [`cpu_time`](field@Self::cpu_time).
    #[must_use]
    pub fn cpu_time(self, limit: Duration) -> Self {
        Self { cpu_time: Some(limit), ..self }
    }

    /// Lets the guest connect to the hosts of `rule` too.
    #[must_use]
    pub fn allow(mut self, rule: Rule) -> Self {
        self.grants.allow.push(rule);
        self
    }

    /// Grants one more secret.
    #[must_use]
    pub fn secret(mut self, secret: Secret) -> Self {
        self.grants.secrets.push(secret);
        self
    }

    /// Publishes one more port.
    #[must_use]
    pub fn publish(mut self, port: Port) -> Self {
        self.grants.ports.push(port);
        self
    }

    /// Starts in a copy of `folder`.
    #[must_use]
    pub fn workspace(mut self, folder: impl Into<PathBuf>) -> Self {
        self.grants.workspace = Some(folder.into());
        self
    }

    /// Sets [`strict_jail`](field@Self::strict_jail).
    #[must_use]
    pub fn strict_jail(self, strict_jail: bool) -> Self {
        Self { strict_jail, ..self }
    }

    /// Sets [`audit`](field@Self::audit).
    #[must_use]
    pub fn audit(self, path: impl Into<PathBuf>) -> Self {
        Self { audit: Some(path.into()), ..self }
    }

    /// Sets [`apply`](field@Self::apply).
    #[must_use]
    pub fn apply(self, apply: bool) -> Self {
        Self { apply, ..self }
    }

    /// Sets [`start_timeout`](field@Self::start_timeout).
    #[must_use]
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: Some(timeout), ..self }
    }

    /// Sets [`console`](field@Self::console).
    #[must_use]
    pub fn console(self, console: bool) -> Self {
        Self { console, ..self }
    }

    /// Sets [`trace`](field@Self::trace).
    #[must_use]
    pub fn trace(self, trace: bool) -> Self {
        Self { trace, ..self }
    }
}

impl Command {
    /// Adds an argument.
    #[must_use]
    pub fn arg(mut self, argument: impl Into<OsString>) -> Self {
        self.argv.push(argument.into());
        self
    }

    /// Adds a variable.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Sets [`workdir`](field@Self::workdir).
    #[must_use]
    pub fn workdir(self, path: impl Into<PathBuf>) -> Self {
        Self { workdir: Some(path.into()), ..self }
    }

    /// Sets [`user`](field@Self::user).
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Sets [`stdin`](field@Self::stdin).
    #[must_use]
    pub fn stdin(self, stdin: bool) -> Self {
        Self { stdin, ..self }
    }

    /// Sets [`terminal`](field@Self::terminal).
    #[must_use]
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self { terminal: Some(size), ..self }
    }

    /// Sets [`timeout`](field@Self::timeout).
    #[must_use]
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }
}

impl Settings {
    /// Sets [`name`](field@Self::name).
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets [`ttl`](field@Self::ttl).
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Adds a variable.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Sets [`workdir`](field@Self::workdir).
    #[must_use]
    pub fn workdir(self, path: impl Into<PathBuf>) -> Self {
        Self { workdir: Some(path.into()), ..self }
    }

    /// Sets [`user`](field@Self::user).
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Sets [`timeout`](field@Self::timeout).
    #[must_use]
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Sets [`transient`](field@Self::transient).
    #[must_use]
    pub fn transient(self, transient: bool) -> Self {
        Self { transient, ..self }
    }

    /// Sets [`save_if_abandoned`](field@Self::save_if_abandoned).
    #[must_use]
    pub fn save_if_abandoned(self, save_if_abandoned: bool) -> Self {
        Self { save_if_abandoned, ..self }
    }
}
