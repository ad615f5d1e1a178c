//! Templates: the snapshot of a booted, warmed guest from which every run of one image and shape starts.

use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::Request;
use cinderbox_snapshot::{FORMAT_VERSION, IMAGE_FILE, Manifest, Mount, STATE_FILE, Shape, Snapshot, WorkingSet};

use super::{Instance, Spec, preload};
use crate::agent::{Connection, Process, interpreter};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::network::egress::Ca;
use crate::store::embedded::INITRAMFS;
use crate::store::mounts::Attachment;
use crate::store::staging::Staging;
use crate::store::{Store, create_folder, entries, image, link, open_lock, page_cache, staging};
use crate::types::{Command, Ending, Limits, Options};
use crate::vm;
use crate::vm::{Boot, Source, host};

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
    options: &'a Options,
    shape: Shape,
    image_folder: PathBuf,
    /// Starts with secrets have a template of their own, because adding a CA to the guest's files takes milliseconds.
    ca: Option<Ca>,
    /// Finding a new disk takes a guest milliseconds, so starts with mounts have a template with as many empty disks.
    /// It knows nothing of their images: it keeps none alive, has none of their pages, and serves them all.
    disks: u8,
    pub folder: PathBuf,
}

/// A saved guest, and the work for which to record working sets.
struct Warmed<'a> {
    manifest: Manifest,
    /// The first, and those that the image has.
    programs: Vec<&'static [&'static str]>,
    /// The defaults of the code, if the interpreter was wanted and has loaded.
    interpreter: Option<&'a Command>,
}

impl<'a> Template<'a> {
    /// The template for `options`, which may not be built yet. Its place covers everything that shapes it.
    pub fn find(store: &'a Store, shape: Shape, options: &'a Options) -> Result<Self> {
        let image_folder = image::find_or_pull(store, options)?;
        let kernel = store.open_kernel(options.kernel.as_deref())?.metadata().to("inspect the kernel")?;
        let generation = generation(options.kernel.is_none().then_some(&kernel));
        let mut hasher = DefaultHasher::new();
        if options.kernel.is_some() {
            // Only `setup` writes the store's kernel. A user's may change and keep its time.
            (kernel.len(), kernel.dev(), kernel.ino(), kernel.ctime(), kernel.ctime_nsec()).hash(&mut hasher);
        }
        host::hash_cpu(&mut hasher);
        options.cpu_baseline.hash(&mut hasher);
        let ca = (!options.grants.secrets.is_empty()).then(|| Ca::open(store)).transpose()?;
        ca.iter().for_each(|ca| ca.pem().hash(&mut hasher));
        let disks = u8::try_from(options.mounts.len()).unwrap_or(Mount::MAX);
        disks.hash(&mut hasher);
        if let Some(Command { user, workdir, .. }) = &options.interpreter {
            (user, workdir, interpreter::SOURCES).hash(&mut hasher);
        }
        // Writing the rule for sudo would be a start's first write to its disk.
        if options.sudo {
            "sudo".hash(&mut hasher);
        }
        let Shape { cpus, memory, disk } = shape;
        let name = format!("templates/{cpus}-{}-{}-{:016x}-{generation}", memory >> 20, disk >> 20, hasher.finish());
        Ok(Self { store, options, shape, folder: image_folder.join(name), image_folder, ca, disks })
    }

    /// Whoever builds it holds this.
    pub fn lock(&self) -> Result<File> {
        create_folder(&self.image_folder.join("templates"))?;
        let path = self.folder.with_extension("lock");
        let lock = open_lock(&path).on("create", &path)?;
        if lock.try_lock().is_err() {
            self.options.progress("waiting for another process to build the template");
            lock.lock().on("lock", &path)?;
        }
        Ok(lock)
    }

    pub fn build(&self, kvm: &File) -> Result<()> {
        staging::sweep(self.store);
        if self.folder.exists() {
            staging::discard(self.store, &self.folder)?;
        }
        let staging = Staging::new(self.store)?;
        let folder = staging.path();
        link(&self.image_folder, &folder, IMAGE_FILE)?;

        let Warmed { mut manifest, programs, interpreter } = self.boot_and_save(kvm, &folder)?;
        self.options.progress("building the template: recording its working set");
        let state = folder.join(STATE_FILE);
        manifest.write(&folder).on("write", &state)?;
        if let Some(defaults) = interpreter {
            // A named sandbox starts with the first.
            let set = self.record(kvm, &folder, "run_code", |instance, connection| {
                instance.wake(connection).and_then(|()| preload::run_first_cell(instance, defaults))
            });
            manifest.guest.working_sets.push(set?);
        }
        for argv in programs {
            // A real run ends before the agent cleans up, which it does once the process is dropped.
            let run = |instance: &_, connection| self.warm(instance, connection, argv);
            manifest.guest.working_sets.push(self.record(kvm, &folder, argv[0], run)?);
        }
        std::fs::remove_file(&state).on("remove", &state)?;
        manifest.remove_unused_layers(&folder).and_then(|()| manifest.write(&folder)).on("write to", &folder)?;
        staging.publish(&self.folder)?;
        for layer in &manifest.layers {
            let _ =
                File::open(self.folder.join(layer.id.file_name())).and_then(|layer| page_cache::use_huge_pages(&layer));
        }
        Ok(())
    }

