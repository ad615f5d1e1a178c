//! The machine's side of a save: its state, its changed pages, and moving it onto the layers that hold them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufWriter};
use std::ops::Range;
use std::os::fd::OwnedFd;

use cinderbox_snapshot::changes::{SHORTEST_GAP, Sender};
use cinderbox_snapshot::machine::{self as saved, DEVICE_LAYOUT};
use cinderbox_snapshot::{Contents, Space, byte_len};

use super::{Machine, next_file};
use crate::control::Base;
use crate::cpu::{self, Paused};
use crate::error::{Context, Result};
use crate::lock;
use crate::pagemap::Backing;
use crate::virtio::{Scratch, Transport};

/// With fewer pages than this to look at, copying ahead would save the guest little and cost the snapshot a layer.
const WORTH_COPYING_AHEAD: u64 = 4096;
/// The most pages that are copied ahead between two turns of the devices.
const TURN: u64 = 64;
/// The most pages that are compared as the guest falls asleep. One with more has little to gain.
const MAX_COMPARED: usize = 4096;

type Stream = Sender<BufWriter<File>>;

/// A first pass over the changes, while the guest runs. What it sends may be torn or old: the save compares it.
pub struct CopyAhead {
    to: Stream,
    left: VecDeque<(Space, Range<u64>)>,
    buffer: Vec<u8>,
}

impl CopyAhead {
    pub fn stream(&self) -> &File {
        self.to.stream().get_ref()
    }
}

impl Machine {
    pub fn begin_copy_ahead(&mut self, to: File) -> Result<CopyAhead> {
        self.scratch.disk.forget_sent();
        (self.base_has_sent_blocks, self.has_copied_ahead) = (false, true);
        let memory = self.changed_pages()?.into_iter().map(|run| (Space::Memory, run));
        let disk = self.scratch.disk.unsent_blocks().into_iter().map(|run| (Space::Disk, run));
        let mut left: VecDeque<_> = memory.chain(disk).collect();
        if left.iter().map(|(_, run)| run.end - run.start).sum::<u64>() < WORTH_COPYING_AHEAD {
            left.clear();
        }
        Ok(CopyAhead { to: stream(to, self.base.clone()), left, buffer: Vec::new() })
    }

    /// Sends the next few pages, and tells whether that has ended the stream.
    pub fn copy_ahead(&mut self, CopyAhead { to, left, buffer }: &mut CopyAhead) -> io::Result<bool> {
        let Some((space, run)) = left.pop_front() else { return to.finish().map(|()| true) };
        let now = run.start..run.end.min(run.start + TURN);
        if now.end < run.end {
            left.push_front((space, now.end..run.end));
        }
        match space {
            Space::Memory => to.send(space, now.start, self.memory.copy_out(now, buffer))?,
            Space::Disk => self.scratch.disk.send(now, buffer, to)?,
        }
        Ok(false)
    }

    /// Takes `base`, which has what was copied ahead, for the base. The guest keeps its own copies for now.
    pub fn adopt(&mut self, base: Base, files: impl Iterator<Item = OwnedFd>) -> Result<()> {
        let base = base.with_files(self.shape, files).host("use the saved layers")?;
        self.memory.defer_remap(&self.base, &base);
        (self.base, self.base_has_sent_blocks) = (base, true);
        Ok(())
    }

    /// Drops the guest's own copy of `pages` if the base has the same.
    pub fn share(&self, pages: Range<u64>, paused: &Paused<'_>) -> Result<()> {
        lock(&self.bus.reclaimer).keep(pages.clone());
        self.memory.share(pages, &self.base, paused).host("map the snapshot's memory")
    }

