//! `snapshot save`.

use cinderbox_sandbox::{Result, Store};
use clap::Args;

#[derive(Args)]
pub struct Arguments {
    name: String,
    snap: String,
}

pub fn run(store: &Store, arguments: &Arguments) -> Result<()> {
    store.sandbox(&arguments.name)?.save(&arguments.snap)
}
