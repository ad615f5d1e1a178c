//! What a guest starts from.

use std::ops::Deref;

use cinderbox_snapshot::{Guest, Mount, Shape, Snapshot};

use super::Boot;
use crate::store::mounts::Attachment;

pub enum Source {
    Boot(Box<Boot>),
    Restore(Box<Restore>),
}

/// A snapshot as it is stored, and the mounts that this start adds to its own.
#[derive(Debug)]
pub struct Restore {
    pub snapshot: Snapshot,
    pub new_mounts: Vec<Attachment>,
}

impl Source {
    /// The guest as it was saved, without the [`new_mounts`](Self::new_mounts).
    pub fn machine(&self) -> (Shape, &Guest) {
        match self {
            Self::Boot(boot) => (boot.shape, &boot.guest),
            Self::Restore(snapshot) => (snapshot.manifest.shape, &snapshot.manifest.guest),
        }
    }

    pub fn new_mounts(&self) -> &[Attachment] {
        match self {
            Self::Boot(boot) => &boot.mounts,
            Self::Restore(restore) => &restore.new_mounts,
        }
    }

    pub fn with_new_mounts(mut self, mounts: Vec<Attachment>) -> Self {
        match &mut self {
            Self::Boot(boot) => boot.mounts = mounts,
            Self::Restore(restore) => restore.new_mounts = mounts,
        }
        self
    }

    /// All that the guest will have, in the order of their slots.
    pub fn mounts(&self) -> Vec<Mount> {
        self.machine().1.mounts().iter().chain(self.new_mounts().iter().map(|new| &new.mount)).cloned().collect()
    }
}

impl From<Snapshot> for Box<Restore> {
    fn from(snapshot: Snapshot) -> Self {
        Self::new(Restore { snapshot, new_mounts: Vec::new() })
    }
}

impl Deref for Restore {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}
