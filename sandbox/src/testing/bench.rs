//! What the benchmark needs to run the same guest under another monitor.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_rootfs::source::Digest;
use cinderbox_snapshot::{IMAGE_FILE, Image};

use crate::agent::{Connection, Process, Transport, wake_request};
use crate::base::{Context, Error, ErrorKind, Result};
pub use crate::instance::template::SETTLING_TIME;
use crate::instance::{HOSTNAME, template};
pub use crate::store::embedded::INITRAMFS;
use crate::store::staging::Staging;
use crate::store::{Store, create_folder, entries, image, installed};
use crate::types::{Command, DEFAULT_IMAGE, Limits, Options};
use crate::vm;
use crate::vm::host;
pub use crate::vm::host::Platform;

/// A store of its own with another's kernel and default image. It goes when dropped, or else with the next `gc`.
#[derive(Debug)]
pub struct BenchStore {
    pub store: Store,
    pub kernel: PathBuf,
    pub image: PathBuf,
    pub templates: PathBuf,
    pub disk_size: u64,
    info: Image,
    staging: Staging,
}

impl BenchStore {
    pub fn within(outer: &Store) -> Result<Self> {
        // This says what is missing, and keeps the other monitor off a KVM that cannot run the kernel.
        drop((host::open_kvm(false)?, outer.open_kernel(None)?));
        installed::adopt(outer, &Options::default())?;
        let original = image::find(outer, DEFAULT_IMAGE)?;
        let staging = Staging::new(outer)?;
        let store = Store::at(staging.path().join("store"))?;
        let files = entries(&original)?.into_iter().filter(|path| path.is_file());
        for path in files.chain([outer.kernel(), image::tag(outer, DEFAULT_IMAGE)]) {
            let twin = store.root().join(path.strip_prefix(outer.root()).expect("it lies in the store"));
            create_folder(twin.parent().expect("it lies in the store"))?;
            std::fs::hard_link(&path, &twin).on("link", &path)?;
        }
        let folder = image::find(&store, DEFAULT_IMAGE)?;
        Ok(Self {
            kernel: store.kernel(),
            image: folder.join(IMAGE_FILE),
            templates: folder.join("templates"),
            disk_size: Options::default().shape()?.disk,
            info: image::info(&folder)?,
            store,
            staging,
        })
    }

    /// A place for other files, on the store's file system.
    pub fn folder(&self) -> PathBuf {
        self.staging.path()
    }

    /// The guest kernel's SHA-256.
    pub fn kernel_hash(&self) -> Result<String> {
        Ok(Digest::of(&std::fs::read(&self.kernel).on("read", &self.kernel)?).to_string())
    }

    /// The checksum that the store has on record for the image. Hashing all of it would take an emulator a minute.
    pub fn image_hash(&self) -> String {
        format!("crc32:{:08x}", self.info.crc32)
    }

    /// Starts `command` over a `socket` that leads to the agent, with the same code as `run` and `exec`.
    pub fn start(&self, socket: UnixStream, wake: bool, command: &Command) -> Result<Process> {
        let wake = wake.then(|| wake_request(HOSTNAME, &Limits::default(), None));
        let connection = Connection::new(socket, Arc::new(Foreign));
        Process::start(Arc::new(Foreign), connection, wake, command.request(&self.info, &[])?, None)
    }
}

/// Asks of the agent at the end of `socket` what a template does after its [`warm_up`].
pub fn settle(socket: UnixStream) -> bool {
    Connection::new(socket, Arc::new(Foreign)).is_answered(cinderbox_protocol::Request::Settle)
}

/// The guest kernel's command line, less the devices, which each monitor names for itself.
pub fn command_line(for_template: bool) -> String {
    vm::command_line(for_template, true, 0).replace(&cinderbox_vmm::device_arguments(0), "")
}

/// What a template runs before it is left alone for [`SETTLING_TIME`] and saved.
pub fn warm_up() -> impl Iterator<Item = Command> {
    template::PROGRAMS.into_iter().chain([template::FLUSH]).map(Command::new)
}

/// How long the other monitor and its guest may take to answer.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// A guest of which this library has only one connection.
struct Foreign;

impl Transport for Foreign {
    fn open_socket(&self) -> Result<UnixStream> {
        Err(Error::new(ErrorKind::Invalid, "another monitor runs this guest", ""))
    }

    fn timeout(&self) -> Duration {
        TIMEOUT
    }
}