    fn boot_and_save(&self, kvm: &File, folder: &Path) -> Result<Warmed<'a>> {
        self.options.progress("building the template: booting");
        Boot::verify_programs(self.store, self.options)?;
        let mut boot = Boot::open(self.store, &self.image_folder, self.shape, self.options)?;
        boot.empty_disks = self.disks;
        let (instance, connection) = self.start(kvm, Source::Boot(boot))?;

        self.options.progress("building the template: warming it");
        instance.wake(connection)?;
        let mut programs = Vec::new();
        for argv in PROGRAMS {
            match self.warm(&instance, instance.connect()?, argv) {
                Ok((status, _)) if status == 0 || programs.is_empty() => programs.push(argv),
                Ok(_) => {}
                // The image's USER or WORKDIR lets nothing start, but a run may replace them.
                Err(error) if error.kind() == ErrorKind::Invalid => break,
                Err(error) => return Err(error),
            }
        }
        let interpreter = match &self.options.interpreter {
            Some(defaults) => preload::load(&instance, defaults)?.then_some(defaults),
            None => None,
        };
        if !programs.is_empty() {
            self.warm(&instance, instance.connect()?, FLUSH)?;
        }
        // A kernel of the user's may be unable to, which only costs time.
        instance.confirms(Request::Settle);
        instance.close_network(false);
        std::thread::sleep(SETTLING_TIME);

        self.options.progress("building the template: saving it");
        let capture = instance.vm.capture(folder)?;
        instance.vm.align(folder)?;
        Ok(Warmed { manifest: instance.vm.manifest(folder, capture)?, programs, interpreter })
    }

    /// Restores the template in `folder`, does `work`, and notes the pages that this touched.
    fn record<T>(
        &self,
        kvm: &File,
        folder: &Path,
        program: &str,
        work: impl FnOnce(&Arc<Instance>, Connection) -> Result<T>,
    ) -> Result<WorkingSet> {
        let snapshot = Snapshot::open(folder)?;
        // Its own image takes the place of each mount's.
        let image = &snapshot.manifest.guest.image;
        let attach = |index| {
            let path = format!("/cinderbox-mount-{index}");
            let mount = Mount { image: image.name.clone(), len: image.len, crc32: image.crc32, path, digest: None };
            Attachment::open(mount, folder.join(IMAGE_FILE))
        };
        let mounts = (0..self.disks).map(attach).collect::<Result<_>>()?;
        let (instance, connection) = self.start(kvm, Source::Restore(snapshot.into()).with_new_mounts(mounts))?;
        let _kept = work(&instance, connection)?;
        instance.close_network(false);
        let touched = instance.vm.touched()?;
        // Pages that are still mapped could not be cached anew, in huge pages.
        instance.vm.monitor.kill_and_wait();
        Ok(WorkingSet { program: program.into(), ..touched })
    }

    /// A template serves later runs too, so this run's limits and grants do not apply to it.
    fn start(&self, kvm: &File, source: Source) -> Result<(Arc<Instance>, Connection)> {
        let limits = Limits { pids: None, cpu_time: None, ..self.options.limits() };
        Instance::start(
            self.store,
            kvm,
            source,
            Spec { limits, ca_pem: self.ca.as_ref().map(Ca::pem), ..Spec::default() },
        )
    }

    /// Runs `argv` to its exit status. It may fail, as long as the guest survives it.
    fn warm(&self, instance: &Arc<Instance>, connection: Connection, argv: &[&str]) -> Result<(u8, Process)> {
        // The image's programs are untrusted too.
        let command = Command { timeout: Some(self.options.limits().timeout), ..Command::new(argv) };
        let mut process = instance.wake_and_run(connection, &command)?;
        let report = process.finish(&mut std::io::sink(), &mut std::io::sink());
        if report.ending == Ending::TimeLimit {
            return Err(Error::new(ErrorKind::GuestCrash, "the guest hung while it was warmed", "use --cold"));
        }
        instance.vm.monitor.ending().map_or(Ok((report.status, process)), Err)
    }
}

/// The end of a template's name: what this program and the store's kernel, if it is used, put into it.
fn generation(stores_kernel: Option<&Metadata>) -> String {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), INITRAMFS.hash, FORMAT_VERSION, vm::command_line(true, true, 0)).hash(&mut hasher);
    stores_kernel.map(|kernel| (kernel.len(), kernel.mtime(), kernel.mtime_nsec())).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Removes the templates of other versions and of replaced kernels. Those over a week old go too: their host or their
/// user's kernel may be gone, and one that is still wanted is quickly built again.
pub fn remove_old(store: &Store) -> Result<staging::Swept> {
    const WEEK: Duration = Duration::from_secs(7 * 86_400);
    let current = [generation(None), generation(store.kernel().metadata().ok().as_ref())];
    let is_old = |folder: &PathBuf| {
        let is_current = current.iter().any(|generation| folder.to_string_lossy().ends_with(generation));
        let built = folder.join(STATE_FILE).metadata().and_then(|state| state.modified());
        built.is_ok_and(|built| !is_current || built.elapsed().is_ok_and(|age| age > WEEK))
    };
    let mut old = Vec::new();
    for image in entries(&store.root().join("images"))? {
        old.extend(entries(&image.join("templates"))?.into_iter().filter(is_old));
    }
    Ok(old.iter().map(|folder| staging::discard(store, folder)).collect())
}
