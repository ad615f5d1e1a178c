//! What must hold for any input from a guest, a client or a stored file. Each public function turns bytes into a scenario,
//! plays it against the real code and panics if a promise breaks.
//! `fuzz/` and `tests/seeded.rs` supply the bytes.

mod agent;
mod block;
#[allow(dead_code, reason = "the devices' own tests use the rest")]
#[path = "../../../vmm/tests/devices/driver.rs"]
mod driver;
mod egress;
#[path = "../../fixtures/erofs.rs"]
mod erofs;
mod git;
mod heap;
mod input;
#[allow(dead_code, reason = "the writer's own tests use the rest")]
#[path = "../../fixtures/items.rs"]
mod items;
mod layers;
mod multipart;
mod port_reply;
mod reclaim;
mod rings;
mod snapshot;
mod transport;
mod vsock;

pub use agent::{agent, questions};
pub use block::block;
pub use egress::{dns_reply, first_bytes, masker, names};
pub use git::{git_bundle, git_index};
pub use layers::layers;
pub use multipart::multipart;
pub use port_reply::port_reply;
pub use reclaim::reclaim;
pub use snapshot::snapshot;
pub use transport::transport;
pub use vsock::vsock;
