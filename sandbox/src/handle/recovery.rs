//! Reading the files of a sandbox that has no guest. The host never parses a guest's disk, so a fresh guest does.

use std::fs::File;
use std::sync::Arc;

use cinderbox_snapshot::scratch::overlay;
use cinderbox_snapshot::{Contents, Guest, IMAGE_FILE, Mount, STATE_FILE, Shape, Snapshot};

use super::{Sandbox, SandboxState, stop};
use crate::agent::Transport;
use crate::base::{Context, Error, Result};
use crate::instance::{Instance, Spec};
use crate::store::mounts::Attachment;
use crate::store::scratch;
use crate::types::Limits;
use crate::vm::{Boot, Source, host};

/// Enough to read a disk of any size.
const MEMORY: u64 = 256 << 20;

impl Sandbox {
    /// The way to the sandbox's files. If it has no guest, one is started that gets no grant and changes nothing.
    pub(super) fn reader(&self) -> Result<Arc<dyn Transport>> {
        let source = match self.info().state {
            SandboxState::Stopped if !self.is_running() => Source::Restore(Snapshot::open(self.folder())?.into()),
            SandboxState::Dead if !self.record.is_lost() => self.remains()?,
            _ => return Ok(self.remote.clone()),
        };
        let spec =
            Spec { limits: Limits { pids: None, cpu_time: None, ..self.record.terms.limits }, ..Spec::default() };
        let started = host::open_kvm(false).and_then(|kvm| Instance::start(&self.store, &kvm, source, spec));
        Ok(started.map_err(|error| error.prefixed(format_args!("cannot read the disk of {}", self.name())))?.0)
    }

    /// A boot on the disk of a dead sandbox, as far as that was written.
    fn remains(&self) -> Result<Source> {
        let (folder, record) = (self.folder(), &self.record);
        let _lock = stop::retry(&self.remote, || self.remote.folder.lock())?;
        let files =
            scratch::list(folder)?.iter().map(|path| File::open(path).on("open", path)).collect::<Result<Vec<_>>>()?;
        if files.is_empty() {
            let message = format!("the sandbox {} is dead, and the cinderbox that ran it kept no disk", self.name());
            return Err(Error::invalid(message, format!("remove it with `cinderbox rm {}`", self.name())));
        }
        let base =
            if folder.join(STATE_FILE).exists() { Snapshot::open(folder)?.contents } else { Contents::default() };
        base.verify()?;
        let guest = Guest {
            image: record.image.clone(),
            protocol: cinderbox_protocol::VERSION,
            working_sets: Vec::new(),
            cpu_baseline: None,
            has_workspace: None,
            mounts: None,
        };
        let image = File::open(folder.join(IMAGE_FILE)).on("open the image in", folder)?;
        let boot =
            Boot::new(Shape { cpus: 1, memory: MEMORY, ..record.shape }, self.store.open_kernel(None)?, image, guest);
        let mounts = record.mounts.iter().flatten().cloned().enumerate();
        let mounts = mounts.map(|(index, mount)| Attachment::open(mount, folder.join(Mount::file_name(index))));
        let used_disk = Some(overlay(record.shape, &base, files)?);
        Ok(Source::Boot(Box::new(Boot { used_disk, mounts: mounts.collect::<Result<_>>()?, ..boot })))
    }
}
