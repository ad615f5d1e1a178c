//! The client of the monitor: launching a guest, reaching its agent, and saving it.

mod boot;
pub mod host;
pub mod jail;
mod monitor;
mod save;
mod source;
pub mod usage;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cinderbox_protocol::{REBOOT_VARIABLE, RECOVERY_VARIABLE};
use cinderbox_snapshot::{Contents, Guest, Manifest, Shape, Snapshot};
use cinderbox_vmm::control::{self, Base, Command, Launch, Paging};
use cinderbox_vmm::jail::Terms;

pub use self::boot::{Boot, command_line};
use self::monitor::Monitor;
use self::save::Chain;
pub use self::source::{Restore, Source};
use crate::agent::Transport;
use crate::base::{Context, Error, Result};
use crate::store::embedded::INITRAMFS;
use crate::store::{Store, scratch};
use crate::types::{Diagnostics, Limits, Origin};

/// A guest and its monitor. Dropping it kills both.
pub struct Vm {
    pub monitor: Monitor,
    pub shape: Shape,
    pub guest: Guest,
    pub origin: Origin,
    store: Store,
    keeps_scratch: bool,
    /// What the guest was last saved as or restored from. Saves take turns on its lock.
    base: Mutex<Chain>,
}

impl Vm {
    /// Starts the monitor, and returns without waiting for it. With a `folder`, the scratch disk outlives it there.
    pub fn launch(
        store: &Store,
        kvm: &File,
        source: Source,
        paging: Paging,
        limits: Limits,
        diagnostics: Diagnostics,
        folder: Option<&Path>,
    ) -> Result<Self> {
        let (scratch, keeps_scratch) =
            (folder.map_or_else(|| store.scratch_file(), scratch::create)?, folder.is_some());
        let (shape, saved) = source.machine();
        let (cpu_baseline, saved_mounts, mounts) = (saved.cpu_baseline, count(saved.mounts()), source.mounts());
        let spawn = |origin: control::Origin, image: &File, disks: Vec<&File>, more: Vec<&File>| {
            let mounts = count(&disks);
            let files: Vec<_> = [kvm, image, &scratch].into_iter().chain(disks).chain(more).map(AsFd::as_fd).collect();
            let cpu_time = limits.cpu_time.map(|limit| limit.saturating_sub(limits.cpu_spent));
            let jail = Terms { strict: limits.strict_jail, cpu_time };
            let launch =
                Launch { shape, origin, jail, measure: diagnostics.trace, cpu_baseline, mounts, keeps_scratch };
            Monitor::spawn(Some(store), &Command::Launch(launch), &files, limits, diagnostics.console)
        };
        let (monitor, guest, origin, base) = match source {
            Source::Boot(boot) => {
                let mount_slots = boot.mount_slots();
                let mut command_line = command_line(boot.for_template, !diagnostics.console, mount_slots);
                let variable = if boot.is_reboot { REBOOT_VARIABLE } else { RECOVERY_VARIABLE };
                command_line.extend(boot.used_disk.iter().map(|_| format!(" {variable}=1")));
                let disk = Base::of(boot.used_disk.as_ref().unwrap_or(&Contents::default()));
                let origin = control::Origin::Boot { command_line, trusts_tsc: host::trusts_tsc(), mount_slots, disk };
                let empty = (0..boot.empty_disks).map(|_| File::open("/dev/null").to("open /dev/null"));
                let empty = empty.collect::<Result<Vec<_>>>()?;
                let disks = boot.mounts.iter().map(|it| &it.file).chain(&empty).collect();
                let initramfs = INITRAMFS.open(store)?;
                let files = boot.used_disk.iter().flat_map(Contents::files).chain([&boot.kernel, &initramfs]);
                let monitor = spawn(origin, &boot.image, disks, files.collect())?;
                (monitor, boot.guest, Origin::Booted, Chain::new(boot.used_disk.unwrap_or_default()))
            }
            Source::Restore(restore) => {
                let Restore { snapshot, new_mounts } = *restore;
                let Snapshot { manifest: Manifest { machine, guest, .. }, contents, image, mounts } = snapshot;
                let origin = control::Origin::Restore { base: Base::of(&contents), machine, paging, saved_mounts };
                let disks = mounts.iter().chain(new_mounts.iter().map(|it| &it.file)).collect();
                let monitor = spawn(origin, &image, disks, contents.files().collect())?;
                (monitor, guest, Origin::Restored, Chain::new(contents))
            }
        };
        let guest = Guest { mounts: (!mounts.is_empty()).then_some(mounts), ..guest };
        Ok(Self { monitor, shape, guest, origin, store: store.clone(), keeps_scratch, base: Mutex::new(base) })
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

fn count<T>(mounts: &[T]) -> u8 {
    u8::try_from(mounts.len()).expect("a guest has at most eight mounts")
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
