//! End-to-end tests on real guests. `scripts/test` runs them, with `cinderbox` on the PATH and a ready store.

mod audit;
mod bad_input;
mod baselines;
mod bench;
mod builds;
mod clocks;
mod code;
mod commits;
mod copy;
mod damage;
mod default_image;
mod disks;
mod doctor;
mod endings;
mod freshness;
mod giving_back;
mod guides;
mod harness;
mod hosts;
mod image_trees;
mod images;
mod interruptions;
#[allow(dead_code, reason = "the native tests use the rest")]
#[path = "../fixtures/items.rs"]
mod items;
mod jail;
mod jobs_and_files;
mod kernel;
mod learning;
mod library;
mod lifetime;
mod machine;
mod mcp;
mod misbehaviour;
mod mounts;
mod named;
mod network;
#[allow(dead_code, reason = "the native tests use the rest")]
#[path = "../fixtures/oci.rs"]
mod oci;
mod process;
mod programs;
mod readme;
mod registries;
mod relay;
mod repeated;
mod saved_workspaces;
mod saving;
mod secrets;
mod serve;
mod signals;
mod snapshots;
mod stopping;
mod streams;
mod template_builds;
mod templates;
mod terminal;
mod tools;
mod transfers;
mod tty;
mod workspace;
