//! A running guest: booting or restoring one, and saving it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cinderbox_protocol::{Granted, Request, Start, Wake};
use cinderbox_snapshot::{
    Caps, Contents, Guest, Layer, LayerId, LayerWriter, Manifest, Shape, Snapshot, Space, WorkingSet, changes,
};
use cinderbox_vmm::control::{Base, Command, Event, Launch, Origin};
use cinderbox_vmm::jail;
use minicbor::bytes::ByteVec;

use crate::agent::{Connection, Stream};
use crate::carried::INITRAMFS;
use crate::error::Context;
use crate::gateway::Gateway;
use crate::monitor::Monitor;
use crate::options::{Limits, Watch};
use crate::workspace::Transient;
use crate::{Error, Result, Store, host, lock};

const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0",
    // A panic reboots at once, and a reboot is a triple fault, which ends the monitor.
    "panic=-1",
    "reboot=t",
    // No device needs bounce buffers, and clearing 64 MiB of them would double a large guest's template.
    "swiotlb=noforce",
    // The watchdog wakes twice a second, and would take a restore for a broken clock.
    "tsc=nowatchdog",
    // The kernel would split its huge mappings, and reuse the padding between its sections for other data. Left
    // alone, its code and constants are whole huge pages that no clone writes to.
    "rodata=off",
];

/// With one vCPU the kernel patches out its lock prefixes, which is worth the time only if a template keeps them.
pub fn command_line(for_template: bool, quiet: bool) -> String {
    let devices = cinderbox_vmm::device_arguments();
    let optional = [(!for_template).then_some("noreplace-smp"), quiet.then_some("quiet")];
    KERNEL_ARGUMENTS
        .iter()
        .copied()
        .chain([&*devices])
        .chain(optional.into_iter().flatten())
        .collect::<Vec<_>>()
        .join(" ")
}

/// What a guest starts from.
pub enum Source {
    Boot(Box<Boot>),
    /// With the pages to map ahead, or with none to record them.
    Restore(Box<Snapshot>, Option<WorkingSet>),
}

pub struct Boot {
    pub shape: Shape,
    pub kernel: File,
    pub image: File,
    pub guest: Guest,
    pub for_template: bool,
}

pub struct Vm {
    pub monitor: Monitor,
    pub shape: Shape,
    pub guest: Guest,
    pub booted: bool,
    /// Set for a `run` that has one.
    pub workspace: OnceLock<Transient>,
    /// Unset in a guest that becomes a template.
    pub gateway: OnceLock<Arc<Gateway>>,
    store: Store,
    /// What the guest was last saved as or restored from. Saves take turns on its lock.
    base: Mutex<Contents>,
}

/// What a pause took besides pages.
pub struct Capture {
    machine: ByteVec,
    earlier_layers: Vec<Layer>,
}

impl Vm {
    /// Starts the monitor, and returns without waiting for it.
    pub fn launch(store: &Store, kvm: &File, source: Source, limits: Limits, watch: Watch) -> Result<Self> {
        let Watch { console, trace } = watch;
        let (scratch, workspace) = (store.scratch_file()?, OnceLock::new());
        let cpu_baseline = match &source {
            Source::Boot(boot) => boot.guest.cpu_baseline,
            Source::Restore(snapshot, _) => snapshot.manifest.guest.cpu_baseline,
        };
        let spawn = |shape: Shape, origin: Origin, image: &File, more: Vec<&File>| {
            let files: Vec<_> = [kvm, image, &scratch].into_iter().chain(more).map(AsFd::as_fd).collect();
            let jail = jail::Terms { strict: limits.strict_jail, cpu_time: limits.cpu_time };
            let launch = Command::Launch(Launch { shape, origin, jail, measure: trace, cpu_baseline });
            Monitor::spawn(Some(store), &launch, &files, limits, console)
        };
        match source {
            Source::Boot(boot) => {
                let Boot { shape, kernel, image, guest, for_template } = *boot;
                let origin = Origin::Boot { command_line: command_line(for_template, !console) };
                let monitor = spawn(shape, origin, &image, vec![&kernel, &INITRAMFS.open(store)?])?;
                Ok(Self {
                    monitor,
                    shape,
                    guest,
                    booted: true,
                    workspace,
                    gateway: OnceLock::new(),
                    store: store.clone(),
                    base: Mutex::default(),
                })
            }
            Source::Restore(snapshot, working_set) => {
                let Snapshot { manifest, contents, image } = *snapshot;
                let Manifest { shape, machine, guest, .. } = manifest;
                let origin = Origin::Restore { base: Base::of(&contents), machine, working_set };
                let monitor = spawn(shape, origin, &image, contents.files().collect())?;
                Ok(Self {
                    monitor,
                    shape,
                    guest,
                    booted: false,
                    workspace,
                    gateway: OnceLock::new(),
                    store: store.clone(),
                    base: Mutex::new(contents),
                })
            }
        }
    }

    /// Waits until the agent can take requests. Returns the first connection, and when the guest began to run.
    pub fn first_connection(&self) -> Result<(Connection, Instant)> {
        // A restored agent listens already, so the connection can wait in the guest's queue when it wakes.
        let early = if self.booted { None } else { Some(self.monitor.connect()?) };
        self.monitor.wait(|state| state.jail)?;
        let running = Instant::now();
        let socket = match early {
            Some(socket) => socket,
            None => self.monitor.wait(|state| state.ready.then_some(())).and_then(|()| self.monitor.connect())?,
        };
        Ok((Connection::new(socket, self.monitor.patience()), running))
    }

