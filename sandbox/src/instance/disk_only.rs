//! Reducing a saved guest to its disk.
//!
//! The saved disk is not enough: it has no journal, and the latest writes are still in memory. So a copy of the guest,
//! whose processes never run, is shut down first.

use std::path::Path;

use cinderbox_protocol::Request;
use cinderbox_snapshot::{Manifest, Snapshot};

use super::{Instance, Spec};
use crate::base::{Context, Result};
use crate::store::Store;
use crate::types::Limits;
use crate::vm::{Source, host};

/// `keep` replaces the state in `folder`, whose new layers are there by then. Only then do the old ones go.
pub fn drop_memory(
    store: &Store,
    folder: &Path,
    limits: Limits,
    keep: impl FnOnce(&Manifest) -> Result<()>,
) -> Result<()> {
    let snapshot = Snapshot::open(folder)?;
    let earlier = snapshot.manifest.clone();
    if !earlier.has_memory() {
        // An earlier call may have been cut short just before this.
        return earlier.remove_unused_layers(folder).on("clean", folder);
    }
    let captured = capture_disk(store, folder, snapshot, limits);
    let manifest = captured.inspect_err(|_| _ = earlier.remove_unused_layers(folder))?;
    keep(&manifest)?;
    manifest.remove_unused_layers(folder).on("clean", folder)
}

fn capture_disk(store: &Store, folder: &Path, snapshot: Snapshot, limits: Limits) -> Result<Manifest> {
    let spec = Spec { limits: Limits { pids: None, cpu_time: None, ..limits }, ..Spec::default() };
    let (copy, mut agent) = Instance::start(store, &host::open_kvm(false)?, Source::Restore(snapshot.into()), spec)?;
    agent.send(&[Request::ShutDown])?;
    agent.expect_done()?;
    copy.vm.capture_disk(folder)
}
