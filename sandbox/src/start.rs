//! From options to a running command: `run`, and the choice between booting and restoring.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cinderbox_snapshot::{Guest, IMAGE_FILE, Shape, Snapshot, WorkingSet};

use crate::agent::Connection;
use crate::error::Context;
use crate::gateway::Gateway;
use crate::options::Watch;
use crate::template::Template;
use crate::trace::Moment;
use crate::vm::{Boot, Source, Vm};
use crate::workspace::{self, Transient};
use crate::{
    Command, Error, ErrorKind, Options, Origin, Process, Result, Store, audit, host, image, installed, snapshots,
};

/// The host name of every sandbox that has no name of its own.
pub const HOSTNAME: &str = "cinderbox";

impl Store {
    /// Starts `command` in a fresh sandbox, which ends when the process has been waited for or is dropped.
    ///
    /// The first use of an image and machine shape boots it and saves a template. Later uses restore that.
    pub fn run(&self, options: &Options, command: &Command) -> Result<Process> {
        let command = &*workspace::starting_there(options, command)?;
        if let Some(path) = &options.audit {
            return audit::run(self, options, command, path);
        }
        let began = Instant::now();
        launch_for(self, options, command, |vm, launched| first_command(vm, command, [began, launched]))
    }
}

/// Launches a guest for `command`, and calls `start` with it and with when the launch began.
pub fn launch_for(
    store: &Store,
    options: &Options,
    command: &Command,
    start: impl Fn(Arc<Vm>, Instant) -> Result<Process>,
) -> Result<Process> {
    command.check()?;
    let folder = workspace::granted(store, options)?;
    let (watch, traced_from) =
        (Watch { console: options.console, trace: options.trace }, options.trace.then(Moment::now));
    let mut process = begin(store, options, |kvm, beginning| {
        let launched = Instant::now();
        let source = match beginning {
            Beginning::Boot(_, boot) => Source::Boot(boot),
            Beginning::Restore(_, snapshot) => restore_source(snapshot, command.argv.first()),
        };
        let vm = Vm::launch(store, kvm, source, options.limits(), watch)?;
        if let Some(folder) = &folder {
            vm.workspace.get_or_init(|| Transient::new(store, folder, vm.shape.disk, options.apply));
        }
        Gateway::open(store, &options.grants, &vm)?;
        start(Arc::new(vm), launched)
    })?;
    process.traced_from = traced_from;
    Ok(process)
}

/// What a sandbox begins with, and the folder that holds its files.
pub enum Beginning<'a> {
    Boot(&'a Path, Box<Boot>),
    Restore(&'a Path, Box<Snapshot>),
}

/// Calls `start` with KVM and with what `options` ask for. After rebuilding a bad template, it calls it again.
pub fn begin<T>(store: &Store, options: &Options, start: impl Fn(&File, Beginning<'_>) -> Result<T>) -> Result<T> {
    if let Some(name) = &options.snapshot {
        let (folder, snapshot) = snapshots::open(store, name)?;
        options.check_fits(name, &snapshot.manifest)?;
        let started = start(&host::open_kvm(false)?, Beginning::Restore(&folder, snapshot.into()));
        return started.map_err(|error| snapshots::refusal(name, error));
    }
    let shape = options.shape()?;
    let kvm = host::open_kvm(options.kernel.is_some())?;
    if options.cold {
        installed::adopt(store, options)?;
        let folder = image::find_or_pull(store, options)?;
        return start(&kvm, Beginning::Boot(&folder, open_boot(store, &folder, shape, options)?));
    }
    let restore = |folder: &Path, snapshot: Snapshot| start(&kvm, Beginning::Restore(folder, snapshot.into()));
    let find = || Template::find(store, &kvm, shape, options);
    let found = find();
    if let Ok(Ok(started)) = found.as_ref().map(|template| template.try_with(restore)) {
        return started;
    }
    let template = if installed::adopt(store, options)? { find() } else { found };
    template?.build_for(restore)
}

/// Wakes a guest that was just launched and starts `command` in it. `times` are when the start and the launch began.
pub fn first_command(vm: Arc<Vm>, command: &Command, [began, launched]: [Instant; 2]) -> Result<Process> {
    let (connection, running) = vm.first_connection()?;
    wake_and_start(vm, connection, command, [began, launched, running])
}

/// The rest of [`first_command`], once the guest takes requests.
pub fn wake_and_start(
    vm: Arc<Vm>,
    mut connection: Connection,
    command: &Command,
    times: [Instant; 3],
) -> Result<Process> {
    let request = vm.start_request(command)?;
    if let Some(workspace) = vm.workspace.get() {
        workspace.send(&*vm, request.user.as_deref())?;
        connection.stream().deadline = Instant::now().checked_add(vm.monitor.patience());
    }
    vm.gateway.get().inspect(|gateway| gateway.attend(&vm));
    let origin = if vm.booted { Origin::Booted } else { Origin::Restored };
    let wake = Some(vm.wake(HOSTNAME));
    let mut process = Process::start(vm, connection, wake, request, command.timeout)?;
    process.record_start(origin, times);
    Ok(process)
}

/// Restores with the working set that was recorded for `program`, or else with the first.
pub fn restore_source(snapshot: Box<Snapshot>, program: Option<&OsString>) -> Source {
    let program = program.and_then(|path| Path::new(path).file_name()).map(OsStr::as_bytes);
    let sets = &snapshot.manifest.guest.working_sets;
    let set = sets.iter().find(|set| Some(set.program.as_bytes()) == program).or(sets.first()).cloned();
    Source::Restore(snapshot, Some(set.unwrap_or_default()))
}

/// Restores a guest that may stay idle: it gets no private page before it writes to one.
pub fn idle_source(snapshot: Box<Snapshot>) -> Source {
    let read = snapshot.manifest.guest.working_sets.first().map(|set| set.read.clone()).unwrap_or_default();
    Source::Restore(snapshot, Some(WorkingSet { read, ..WorkingSet::default() }))
}

pub fn open_boot(store: &Store, image_folder: &Path, shape: Shape, options: &Options) -> Result<Box<Boot>> {
    let kernel = open_kernel(store, options.kernel.as_deref())?;
    let path = image_folder.join(IMAGE_FILE);
    let image = File::open(&path).on("open", &path)?;
    let info = image::info(image_folder)?;
    if image.metadata().on("inspect", &path)?.len() != info.len {
        return Err(Error::new(
            ErrorKind::Host,
            format!("the image {} is damaged", info.name),
            image::remedy(&info.name),
        ));
    }
    let guest = Guest {
        image: info,
        protocol: cinderbox_protocol::VERSION,
        working_sets: Vec::new(),
        cpu_baseline: options.cpu_baseline,
    };
    Ok(Box::new(Boot { shape, kernel, image, guest, for_template: !options.cold }))
}

/// Opens the user's `own` kernel, or else the store's.
pub fn open_kernel(store: &Store, own: Option<&Path>) -> Result<File> {
    let Some(path) = own else {
        let kernel = File::open(store.kernel()).on("open the guest kernel", &store.kernel());
        return kernel.map_err(|error| match error.kind() {
            ErrorKind::NotFound => error.with_remedy("build it with `cinderbox setup`"),
            _ => error,
        });
    };
    // Opening a FIFO would wait for ever.
    if !path.metadata().on("open the kernel", path)?.is_file() {
        return Err(Error::invalid(format!("the kernel {} is not a file", path.display()), "give --kernel a vmlinux"));
    }
    File::open(path).on("open the kernel", path)
}
