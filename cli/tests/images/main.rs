//! Pulling and importing images, and pushing and pulling snapshots, which needs no guest.
//! `scripts/test` installs the tools that these tests use.

mod busy;
mod certificates;
mod damage;
mod faults;
mod harness;
mod import;
mod mirrors;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../../../tests/fixtures/oci.rs"]
mod oci;
mod platforms;
mod pull;
mod signing_in;
mod snapshots;
mod unchanged;
