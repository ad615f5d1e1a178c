//! A device's view of its queues during one turn. A descriptor chain is checked whole before it is handed out.

use std::fmt::{self, Display};

use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

use super::buffers::Buffers;

/// The length of every queue, and the most descriptors in one chain.
pub const QUEUE_SIZE: u16 = 256;

/// Chains taken in one turn. A guest that refills its queues cannot keep the event loop from its other work.
const TURN: usize = 512;
/// A chain counts once more for each this many bytes, so that a turn moves about 64 MiB at most.
const BYTES_PER_CHAIN: usize = 128 << 10;

/// How the guest's driver broke the rules. The device cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    Ring,
    BrokenChain,
    OutsideMemory,
    ShortRequest,
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ring => "a ring lies outside memory or has an impossible index",
            Self::BrokenChain => "a descriptor chain loops, is too long or is out of order",
            Self::OutsideMemory => "a descriptor reaches outside memory",
            Self::ShortRequest => "a request is shorter than its header says",
        })
    }
}

impl From<virtio_queue::Error> for Violation {
    fn from(_: virtio_queue::Error) -> Self {
        Self::Ring
    }
}

pub struct Chain<'m> {
    pub head: u16,
    pub readable: Buffers<'m>,
    pub writable: Buffers<'m>,
}

pub struct Queues<'m> {
    queues: &'m mut [Queue],
    memory: &'m GuestMemoryMmap,
    chains_left: usize,
    /// One bit for each queue that has had a chain completed.
    completed: u8,
}

impl<'m> Queues<'m> {
    pub(super) fn new(queues: &'m mut [Queue], memory: &'m GuestMemoryMmap) -> Self {
        Self { queues, memory, chains_left: TURN, completed: 0 }
    }

    /// The next chain. If there is none, the guest will ring the doorbell when it adds one.
    pub(super) fn pop(&mut self, index: usize) -> Result<Option<Chain<'m>>, Violation> {
        let (queue, memory) = (&mut self.queues[index], self.memory);
        if !queue.ready() || self.chains_left == 0 {
            return Ok(None);
        }
        let descriptors = match queue.iter(memory)?.next() {
            Some(chain) => chain,
            // A chain may have arrived before the guest saw that it has to ring.
            None if queue.enable_notification(memory)? => queue.iter(memory)?.next().ok_or(Violation::Ring)?,
            None => return Ok(None),
        };

        let head = descriptors.head_index();
        let mut chain = Chain { head, readable: Buffers::default(), writable: Buffers::default() };
        // The iterator just ends at a descriptor that it cannot follow.
        let mut whole = false;
        for descriptor in descriptors.take(QUEUE_SIZE.into()) {
            let buffers = match descriptor.is_write_only() {
                true => &mut chain.writable,
                false if chain.writable.is_empty() => &mut chain.readable,
                false => return Err(Violation::BrokenChain),
            };
            let slice = memory.get_slice(descriptor.addr(), descriptor.len() as usize);
            buffers.push(slice.map_err(|_| Violation::OutsideMemory)?);
            whole = !descriptor.has_next();
        }
        let weight = 1 + (chain.readable.len() + chain.writable.len()) / BYTES_PER_CHAIN;
        self.chains_left = self.chains_left.saturating_sub(weight);
        if whole { Ok(Some(chain)) } else { Err(Violation::BrokenChain) }
    }

    /// Gives back the chain that was taken last.
    pub(super) fn unpop(&mut self, index: usize) {
        self.queues[index].go_to_previous_position();
    }

    /// Returns a chain to the guest, with `written` bytes in its writable part.
    pub(super) fn complete(&mut self, index: usize, head: u16, written: usize) -> Result<(), Violation> {
        self.completed |= 1 << index;
        let written = u32::try_from(written).map_err(|_| Violation::BrokenChain)?;
        Ok(self.queues[index].add_used(self.memory, head, written)?)
    }

    /// Whether the turn ended with work left over.
    pub(super) fn exhausted(&self) -> bool {
        self.chains_left == 0
    }

    /// Whether the guest wants an interrupt for what was completed.
    pub(super) fn wants_interrupt(&mut self) -> Result<bool, Violation> {
        let mut wanted = false;
        for (index, queue) in self.queues.iter_mut().enumerate() {
            wanted |= self.completed >> index & 1 == 1 && queue.needs_notification(self.memory)?;
        }
        Ok(wanted)
    }
}
