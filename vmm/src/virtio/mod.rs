//! Virtio 1.2 devices on MMIO. Nothing here needs KVM, so tests and fuzzers play the driver.
//!
//! vCPU threads use a [`Transport`]'s registers. The devices themselves run on the event loop, one turn at a time.

mod block;
mod buffers;
mod disk;
mod queues;
mod scratch;
mod transport;
mod vsock;

pub use block::Block;
pub use disk::{Disk, Image};
pub use queues::{Queues, Violation};
pub use scratch::Scratch;
pub use transport::{Identity, QUEUE_NOTIFY, Transport, read_empty_slot};
pub use vsock::{MAX_CONNECTIONS, Vsock};
