//! A guest's network. The [`gateway`] talks to the guest, and [`egress`] to the hosts that it may reach.

pub mod egress;
mod gateway;

pub use self::gateway::{DRAIN_TIME, Gateway, Handover, Published, Totals, variables};
