//! A named sandbox of ours, for the rows that need one to work on.

use std::ops::Deref;
use std::time::Duration;

use cinderbox_sandbox::{Options, Result, Sandbox, Settings};

use crate::preparation::Step;
use crate::session::Session;
use crate::workload::MEMORY_MIB;

/// Ends the sandboxes of a benchmark that was killed outright.
pub const TIME_TO_LIVE: Duration = Duration::from_secs(3600);

/// Removed when dropped.
pub struct Guest(pub Sandbox);

impl Guest {
    pub fn restored(session: &Session, memory_mib: u64) -> Result<Self> {
        Self::create(session, memory_mib, false)
    }

    pub fn create(session: &Session, memory_mib: u64, cold: bool) -> Result<Self> {
        Self::with(session, memory_mib, cold, Settings::default())
    }

    /// The standard machine, with `--idle-stop`.
    pub fn stopping_after(session: &Session, idleness: Duration) -> Result<Self> {
        let mut settings = Settings::default();
        settings.idle_stop = Some(idleness);
        Self::with(session, MEMORY_MIB, false, settings)
    }

    fn with(session: &Session, memory_mib: u64, cold: bool, mut settings: Settings) -> Result<Self> {
        let mut options = Options::default();
        (options.memory, options.cold, settings.ttl) = (Some(memory_mib << 20), cold, Some(TIME_TO_LIVE));
        session.bench_store.store.create(&options, &settings).map(Self)
    }

    pub fn run(&self, argv: &[&str]) -> Result<()> {
        Step::new(argv).run(|command| self.exec(command))
    }
}

impl Deref for Guest {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.0.remove();
    }
}
