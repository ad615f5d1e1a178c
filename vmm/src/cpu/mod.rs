//! The vCPUs: what they claim to be, their saved state, and their threads.

mod cpuid;
pub mod model;
pub mod state;
mod threads;

pub use threads::{Paused, Vcpus};
