//! Saving a guest's memory, disk and machine state as layers.

use std::io::BufReader;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use cinderbox_snapshot::{
    ARCHITECTURE, Caps, Contents, Layer, LayerId, LayerWriter, Manifest, PAGE, STATE_FILE, Space, WorkingSet, changes,
    read_manifest, remove_layers, split_at_huge_pages,
};
use cinderbox_vmm::control::{Base, Command, Event};
use minicbor::bytes::ByteVec;

use super::Vm;
use super::monitor::socket_pair;
use crate::agent::{TimedSocket, Transport};
use crate::base::{Context, Error, Result, lock, now};
use crate::store::{new_layer, page_cache, scratch};

/// Shorter runs of changes are mostly the kernel's, and soon change again.
const SHORTEST_SHARE: u64 = 16;
/// Each may add two mappings to the monitor.
const MAX_SHARES: usize = 4096;
const LONGEST_REST: Duration = Duration::from_millis(5);

/// What a pause took besides pages.
pub struct Capture {
    machine: ByteVec,
    earlier_layers: Vec<Layer>,
    /// Whoever closes a removed layer last has to free it, and the monitor would do that in the pause.
    released: Contents,
}

/// The layers beneath a guest, and those that have left it unchecked.
///
/// Damage in a layer spreads: compaction copies it, and the guest writes back what it has read. The layer's own
/// checksum shows that in every snapshot that has the layer. So no snapshot is made without it until it is found whole.
#[derive(Default)]
pub struct Chain {
    contents: Contents,
    dropped: Contents,
    /// What the guest was restored from or last moved onto. Compaction may have removed some of it since.
    mapped: Contents,
    /// A layer that counts as part of the next capture.
    copied_ahead: Option<LayerId>,
}

impl Chain {
    pub fn new(contents: Contents) -> Self {
        Self { mapped: contents.clone(), contents, ..Self::default() }
    }

    fn advance(&mut self, next: Contents) {
        self.dropped.keep_dropped(&self.contents, &next);
        self.contents = next;
    }

    /// A damaged layer stays, and so fails every later save too.
    fn verify_dropped(&mut self) -> Result<()> {
        self.dropped.verify().map_err(|error| {
            let remedy = "take what you need out of the sandbox with `cinderbox cp`, check it, and start a new one";
            Error::from(error).prefixed("it runs on damaged data from the store").with_remedy(remedy)
        })?;
        self.dropped = Contents::default();
        Ok(())
    }
}

impl Vm {
    /// Stores the guest's changes as a new layer in `folder` while it runs, if they are many. A
    /// [`capture`](Self::capture) right after this then has little left to do.
    pub fn copy_ahead(&self, folder: &Path) -> Result<()> {
        let (mut base, layer) = (lock(&self.base), new_layer(folder)?);
        let (id, _) = layer.position();
        let copied = self.receive(self.request_changes(&Command::CopyAhead)?, &base.contents, layer, folder);
        let copied = copied.map_err(|error| self.monitor.ending().unwrap_or(error))?;
        let pages = copied.layers().iter().find(|layer| layer.id == id).map(|layer| layer.pages);
        // Once adopted, the layer stays even if the capture fails, and that may have to store as much again.
        let has_room = |pages: u64| {
            rustix::fs::statvfs(folder).is_ok_and(|disk| disk.f_bavail * disk.f_frsize >= 2 * pages * PAGE)
        };
        // The monitor takes only so many layers and extents. Without this layer, the capture starts again.
        if !pages.is_some_and(has_room) || copied.exceeds(Caps::FORMAT) {
            let _ = std::fs::remove_file(folder.join(id.file_name()));
            return Ok(());
        }
        self.monitor.send(&Command::Adopt(Base::of(&copied)), &copied.files().map(AsFd::as_fd).collect::<Vec<_>>())?;
        base.advance(copied);
        base.copied_ahead = Some(id);
        let extents = base.contents.table(Space::Memory).extents().iter();
        let long = extents.filter(|extent| extent.layer == id && extent.len >= SHORTEST_SHARE);
        let parts = long.flat_map(|extent| split_at_huge_pages(extent.start..extent.start + extent.len));
        let began = Instant::now();
        parts.take(MAX_SHARES).take_while(|_| began.elapsed() < self.timeout()).try_for_each(|pages| self.share(pages))
    }

    /// Comparing and freeing pages takes a pause. This makes it a short one, and then lets the guest run as long.
    fn share(&self, pages: Range<u64>) -> Result<()> {
        let began = Instant::now();
        self.monitor.send(&Command::Share(pages), &[])?;
        self.monitor.wait(|state| state.answer.take_if(|answer| matches!(answer, Event::Shared)))?;
        std::thread::sleep(began.elapsed().min(LONGEST_REST));
        Ok(())
    }

    /// Pauses the guest for as long as it takes to store its changes, as a new layer in `folder`. Returns the rest of
    /// its state, for [`manifest`](Self::manifest).
    pub fn capture(&self, folder: &Path) -> Result<Capture> {
        let mut base = lock(&self.base);
        let scratch = if self.keeps_scratch { scratch::create(folder) } else { self.store.scratch_file() }?;
        let (machine, received) = self.pause(&base.contents, folder)?;
        // The guest waits only for as much compaction as it takes to map the result.
        let mappable = received.and_then(|contents| match contents.exceeds(Caps::FORMAT) {
            true => Ok((compact(&contents, folder)?, contents)),
            false => Ok((contents.clone(), contents)),
        });
        match mappable {
            Ok((contents, uncompacted)) => {
                let files: Vec<_> = [&scratch].into_iter().chain(contents.files()).map(AsFd::as_fd).collect();
                if let Err(error) = self.monitor.send(&Command::Rebase(Base::of(&contents)), &files) {
                    return self.monitor.send(&Command::Resume, &[]).and(Err(error));
                }
                let (mut earlier_layers, copied_ahead) = (base.contents.layers(), base.copied_ahead.take());
                earlier_layers.retain(|layer| Some(layer.id) != copied_ahead);
                let released = std::mem::replace(&mut base.mapped, contents.clone());
                base.advance(uncompacted);
                base.advance(contents);
                Ok(Capture { machine, earlier_layers, released })
            }
            Err(error) => self.monitor.send(&Command::Resume, &[]).and(Err(error)),
        }
    }

