//! Templates: the snapshot of a booted, warmed guest from which every run of one image and shape starts.

use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::Granted;
use cinderbox_snapshot::{FORMAT_VERSION, HUGE_PAGES, IMAGE_FILE, Manifest, STATE_FILE, Shape, Snapshot, WorkingSet};
use rustix::mm;

use crate::error::Context;
use crate::gateway::Gateway;
use crate::link::Link;
use crate::options::{Limits, Watch};
use crate::staging::{self, Staging};
use crate::start::{self, HOSTNAME};
use crate::store::{create_folder, entries, link, open_lock};
use crate::vm::{self, Source, Vm};
use crate::{Command, Ending, Error, ErrorKind, Grants, Options, Process, Report, Result, Store, host, image};

/// Programs that the template has run, so that they are in its page cache, each with a working set of its own.
/// An image may lack any of them.
pub const PROGRAMS: [&[&str]; 4] =
    [&["true"], &["sh", "-c", "echo; /bin/true"], &["bash", "-c", "echo; /bin/true"], &["python3", "-c", "print()"]];

/// Runs last, since blocks that are dirty in the template would be written again by every clone.
pub const FLUSH: &[&str] = &["sync"];

/// Long enough for the guest's kernel to finish what it deferred, which every clone would otherwise do again.
pub const SETTLING_TIME: Duration = Duration::from_millis(100);

pub struct Template<'a> {
    store: &'a Store,
    kvm: &'a File,
    options: &'a Options,
    shape: Shape,
    image_folder: PathBuf,
    folder: PathBuf,
}

impl<'a> Template<'a> {
    /// The template for `options`, which may not be built yet. Its place covers everything that shapes it.
    pub fn find(store: &'a Store, kvm: &'a File, shape: Shape, options: &'a Options) -> Result<Self> {
        let image_folder = image::find_or_pull(store, options)?;
        let kernel = start::open_kernel(store, options.kernel.as_deref())?.metadata().to("inspect the kernel")?;
        let generation = generation(options.kernel.is_none().then_some(&kernel));
        let mut hasher = DefaultHasher::new();
        if options.kernel.is_some() {
            // Only `setup` writes the store's kernel. A user's may change and keep its time.
            (kernel.len(), kernel.dev(), kernel.ino(), kernel.ctime(), kernel.ctime_nsec()).hash(&mut hasher);
        }
        host::hash_cpu(&mut hasher);
        options.cpu_baseline.hash(&mut hasher);
        let Shape { cpus, memory, disk } = shape;
        let name = format!("templates/{cpus}-{}-{}-{:016x}-{generation}", memory >> 20, disk >> 20, hasher.finish());
        Ok(Self { store, kvm, options, shape, folder: image_folder.join(name), image_folder })
    }

    /// Calls `start` with the template and its folder. The outer error is for one that is missing, damaged or not fit
    /// for this host.
    pub fn try_with<T>(&self, start: impl Fn(&Path, Snapshot) -> Result<T>) -> Result<Result<T>> {
        match Snapshot::open(&self.folder).map(|snapshot| start(&self.folder, snapshot)) {
            Ok(Err(error)) if error.kind() == ErrorKind::Snapshot => Err(error),
            Ok(result) => Ok(result),
            Err(error) => Err(Error::from(error)),
        }
    }

    /// Builds the template, and then calls `start` with it and its folder.
    pub fn build_for<T>(&self, start: impl Fn(&Path, Snapshot) -> Result<T>) -> Result<T> {
        let attempt = || self.try_with(&start);
        let lock = self.lock()?;
        // Someone else may have built it meanwhile.
        if let Ok(result) = attempt() {
            return result;
        }
        self.build()?;
        drop(lock);
        attempt().map_err(|error| error.prefixed("the new template does not restore").with_remedy("use --cold"))?
    }

    fn lock(&self) -> Result<File> {
        create_folder(&self.image_folder.join("templates"))?;
        let path = self.folder.with_extension("lock");
        let lock = open_lock(&path).on("create", &path)?;
        if lock.try_lock().is_err() {
            self.options.progress("waiting for another process to build the template");
            lock.lock().on("lock", &path)?;
        }
        Ok(lock)
    }

