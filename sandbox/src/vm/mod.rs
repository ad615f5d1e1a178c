//! The client of the monitor: launching a guest, reaching its agent, and saving it.

mod boot;
pub mod host;
pub mod jail;
mod monitor;
mod save;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cinderbox_snapshot::{Guest, Manifest, Shape, Snapshot};
use cinderbox_vmm::control::{self, Base, Command, Launch, Paging};
use cinderbox_vmm::jail::Terms;

pub use self::boot::{Boot, command_line};
use self::monitor::Monitor;
use self::save::Chain;
use crate::agent::Transport;
use crate::base::{Error, Result};
use crate::store::Store;
use crate::store::embedded::INITRAMFS;
use crate::types::{Diagnostics, Limits, Origin};

/// What a guest starts from.
pub enum Source {
    Boot(Box<Boot>),
    Restore(Box<Snapshot>),
}

impl Source {
    pub fn machine(&self) -> (Shape, &Guest) {
        match self {
            Self::Boot(boot) => (boot.shape, &boot.guest),
            Self::Restore(snapshot) => (snapshot.manifest.shape, &snapshot.manifest.guest),
        }
    }
}

/// A guest and its monitor. Dropping it kills both.
pub struct Vm {
    pub monitor: Monitor,
    pub shape: Shape,
    pub guest: Guest,
    pub origin: Origin,
    store: Store,
    /// What the guest was last saved as or restored from. Saves take turns on its lock.
    base: Mutex<Chain>,
}

impl Vm {
    /// Starts the monitor, and returns without waiting for it.
    pub fn launch(
        store: &Store,
        kvm: &File,
        source: Source,
        paging: Paging,
        limits: Limits,
        diagnostics: Diagnostics,
    ) -> Result<Self> {
        let scratch = store.scratch_file()?;
        let (shape, &Guest { cpu_baseline, .. }) = source.machine();
        let spawn = |origin: control::Origin, image: &File, more: Vec<&File>| {
            let files: Vec<_> = [kvm, image, &scratch].into_iter().chain(more).map(AsFd::as_fd).collect();
            let jail = Terms { strict: limits.strict_jail, cpu_time: limits.cpu_time };
            let launch = Command::Launch(Launch { shape, origin, jail, measure: diagnostics.trace, cpu_baseline });
            Monitor::spawn(Some(store), &launch, &files, limits, diagnostics.console)
        };
        match source {
            Source::Boot(boot) => {
                let Boot { kernel, image, guest, for_template, .. } = *boot;
                let command_line = command_line(for_template, !diagnostics.console);
                let origin = control::Origin::Boot { command_line, trusts_tsc: host::trusts_tsc() };
                let monitor = spawn(origin, &image, vec![&kernel, &INITRAMFS.open(store)?])?;
                Ok(Self { monitor, shape, guest, origin: Origin::Booted, store: store.clone(), base: Mutex::default() })
            }
            Source::Restore(snapshot) => {
                let Snapshot { manifest: Manifest { machine, guest, .. }, contents, image } = *snapshot;
                let origin = control::Origin::Restore { base: Base::of(&contents), machine, paging };
                let monitor = spawn(origin, &image, contents.files().collect())?;
                let base = Mutex::new(Chain::new(contents));
                Ok(Self { monitor, shape, guest, origin: Origin::Restored, store: store.clone(), base })
            }
        }
    }

    /// Waits until the agent can take requests. Returns the first socket to it, and when the guest began to run.
    pub fn first_socket(&self) -> Result<(UnixStream, Instant)> {
        // A restored agent listens already, so the connection can wait in the guest's queue when it wakes.
        let early = if self.origin == Origin::Restored { Some(self.open_socket()?) } else { None };
        self.monitor.wait(|state| state.jail)?;
        let running = Instant::now();
        if let Some(socket) = early {
            return Ok((socket, running));
        }
        self.monitor.wait(|state| state.ready.then_some(()))?;
        Ok((self.open_socket()?, running))
    }
}

impl Transport for Vm {
    fn open_socket(&self) -> Result<UnixStream> {
        self.monitor.connect()
    }

    fn timeout(&self) -> Duration {
        self.monitor.limits().timeout
    }

    fn explain(&self, symptom: &io::Error) -> Error {
        self.monitor.explain(symptom)
    }
}