    /// Like a capture and its manifest, but the guest stays paused while `keep` stores that, and for good if it succeeds.
    /// So nothing is done or promised that the snapshot lacks.
    pub fn capture_last(&self, folder: &Path, keep: impl FnOnce(Manifest) -> Result<()>) -> Result<()> {
        let base = lock(&self.base);
        let (machine, received) = self.pause(&base.contents, folder)?;
        let kept = received.and_then(|contents| {
            let mut last = Chain { dropped: base.dropped.clone(), ..Chain::new(base.contents.clone()) };
            last.advance(contents);
            keep(self.complete(&mut last, folder, machine, &base.contents.layers())?)
        });
        let Err(error) = kept else { return Ok(()) };
        // The guest may need the room. The folder's state may be the new one already, and keeps its layers.
        let named = match read_manifest(folder) {
            Ok(manifest) => Some(manifest.layers),
            Err(_) => (!folder.join(STATE_FILE).exists()).then(Vec::new),
        };
        if let Some(named) = named {
            let _ = remove_layers(folder, &[named, base.contents.layers()].concat());
        }
        self.monitor.send(&Command::Resume, &[]).and(Err(error))
    }

    /// Stores the disk alone, in one new layer in `folder`. The guest stays paused.
    pub fn capture_disk(&self, folder: &Path) -> Result<Manifest> {
        let mut base = lock(&self.base);
        let contents = self.pause(&base.contents, folder)?.1?;
        let disk = contents.without_memory().flatten(new_layer(folder)?).on("write to", folder)?;
        base.advance(contents);
        base.advance(disk);
        let mut manifest = self.complete(&mut base, folder, Vec::new().into(), &[])?;
        manifest.guest.working_sets = Vec::new();
        Ok(manifest)
    }

    /// Returns the machine's state and its contents. Even if those could not be stored, the guest is then paused.
    fn pause(&self, base: &Contents, folder: &Path) -> Result<(ByteVec, Result<Contents>)> {
        let layer = new_layer(folder)?;
        let received = self.receive(self.request_changes(&Command::Save)?, base, layer, folder);
        let machine = self.monitor.wait(|state| match state.answer.take() {
            Some(Event::Saved(machine)) => Some(machine),
            _ => None,
        })?;
        Ok((machine, received))
    }

    fn request_changes(&self, command: &Command) -> Result<UnixStream> {
        let (ours, theirs) = socket_pair().to("create a socket")?;
        self.monitor.send(command, &[theirs.as_fd()]).map(|()| ours)
    }

    fn receive(&self, stream: UnixStream, base: &Contents, layer: LayerWriter, folder: &Path) -> Result<Contents> {
        // Slow disks get a second for every 10 MiB that could have changed.
        let allowance = Duration::from_secs((self.shape.memory + self.shape.disk) / (10 << 20));
        let deadline = Instant::now().checked_add(self.timeout().saturating_add(allowance));
        let mut stream = BufReader::with_capacity(16 << 10, TimedSocket { socket: stream.into(), deadline });
        changes::receive(&mut stream, self.shape, base, layer.reserving(page_cache::reserve)).map_err(|error| {
            match error {
                cinderbox_snapshot::Error::Io(error) => {
                    Error::io(format_args!("write to {}", folder.display()), &error)
                }
                other => other.into(),
            }
        })
    }

    /// Finishes the latest capture while the guest runs on. The next one moves the guest onto what is compacted here.
    pub fn manifest(&self, folder: &Path, capture: Capture) -> Result<Manifest> {
        let Capture { machine, earlier_layers, released } = capture;
        drop(released);
        self.complete(&mut lock(&self.base), folder, machine, &earlier_layers)
    }

    fn complete(
        &self,
        base: &mut Chain,
        folder: &Path,
        machine: ByteVec,
        earlier_layers: &[Layer],
    ) -> Result<Manifest> {
        if base.contents.exceeds(Caps::SAVED) || base.contents.has_waste() {
            base.advance(compact(&base.contents, folder)?);
        }
        base.verify_dropped()?;
        let base = &base.contents;
        let [memory, disk] = [Space::Memory, Space::Disk].map(|space| base.table(space).clone());
        let (shape, guest, saved_at) = (self.shape, self.guest.clone(), now().as_secs());
        let layers = base.layers();
        let added_pages = layers.iter().filter(|layer| !earlier_layers.contains(layer)).map(|layer| layer.pages).sum();
        let architecture = Some(ARCHITECTURE.into());
        Ok(Manifest { shape, layers, memory, disk, machine, guest, saved_at, added_pages, architecture })
    }

    /// Lays the latest capture out for the fastest restore, which takes a copy of all of it.
    pub fn align(&self, folder: &Path) -> Result<()> {
        let mut base = lock(&self.base);
        let aligned = base.contents.align(self.shape.pages(Space::Memory), new_layer(folder)?);
        base.advance(aligned.on("write to", folder)?);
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

fn compact(contents: &Contents, folder: &Path) -> Result<Contents> {
    contents.compact(Caps::SAVED, new_layer(folder)?).on("write to", folder)
}