    fn build(&self) -> Result<()> {
        staging::sweep(self.store)?;
        if self.folder.exists() {
            staging::discard(self.store, &self.folder)?;
        }
        let staging = Staging::new(self.store)?;
        let folder = staging.path();
        link(&self.image_folder, &folder, IMAGE_FILE)?;

        let (mut manifest, programs) = self.boot_and_save(&folder)?;
        self.options.progress("building the template: recording its working set");
        let state = folder.join(STATE_FILE);
        manifest.write(&folder).on("write", &state)?;
        for argv in programs {
            manifest.guest.working_sets.push(self.record(&folder, argv)?);
        }
        std::fs::remove_file(&state).on("remove", &state)?;
        manifest.remove_unused_layers(&folder).and_then(|()| manifest.write(&folder)).on("write to", &folder)?;
        staging.publish(&self.folder)?;
        for layer in &manifest.layers {
            let _ = File::open(self.folder.join(layer.id.file_name())).and_then(|layer| cache_in_huge_pages(&layer));
        }
        Ok(())
    }

    /// Also returns the programs for which to record working sets: the first, and those that the image has.
    fn boot_and_save(&self, folder: &Path) -> Result<(Manifest, Vec<&'static [&'static str]>)> {
        self.options.progress("building the template: booting");
        let source = Source::Boot(start::open_boot(self.store, &self.image_folder, self.shape, self.options)?);
        let vm = self.launch(source)?;
        drop(vm.first_connection()?);

        self.options.progress("building the template: warming it");
        let warm = |argv: &[&str]| {
            let command = self.command(argv);
            let (request, wake) = (command.request(&vm.guest.image)?, Some(vm.wake(HOSTNAME)));
            finish(&vm, &mut Process::start(vm.clone(), vm.connect()?, wake, request, command.timeout)?)
        };
        // With the bundle of authorities ready, a start with secrets only appends to it. Not every kernel has a network.
        let prepare_trust = vm::wake(HOSTNAME, None, Some(Granted { authority: Some(Vec::new().into()) }));
        let mut agent = vm.connect()?;
        agent.send([prepare_trust]).and_then(|()| agent.reply()).map_err(|symptom| vm.explain(&symptom))?;
        drop(agent);
        // It denies everything, so that a program that tries the network does not wait. It is not the guest's own,
        // which would end with the first program.
        let gateway = Gateway::new(self.store, &Grants::default(), vm.monitor.patience())?;
        gateway.attend(&vm);
        let mut programs = Vec::new();
        for argv in PROGRAMS {
            match warm(argv) {
                // The image's USER or WORKDIR lets nothing start, but a run may replace them.
                Err(error) if error.kind() == ErrorKind::Invalid => break,
                report => programs.extend((report?.status == 0 || programs.is_empty()).then_some(argv)),
            }
        }
        if !programs.is_empty() {
            warm(FLUSH)?;
        }
        gateway.finish();
        std::thread::sleep(SETTLING_TIME);

        self.options.progress("building the template: saving it");
        let capture = vm.capture(folder)?;
        vm.align(folder)?;
        Ok((vm.manifest(folder, capture)?, programs))
    }

    /// Restores the template in `folder`, runs `argv`, and notes the pages that this touched.
    fn record(&self, folder: &Path, argv: &[&str]) -> Result<WorkingSet> {
        let vm = self.launch(Source::Restore(Snapshot::open(folder)?.into(), None))?;
        Gateway::open(self.store, &Grants::default(), &vm)?;
        let mut process = start::first_command(vm.clone(), &self.command(argv), [Instant::now(); 2])?;
        finish(&vm, &mut process)?;
        Ok(WorkingSet { program: argv[0].into(), ..vm.touched()? })
    }

    /// A template serves later runs too, so this run's limits do not apply to it.
    fn launch(&self, source: Source) -> Result<Arc<Vm>> {
        let limits = Limits { pids: None, cpu_time: None, ..self.options.limits() };
        Vm::launch(self.store, self.kvm, source, limits, Watch::default()).map(Arc::new)
    }

    /// The image's programs are untrusted too.
    fn command(&self, argv: &[&str]) -> Command {
        Command { timeout: Some(self.options.limits().patience), ..Command::new(argv) }
    }
}

