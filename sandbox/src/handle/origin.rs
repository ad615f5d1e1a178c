//! The snapshot that a sandbox started from, against which `diff` compares its workspace.
//!
//! The sandbox has links of its own to that snapshot's files. Only a guest can read them, so each `diff` starts one.

use std::path::Path;
use std::sync::Arc;

use cinderbox_snapshot::{STATE_FILE, Snapshot};

use super::Sandbox;
use crate::agent::Transport;
use crate::base::Result;
use crate::instance::{Instance, Spec};
use crate::store::{create_folder, entries, link};
use crate::supervisor::wire::Record;
use crate::vm::{Source, host};
use crate::workspace::{GUEST_PATH, SavedWorkspace, Workspace};

/// In the folder of a sandbox or a checkpoint. A checkpoint always has it, if only empty.
const FOLDER: &str = "origin";

/// Call it when `sandbox_folder` has the files of its source.
pub fn keep(source: &Source, source_folder: &Path, sandbox_folder: &Path, has_own_workspace: bool) -> Result<()> {
    let Source::Restore(snapshot) = source else { return Ok(()) };
    // The first release did not note whether there was one.
    if has_own_workspace || snapshot.manifest.guest.has_workspace == Some(false) {
        return Ok(());
    } else if source_folder.join(FOLDER).exists() {
        return inherit(source_folder, sandbox_folder);
    }
    let origin = sandbox_folder.join(FOLDER);
    create_folder(&origin)?;
    snapshot
        .manifest
        .shared_files()
        .chain([STATE_FILE.into()])
        .try_for_each(|name| link(sandbox_folder, &origin, &name))
}

/// Gives the sandbox or the checkpoint in `to` the origin of the one in `from`.
pub fn inherit(from: &Path, to: &Path) -> Result<()> {
    let (from, to) = (from.join(FOLDER), to.join(FOLDER));
    create_folder(&to)?;
    entries(&from)?.iter().filter_map(|path| path.file_name()?.to_str()).try_for_each(|name| link(&from, &to, name))
}

impl Sandbox {
    pub(super) fn has_origin(&self) -> bool {
        self.folder().join(FOLDER).join(STATE_FILE).exists()
    }

    /// The workspace as it was in the snapshot, if that had one. The guest gets no grant, and its processes never run.
    pub(super) fn read_origin(&self) -> Result<Option<SavedWorkspace>> {
        let Record { shape, image, terms, .. } = &self.record;
        let own_path = terms.env.iter().rfind(|(name, _)| **name == b"PATH").map(|(_, path)| path.as_slice());
        let workspace = Workspace::new(&self.store, GUEST_PATH.as_ref(), shape.disk).with_search_path(own_path, image);
        let read = || {
            let source = Source::Restore(Snapshot::open(&self.folder().join(FOLDER))?.into());
            let spec = Spec { limits: terms.limits, ..Spec::default() };
            let (instance, _connection) = Instance::start(&self.store, &host::open_kvm(false)?, source, spec)?;
            let guest: Arc<dyn Transport> = instance;
            SavedWorkspace::read(workspace, &guest)
        };
        read().map_err(|error| error.prefixed(format_args!("cannot read the snapshot that {} came from", self.name())))
    }
}
