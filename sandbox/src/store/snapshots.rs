//! Named snapshots: `snapshots/NAME` in the store.

use std::path::{Path, PathBuf};

use cinderbox_snapshot::{ARCHITECTURE, Manifest, PAGE, Snapshot};
use serde::Serialize;

use super::{Store, check_name, staging, working_sets};
use crate::base::{Context, Error, ErrorKind, Result, one_line};
use crate::store::staging::Staging;
use crate::types::Mount;

/// A snapshot in the store. As JSON, this is what `cinderbox snapshot inspect` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its name in the store.
    pub name: String,
    /// The name of the image that its guest booted from.
    pub image: String,
    /// The images that its guest has mounted, by the names that they had then.
    pub mounts: Vec<Mount>,
    /// The version of its format.
    pub format: u32,
    /// That of its guest, such as `x86_64`.
    pub architecture: String,
    /// How many vCPUs it has.
    pub cpus: u8,
    /// Such as `x86-64-v3`.
    pub cpu_baseline: Option<String>,
    /// The size of the guest's memory.
    pub memory_bytes: u64,
    /// The size of its scratch disk.
    pub disk_bytes: u64,
    /// Seconds since 1970.
    pub saved_at: u64,
    /// What its save or import added to the store, the image aside.
    pub added_bytes: u64,
    /// The size of all its layers, which other snapshots may share. The image and the mounts are not counted.
    pub total_bytes: u64,
    /// How many files hold its pages.
    pub layers: usize,
    /// How many runs of pages its memory and disk are made of.
    pub extents: usize,
}

impl Store {
    /// The names of all snapshots, in order.
    pub fn snapshots(&self) -> Result<Vec<String>> {
        self.names("snapshots")
    }

    /// Checks the snapshot's state, and the lengths of its other files.
    pub fn snapshot(&self, name: &str) -> Result<SnapshotInfo> {
        let manifest = open(self, name)?.1.manifest;
        let format = manifest.format();
        let Manifest { shape, layers, memory, disk, guest, saved_at, added_pages, architecture, .. } = manifest;
        Ok(SnapshotInfo {
            name: name.into(),
            image: one_line(&guest.image.name),
            mounts: guest.mounts().iter().map(Mount::describe).collect(),
            format,
            architecture: architecture.unwrap_or_else(|| ARCHITECTURE.into()),
            cpus: shape.cpus,
            cpu_baseline: guest.cpu_baseline.map(|level| level.to_string()),
            memory_bytes: shape.memory,
            disk_bytes: shape.disk,
            saved_at,
            added_bytes: added_pages.saturating_mul(PAGE),
            total_bytes: layers.iter().map(|layer| layer.pages * PAGE).sum(),
            layers: layers.len(),
            extents: memory.extents().len() + disk.extents().len(),
        })
    }

    /// Reads all of the snapshot's memory, disk, image and mounts, and compares them with their checksums.
    pub fn verify_snapshot(&self, name: &str) -> Result<()> {
        open(self, name)?.1.verify().map_err(|error| refusal(name, error.into()))
    }

    /// Sandboxes and snapshots that came from it stay whole.
    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        let removed = staging::discard(self, &folder(self, name)?);
        working_sets::remove(self, name);
        removed.map_err(|error| if error.kind() == ErrorKind::NotFound { missing(name) } else { error })
    }
}

/// The snapshot `name`, and its folder.
pub fn open(store: &Store, name: &str) -> Result<(PathBuf, Snapshot)> {
    let folder = folder(store, name)?;
    let opened = staging::replace::read_whole(&folder, || Snapshot::open(&folder));
    match opened.map_err(Error::from).and_then(|it| check_agent(&it.manifest).map(|()| it)) {
        Ok(snapshot) => Ok((folder, snapshot)),
        Err(_) if !folder.exists() => Err(missing(name)),
        Err(error) => Err(refusal(name, error)),
    }
}

pub fn check_agent(manifest: &Manifest) -> Result<()> {
    match manifest.guest.protocol {
        ..=cinderbox_protocol::VERSION => Ok(()),
        version => {
            let message = format!("it is too new: its agent speaks protocol version {version}");
            Err(Error::new(ErrorKind::Snapshot, message, "upgrade cinderbox"))
        }
    }
}

/// Names the snapshot in an error that is its fault.
pub fn refusal(name: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Snapshot => error.prefixed(format_args!("cannot use the snapshot {name}")),
        _ => error,
    }
}

/// Where a new snapshot `name` will go, unless the name is taken.
pub fn vacancy(store: &Store, name: &str) -> Result<PathBuf> {
    let folder = folder(store, name)?;
    if folder.exists() { Err(taken(name)) } else { Ok(folder) }
}

/// Makes the snapshot in `staging` durable, and only then gives it its name.
pub fn publish(staging: &Staging, target: &Path, name: &str) -> Result<()> {
    staging.publish(target).map_err(|error| if error.kind() == ErrorKind::Exists { taken(name) } else { error })?;
    // The folder of all snapshots may be new as well.
    let root = target.ancestors().nth(2).unwrap_or(target);
    staging::sync(root).on("write to", root)
}

pub fn folder(store: &Store, name: &str) -> Result<PathBuf> {
    check_name("snapshot", name)?;
    Ok(store.root().join("snapshots").join(name))
}

fn missing(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no snapshot {name}"), "`cinderbox snapshot ls` lists them")
}

fn taken(name: &str) -> Error {
    let remedy = format!("choose another name, save with --replace, or remove it with `cinderbox snapshot rm {name}`");
    Error::new(ErrorKind::Exists, format!("there is a snapshot {name} already"), remedy)
}