    /// The request that gives the guest the time, fresh randomness, its name, its limit and its grants.
    pub fn wake(&self, hostname: &str) -> Request {
        wake(hostname, self.monitor.limits().pids, self.gateway.get().and_then(|gateway| gateway.granted()))
    }

    /// The request that starts `command`, with the variables for the secrets beneath its own.
    pub fn start_request(&self, command: &crate::Command) -> Result<Start> {
        match self.gateway.get().map(|gateway| gateway.variables()).filter(|variables| !variables.is_empty()) {
            Some(mut env) => {
                env.extend_from_slice(&command.env);
                crate::Command { env, ..command.clone() }.request(&self.guest.image)
            }
            None => command.request(&self.guest.image),
        }
    }

    /// Pauses the guest for as long as it takes to store its changes, as a new layer in `folder`. Returns the rest of
    /// its state, for [`manifest`](Self::manifest).
    pub fn capture(&self, folder: &Path) -> Result<Capture> {
        let mut base = lock(&self.base);
        let (layer, scratch) = (new_layer(folder)?, self.store.scratch_file()?);
        let (ours, theirs) = UnixStream::pair().to("create a socket")?;

        self.monitor.send(&Command::Save, &[theirs.as_fd()])?;
        drop(theirs);
        // Slow disks get a second for every 10 MiB that could have changed.
        let allowance = Duration::from_secs((self.shape.memory + self.shape.disk) / (10 << 20));
        let deadline = Instant::now().checked_add(self.monitor.patience().saturating_add(allowance));
        let mut stream = std::io::BufReader::with_capacity(16 << 10, Stream { socket: ours.into(), deadline });
        let received = changes::receive(&mut stream, self.shape, &base, layer);
        drop(stream);
        let machine = self.monitor.wait(|state| match state.answer.take() {
            Some(Event::Saved(machine)) => Some(machine),
            _ => None,
        })?;
        let received = received.map_err(|error| match error {
            cinderbox_snapshot::Error::Io(error) => Error::io(format_args!("write to {}", folder.display()), &error),
            other => other.into(),
        });
        // The guest waits only for as much compaction as it takes to map the result.
        match received.and_then(|contents| compact(contents, Caps::FORMAT, folder)) {
            Ok(contents) => {
                let files: Vec<_> = [&scratch].into_iter().chain(contents.files()).map(AsFd::as_fd).collect();
                self.monitor.send(&Command::Rebase(Base::of(&contents)), &files)?;
                Ok(Capture { machine, earlier_layers: std::mem::replace(&mut *base, contents).layers() })
            }
            Err(error) => self.monitor.send(&Command::Resume, &[]).and(Err(error)),
        }
    }

    /// Finishes the latest capture while the guest runs on. The next one moves the guest onto what is compacted here.
    pub fn manifest(&self, folder: &Path, Capture { machine, earlier_layers }: Capture) -> Result<Manifest> {
        let mut base = lock(&self.base);
        *base = compact(base.clone(), Caps::SAVED, folder)?;
        let [memory, disk] = [Space::Memory, Space::Disk].map(|space| base.table(space).clone());
        let (shape, guest, saved_at) = (self.shape, self.guest.clone(), host::now().as_secs());
        let layers = base.layers();
        let added_pages = layers.iter().filter(|layer| !earlier_layers.contains(layer)).map(|layer| layer.pages).sum();
        Ok(Manifest { shape, layers, memory, disk, machine, guest, saved_at, added_pages })
    }

    /// Lays the latest capture out for the fastest restore, which takes a copy of all of it.
    pub fn align(&self, folder: &Path) -> Result<()> {
        let mut base = lock(&self.base);
        *base = base.align(self.shape.pages(Space::Memory), new_layer(folder)?).on("write to", folder)?;
        Ok(())
    }

    /// The pages that a guest restored for recording has touched.
    pub fn touched(&self) -> Result<WorkingSet> {
        self.monitor.send(&Command::Touched, &[])?;
        let set = self.monitor.wait(|state| match state.answer.take() {
            Some(Event::Touched(set)) => Some(set),
            _ => None,
        })?;
        set.check(self.shape.pages(Space::Memory))?;
        Ok(set)
    }
}

pub fn wake(hostname: &str, max_processes: Option<u32>, network: Option<Granted>) -> Request {
    Request::Wake(Wake {
        time_ns: host::now().as_nanos().try_into().unwrap_or(u64::MAX),
        entropy: host::random::<32>().to_vec().into(),
        hostname: hostname.into(),
        max_processes,
        network,
    })
}

pub fn new_layer(folder: &Path) -> Result<LayerWriter> {
    LayerWriter::create(folder, LayerId(u64::from_le_bytes(host::random()))).on("write to", folder)
}

fn compact(contents: Contents, tolerated: Caps, folder: &Path) -> Result<Contents> {
    match contents.exceeds(tolerated) {
        true => contents.compact(Caps::SAVED, new_layer(folder)?).on("write to", folder),
        false => Ok(contents),
    }
}