    /// Drops the guest's own copies of the pages that still equal the base. A lock that was taken and released is
    /// enough to make one, and so is the CPU's walk through a page table.
    pub fn share_unchanged(&self, paused: &Paused<'_>) {
        if self.has_copied_ahead {
            return;
        }
        let pieces = self.changed_pages().unwrap_or_default().into_iter();
        let stored = pieces.flat_map(|run| self.base.table(Space::Memory).pieces(run)).filter(|it| it.source.is_some());
        let mut original = vec![0; byte_len(1)];
        for page in stored.flat_map(|piece| piece.pages).take(MAX_COMPARED).filter(|page| !self.memory.is_copy(*page)) {
            let is_read = self.base.read(Space::Memory, page, &mut original).is_ok();
            if is_read && self.memory.bytes(page..page + 1, paused) == original {
                lock(&self.bus.reclaimer).keep(page..page + 1);
                let _ = self.memory.discard(page..page + 1);
            }
        }
    }

    /// The state of everything but memory and disk. Devices finish each request within a turn, so none is in flight.
    pub fn save_state(&self, paused: &Paused<'_>) -> Result<saved::Machine> {
        Ok(saved::Machine {
            device_layout: DEVICE_LAYOUT,
            cpu: self.model.clone(),
            // Before the local APICs: an interrupt that lands in between is then saved twice rather than never.
            irqchips: self.vm.save_irqchips()?,
            vcpus: paused.vcpus.iter().map(|vcpu| cpu::state::save(vcpu, &self.model)).collect::<Result<_>>()?,
            clock_ns: self.vm.clock_ns()?,
            serial: lock(&self.bus.serial).save(),
            transports: self.bus.transports.iter().map(Transport::save).collect(),
            vsock: self.vsock.save(),
        })
    }

    /// The pages of memory that may differ from the base.
    pub fn changed_pages(&self) -> Result<Vec<Range<u64>>> {
        self.pagemap.find(self.memory.addresses(), Backing::Private).host("find the changed pages")
    }

    pub fn send_changes(&mut self, pages: &[Range<u64>], to: File, paused: &Paused<'_>) -> io::Result<()> {
        self.has_copied_ahead = false;
        if !std::mem::take(&mut self.base_has_sent_blocks) {
            self.scratch.disk.forget_sent();
        }
        let (mut to, mut buffer) = (stream(to, self.base.clone()), Vec::new());
        let unused = lock(&self.bus.reclaimer).unused(pages);
        let mut unused = unused.into_iter().filter(|run| run.end - run.start >= SHORTEST_GAP).peekable();
        for run in pages {
            while let Some(earlier) = unused.next_if(|unused| unused.start < run.start) {
                to.send_zeros(Space::Memory, earlier)?;
            }
            to.send(Space::Memory, run.start, self.memory.bytes(run.clone(), paused))?;
        }
        unused.try_for_each(|run| to.send_zeros(Space::Memory, run))?;
        for blocks in self.scratch.disk.unsent_blocks() {
            self.scratch.disk.send(blocks, &mut buffer, &mut to)?;
        }
        to.finish()
    }

    /// Puts memory and disk onto `base`, which holds what they hold now. The next save then starts from nothing,
    /// and this guest shares its pages with its clones.
    pub fn rebase(&mut self, base: Base, files: Vec<OwnedFd>, changed: &[Range<u64>], _: &Paused<'_>) -> Result<()> {
        let mut files = files.into_iter();
        let private = next_file(&mut files)?;
        let base = base.with_files(self.shape, files).host("use the saved layers")?;
        self.memory.remap(&self.base, &base)?;
        // A page that was written to and yet equals the base is in no new layer, so it is still private.
        let earlier = self.base.layers();
        for piece in changed.iter().flat_map(|run| base.table(Space::Memory).pieces(run.clone())) {
            if piece.source.is_none_or(|(id, _)| earlier.iter().any(|layer| layer.id == id)) {
                self.memory.discard(piece.pages)?;
            }
        }
        self.scratch.disk = Scratch::new(self.shape.disk, base.clone(), private).recoverable(self.keeps_scratch);
        lock(&self.bus.reclaimer).rebase(base.table(Space::Memory).clone());
        self.base = base;
        Ok(())
    }
}

fn stream(to: File, base: Contents) -> Stream {
    Sender::new(BufWriter::with_capacity(64 << 10, to), base)
}