/// The end of a template's name: what this program and the store's kernel, if it is used, put into it.
fn generation(stores_kernel: Option<&Metadata>) -> String {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), crate::carried::INITRAMFS.hash, FORMAT_VERSION, vm::command_line(true, true))
        .hash(&mut hasher);
    stores_kernel.map(|kernel| (kernel.len(), kernel.mtime(), kernel.mtime_nsec())).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Removes the templates of other versions and of replaced kernels, and returns how many there were. Those over a week
/// old go too: their host or their user's kernel may be gone, and one that is still wanted is quickly built again.
pub fn remove_old(store: &Store) -> Result<usize> {
    const WEEK: Duration = Duration::from_secs(7 * 86_400);
    let current = [generation(None), generation(store.kernel().metadata().ok().as_ref())];
    let is_old = |folder: &PathBuf| {
        let is_current = current.iter().any(|generation| folder.to_string_lossy().ends_with(generation));
        let built = folder.join(STATE_FILE).metadata().and_then(|state| state.modified());
        built.is_ok_and(|built| !is_current || built.elapsed().is_ok_and(|age| age > WEEK))
    };
    let mut removed = 0;
    for image in entries(&store.root().join("images"))? {
        for folder in entries(&image.join("templates"))?.into_iter().filter(is_old) {
            removed += usize::from(staging::discard(store, &folder).is_ok());
        }
    }
    Ok(removed)
}

/// A warm-up may fail, as long as the guest survives it.
fn finish(vm: &Vm, process: &mut Process) -> Result<Report> {
    let report = process.finish(&mut std::io::sink(), &mut std::io::sink());
    match (report.ending, vm.monitor.ending()) {
        (Ending::TimeLimit, _) => {
            Err(Error::new(ErrorKind::GuestCrash, "the guest hung while it was warmed", "use --cold"))
        }
        (_, Some(error)) => Err(error),
        (_, None) => Ok(report),
    }
}

/// Asks the host to cache a layer in huge pages, which makes restores faster for as long as they stay cached.
/// tmpfs and file systems with large folios can. So can others, where Linux has huge pages for program code.
fn cache_in_huge_pages(layer: &File) -> std::io::Result<()> {
    const MADV_COLLAPSE: libc::c_int = 25;
    let len = usize::try_from(layer.metadata()?.len()).map_err(std::io::Error::other)?;
    rustix::fs::fadvise(layer, 0, None, rustix::fs::Advice::DontNeed)?;
    let (huge_page, none) = (cinderbox_snapshot::byte_len(HUGE_PAGES), mm::ProtFlags::empty());
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let room = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len + huge_page, none, mm::MapFlags::PRIVATE) }?;
    let (aligned, flags) =
        (room.map_addr(|at| at.next_multiple_of(huge_page)), mm::MapFlags::PRIVATE | mm::MapFlags::FIXED);
    // SAFETY: this replaces a part of `room`, and its contents are never touched here.
    let map = |protection| unsafe { mm::mmap(aligned, len, protection, flags, layer, 0) };
    if map(mm::ProtFlags::READ | mm::ProtFlags::EXEC).or_else(|_| map(mm::ProtFlags::READ)).is_ok() {
        for advice in [libc::MADV_HUGEPAGE, libc::MADV_POPULATE_READ, MADV_COLLAPSE] {
            // SAFETY: none of them changes what the mapping holds.
            unsafe { libc::madvise(aligned, len / huge_page * huge_page, advice) };
        }
    }
    // SAFETY: nothing refers to the mapping.
    Ok(unsafe { mm::munmap(room, len + huge_page) }?)
}
