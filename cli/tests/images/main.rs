//! Pulling and importing images, and pushing and pulling snapshots, which needs no guest.
//! `scripts/test` installs the tools that these tests use.

mod damage;
mod faults;
mod harness;
mod import;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../../../tests/fixtures/oci.rs"]
mod oci;
mod pull;
mod signing_in;
mod snapshots;
