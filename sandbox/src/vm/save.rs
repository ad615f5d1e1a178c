//! Saving a guest's memory, disk and machine state as layers.

use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use cinderbox_snapshot::{Caps, Contents, Layer, Manifest, Space, WorkingSet, changes};
use cinderbox_vmm::control::{Base, Command, Event};
use minicbor::bytes::ByteVec;

use super::Vm;
use crate::agent::{TimedSocket, Transport};
use crate::base::{Context, Error, Result, lock, now};
use crate::store::new_layer;

/// What a pause took besides pages.
pub struct Capture {
    machine: ByteVec,
    earlier_layers: Vec<Layer>,
}

impl Vm {
    /// Pauses the guest for as long as it takes to store its changes, as a new layer in `folder`. Returns the rest of
    /// its state, for [`manifest`](Self::manifest).
    pub fn capture(&self, folder: &Path) -> Result<Capture> {
        let mut base = lock(&self.base);
        let (layer, scratch) = (new_layer(folder)?, self.store.scratch_file()?);
        let (ours, theirs) = UnixStream::pair().to("create a socket")?;

        self.monitor.send(&Command::Save, &[theirs.as_fd()])?;
        drop(theirs);
        // Slow disks get a second for every 10 MiB that could have changed.
        let allowance = Duration::from_secs((self.shape.memory + self.shape.disk) / (10 << 20));
        let deadline = Instant::now().checked_add(self.timeout().saturating_add(allowance));
        let mut stream = BufReader::with_capacity(16 << 10, TimedSocket { socket: ours.into(), deadline });
        let received = changes::receive(&mut stream, self.shape, &base, layer);
        drop(stream);
        let machine = self.monitor.wait(|state| match state.answer.take() {
            Some(Event::Saved(machine)) => Some(machine),
            _ => None,
        })?;
        let received = received.map_err(|error| match error {
            cinderbox_snapshot::Error::Io(error) => Error::io(format_args!("write to {}", folder.display()), &error),
            other => other.into(),
        });
        // The guest waits only for as much compaction as it takes to map the result.
        match received.and_then(|contents| compact(contents, Caps::FORMAT, folder)) {
            Ok(contents) => {
                let files: Vec<_> = [&scratch].into_iter().chain(contents.files()).map(AsFd::as_fd).collect();
                self.monitor.send(&Command::Rebase(Base::of(&contents)), &files)?;
                Ok(Capture { machine, earlier_layers: std::mem::replace(&mut *base, contents).layers() })
            }
            Err(error) => self.monitor.send(&Command::Resume, &[]).and(Err(error)),
        }
    }

    /// Finishes the latest capture while the guest runs on. The next one moves the guest onto what is compacted here.
    pub fn manifest(&self, folder: &Path, Capture { machine, earlier_layers }: Capture) -> Result<Manifest> {
        let mut base = lock(&self.base);
        *base = compact(base.clone(), Caps::SAVED, folder)?;
        let [memory, disk] = [Space::Memory, Space::Disk].map(|space| base.table(space).clone());
        let (shape, guest, saved_at) = (self.shape, self.guest.clone(), now().as_secs());
        let layers = base.layers();
        let added_pages = layers.iter().filter(|layer| !earlier_layers.contains(layer)).map(|layer| layer.pages).sum();
        Ok(Manifest { shape, layers, memory, disk, machine, guest, saved_at, added_pages })
    }

    /// Lays the latest capture out for the fastest restore, which takes a copy of all of it.
    pub fn align(&self, folder: &Path) -> Result<()> {
        let mut base = lock(&self.base);
        *base = base.align(self.shape.pages(Space::Memory), new_layer(folder)?).on("write to", folder)?;
        Ok(())
    }

    /// The pages that a guest restored for recording has touched.
    pub fn touched(&self) -> Result<WorkingSet> {
        self.monitor.send(&Command::Touched, &[])?;
        let set = self.monitor.wait(|state| match state.answer.take() {
            Some(Event::Touched(set)) => Some(set),
            _ => None,
        })?;
        set.check(self.shape.pages(Space::Memory))?;
        Ok(set)
    }
}

fn compact(contents: Contents, tolerated: Caps, folder: &Path) -> Result<Contents> {
    if !contents.exceeds(tolerated) {
        return Ok(contents);
    }
    contents.compact(Caps::SAVED, new_layer(folder)?).on("write to", folder)
}
