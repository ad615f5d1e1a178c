//! `snapshot save`.

use cinderbox_sandbox::{Result, SaveOptions, Store, printable};
use clap::Args;

use crate::output;

#[derive(Args)]
pub struct Arguments {
    name: String,
    snap: String,
    /// Take the name from any snapshot that has it, atomically
    #[arg(long)]
    replace: bool,
    /// Keep the sandbox's variables, user and working folder as the snapshot's defaults
    #[arg(long)]
    keep_defaults: bool,
}

pub fn run(store: &Store, arguments: &Arguments) -> Result<()> {
    let mut options = SaveOptions::default();
    options.replace = arguments.replace;
    options.keep_defaults = arguments.keep_defaults;
    let names = store.sandbox(&arguments.name)?.save_with(&arguments.snap, &options)?;
    mention_kept("snapshot", &names);
    Ok(())
}

/// Whoever gets the snapshot or the image can read the values.
pub fn mention_kept(keeper: &str, names: &[String]) {
    if !names.is_empty() {
        let names = printable(names.join(", ").as_bytes()).replace('\n', "\\n");
        output::complain(format_args!("the {keeper} keeps these variables, with their values: {names}"));
    }
}
