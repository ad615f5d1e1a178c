//! The store: one folder with the kernel, images and their templates, snapshots and named sandboxes.
//!
//! Whatever has a name in it is a whole folder, built under `tmp` and named by one rename. Large files are shared
//! by hard links, so the file system counts their users and no lock guards their removal.

pub mod archive;
pub mod embedded;
mod health;
pub mod image;
pub mod installed;
mod kernel;
pub mod mounts;
pub mod page_cache;
pub mod registry;
pub mod scratch;
pub mod sealed;
pub mod setup;
pub mod snapshots;
pub mod spawn;
pub mod staging;
pub mod working_sets;

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{LayerId, LayerWriter};

use crate::base::{Context, Error, Result, random, random_name};

/// Where cinderbox keeps its state. Any number of processes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
    pub(crate) supervisor: Option<PathBuf>,
}

impl Store {
    /// The user's store: `$CINDERBOX_HOME`, or `cinderbox` in the XDG data folder.
    pub fn open() -> Result<Self> {
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = || variable("XDG_DATA_HOME").filter(|path| path.is_absolute());
        let home = || variable("HOME").map(|home| home.join(".local/share"));
        match variable("CINDERBOX_HOME").or_else(|| Some(data().or_else(home)?.join("cinderbox"))) {
            Some(root) => Self::at(root),
            None => Err(Error::invalid("there is no place for the store: HOME is not set", "set CINDERBOX_HOME")),
        }
    }

    /// The store in `root`. The folder is created when something is first stored.
    pub fn at(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        Ok(Self { root: std::path::absolute(root).on("find the store", root)?, supervisor: None })
    }

    /// Has `program`, such as `/usr/bin/cinderbox`, supervise the named sandboxes that are started through this value.
    /// It must be built with this library. The default is the calling program, so a shared library has to name one.
    pub fn with_supervisor(self, program: impl AsRef<Path>) -> Result<Self> {
        let program = program.as_ref();
        Ok(Self { supervisor: Some(program.canonicalize().on("find the supervisor's program", program)?), ..self })
    }

    /// The store's folder, as an absolute path.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A folder of the store, created if it is missing.
    pub(crate) fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        create_folder(&path)?;
        Ok(path)
    }

    /// The names in one of the store's folders, in order.
    pub(crate) fn names(&self, folder: &str) -> Result<Vec<String>> {
        let paths = entries(&self.root.join(folder))?;
        let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
        Ok(names.filter(|name| check_name(folder, name).is_ok()).map(Into::into).collect())
    }

    /// A file with no name, which vanishes with its last descriptor however its user ends.
    pub(crate) fn scratch_file(&self) -> Result<File> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600);
        if let Ok(file) = options.clone().custom_flags(libc::O_TMPFILE).open(&self.root) {
            return Ok(file);
        }
        // NFS, for one, has no such files.
        let path = self.folder("tmp")?.join(format!("scratch-{}", random_name()));
        let file = options.create_new(true).open(&path).on("create the scratch disk in", &self.root)?;
        ignore_missing(fs::remove_file(&path)).on("remove", &path)?;
        Ok(file)
    }
}

/// A name is a file name, a host name and a shell word at once.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<()> {
    let allowed = |(index, byte): (usize, u8)| byte.is_ascii_alphanumeric() || index > 0 && b"._-".contains(&byte);
    if (1..=63).contains(&name.len()) && name.bytes().enumerate().all(allowed) {
        return Ok(());
    }
    let remedy = "use 1 to 63 letters, digits, dots, dashes and underscores, and begin with a letter or digit";
    Err(Error::invalid(format!("{:.100} cannot name a {kind}", format!("{name:?}")), remedy))
}

/// Creates `path` and its parents, for their owner alone.
pub(crate) fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).on("create", path)
}

/// Gives the file `name` in `from` a second name in `to`.
pub(crate) fn link(from: &Path, to: &Path, name: &str) -> Result<()> {
    fs::hard_link(from.join(name), to.join(name)).on("link", &from.join(name))
}

pub(crate) fn new_layer(folder: &Path) -> Result<LayerWriter> {
    LayerWriter::create(folder, LayerId(u64::from_le_bytes(random()))).on("write to", folder)
}

/// The entries of a folder that may not exist, in order.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.on("list", folder)?,
    };
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>().on("list", folder)?;
    paths.sort();
    Ok(paths)
}

pub(crate) fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Opens a lock file, and creates it if need be.
pub(crate) fn open_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// The lock is held until the file is closed.
pub(crate) fn wait_for_lock(path: &Path) -> Result<File> {
    open_lock(path).and_then(|lock| lock.lock().map(|()| lock)).on("lock", path)
}
