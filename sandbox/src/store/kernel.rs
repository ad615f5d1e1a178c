//! The store's kernel, and the checksum that lies beside it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Store;
use super::setup::copy_with_time;
use super::staging::{self, Staging};
use crate::base::{Context, Error, ErrorKind, Result};

impl Store {
    pub(crate) fn kernel(&self) -> PathBuf {
        self.root.join("kernel/vmlinux")
    }

    /// Opens the user's `own` kernel, or else the store's.
    pub(crate) fn open_kernel(&self, own: Option<&Path>) -> Result<File> {
        let Some(path) = own else {
            let kernel = File::open(self.kernel()).on("open the guest kernel", &self.kernel());
            return kernel.map_err(|error| match error.kind() {
                ErrorKind::NotFound => error.with_remedy("build it with `cinderbox setup`"),
                _ => error,
            });
        };
        // Opening a FIFO would wait for ever.
        if !path.metadata().on("open the kernel", path)?.is_file() {
            return Err(Error::invalid(
                format!("the kernel {} is not a file", path.display()),
                "give --kernel a vmlinux",
            ));
        }
        File::open(path).on("open the kernel", path)
    }

    /// Reads the store's guest kernel, if it has one, and compares it with its checksum. [`setup`](Self::setup) mends it.
    ///
    /// A kernel that the first release stored has no checksum until the next `setup`, and passes.
    pub fn verify_kernel(&self) -> Result<()> {
        // A package's kernel has its checksum in the package.
        let Ok(path) = self.kernel().canonicalize() else { return Ok(()) };
        let is_ours = !self.kernel().is_symlink();
        verify(&path, if is_ours { "run `cinderbox setup` again" } else { "install cinderbox's package again" })
    }

    /// Copies the kernel that was `built` into the store, unless a whole copy is there.
    pub(super) fn install_kernel(&self, built: &Path) -> Result<()> {
        verify(built, "remove its folder, and run `cinderbox setup` again")?;
        let wanted = checksum_of(built)?;
        // A cache that cannot be written to only goes unchecked.
        if !checksum_file(built).exists() {
            let _ = self.write_checksum(built, &wanted);
        }
        let kernel = self.kernel();
        if kernel.is_symlink() || !checksum_of(&kernel).is_ok_and(|found| found == wanted) {
            let staging = Staging::new(self)?;
            let copy = staging.path().join("vmlinux");
            copy_with_time(built, &copy)?;
            self.folder("kernel")?;
            fs::rename(&copy, &kernel).on("create", &kernel)?;
        }
        if !fs::read_to_string(checksum_file(&kernel)).is_ok_and(|recorded| recorded == wanted) {
            self.write_checksum(&kernel, &wanted).on("create", &checksum_file(&kernel))?;
        }
        Ok(())
    }

    fn write_checksum(&self, kernel: &Path, checksum: &str) -> io::Result<()> {
        let draft = kernel.with_extension("new");
        fs::write(&draft, checksum)?;
        staging::sync(&draft)?;
        fs::rename(&draft, checksum_file(kernel))?;
        staging::sync(kernel.parent().unwrap_or(&self.root))
    }
}

fn verify(kernel: &Path, remedy: &str) -> Result<()> {
    let recorded = match fs::read(checksum_file(kernel)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other.on("read", &checksum_file(kernel))?,
    };
    if recorded == checksum_of(kernel)?.as_bytes() {
        return Ok(());
    }
    let message = format!("the kernel {} is damaged: it does not match its checksum", kernel.display());
    Err(Error::new(ErrorKind::Host, message, remedy))
}

fn checksum_file(kernel: &Path) -> PathBuf {
    kernel.with_extension("crc32")
}

/// As its file holds it.
fn checksum_of(kernel: &Path) -> Result<String> {
    let crc32 = File::open(kernel).and_then(|file| cinderbox_snapshot::checksum(&file)).on("read", kernel)?;
    Ok(format!("{crc32:08x}\n"))
}
