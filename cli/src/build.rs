//! `build` and `commit`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cinderbox_sandbox::{BuildOptions, Result, Store, units};
use clap::{Arg, Args};

use crate::arguments::Start;
use crate::output::{self, StatusLine};

#[derive(Args)]
#[command(mut_args(fit_to_builds))]
pub struct Arguments {
    /// The folder that COPY and ADD read from
    #[arg(value_name = "DIR")]
    context: PathBuf,
    /// The new image's name
    #[arg(short, long, value_name = "NAME")]
    tag: String,
    /// The Dockerfile, or - for standard input [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Set an ARG; with no value, pass on your own variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Do every step again
    #[arg(long)]
    no_cache: bool,
    /// The time limit of each RUN line
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    start: Start,
}

/// What a build has no use for is hidden, and the library explains it.
fn fit_to_builds(option: Arg) -> Arg {
    match option.get_long().unwrap_or_default() {
        "image" | "from" | "cold" | "mount" | "publish" | "workspace" | "update-workspace" => option.hide(true),
        "memory" => option.help("Memory [default: 2G]"),
        "disk" => option.help("Room for what one RUN line writes [default: 16G]"),
        _ => option,
    }
}

pub fn build(arguments: Arguments) -> Result<()> {
    let mut options = BuildOptions::default();
    (options.machine, options.timeout) = arguments.start.options()?;
    options.timeout = arguments.timeout.or(options.timeout);
    options.dockerfile = arguments.file.map(|path| if path == Path::new("-") { "/dev/stdin".into() } else { path });
    (options.target, options.no_cache) = (arguments.target, arguments.no_cache);
    for entry in arguments.build_arg {
        let given = entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
        options.build_args.extend(given.or_else(|| std::env::var(&entry).ok().map(|value| (entry, value))));
    }
    let status = Arc::new(Mutex::new(None));
    let shown = Arc::clone(&status);
    options.machine.on_progress(move |step| {
        if let Ok(mut line) = shown.lock() {
            line.get_or_insert_with(StatusLine::new).show(step);
        }
    });
    let shown = Arc::clone(&status);
    options.on_log(move |line| {
        drop(shown.lock().map(|mut status| status.take()));
        let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
    });
    let image = Store::open()?.build_image(&arguments.context, &arguments.tag, &options);
    drop((options, status));
    output::print(image?.name)
}

pub fn commit(name: &str, image: &str) -> Result<()> {
    let store = Store::open()?;
    let variables = store.sandbox(name)?.commit(image)?;
    crate::save::mention_kept("image", &variables);
    output::print(store.image(image)?.name)
}
