//! The `cinderbox` command: arguments in, output out. All the work is the library's.

// Rust's own entry point reads /proc/self/maps and sets up a signal stack, which every run would wait for.
#![cfg_attr(not(test), no_main)]

mod arguments;
mod bench;
mod build;
mod copy;
mod doctor;
mod emulate;
mod env_file;
mod habits;
mod images;
mod jobs;
mod labels;
mod manuals;
mod mcp;
mod mounts;
mod output;
mod policy;
mod record;
mod run;
mod sandboxes;
mod save;
mod serve;
mod signals;
mod snapshots;
mod stats;
mod terminal;
mod trace;
mod transfers;
mod update;
mod workspace;

use cinderbox_sandbox::{Result, Sandbox, Store};
use clap::Parser;

use crate::arguments::{Action, Arguments};

/// The status of cinderbox's own failures, bad usage included.
const FAILURE: u8 = 125;

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> libc::c_int {
    output::open_closed_streams();
    signals::prepare();
    let status = match Action::parse_quickly().map_or_else(|| Arguments::try_parse().map(|all| all.action), Ok) {
        Ok(action) => perform(action),
        Err(_) if let Some(folder) = manuals::requested() => manuals::write(&folder).map(|()| 0),
        Err(error) => {
            let error = habits::explain(error);
            run::report_bad_usage(&error);
            Ok(output::usage(&error))
        }
    };
    status.map_err(output::complain).unwrap_or(FAILURE).into()
}

fn perform(action: Action) -> Result<u8> {
    match action {
        Action::Create(_) => emulate::refuse("create")?,
        Action::Start { .. } => emulate::refuse("start")?,
        Action::Build(_) => emulate::refuse("build")?,
        Action::Commit { .. } => emulate::refuse("commit")?,
        Action::Fork { .. } => emulate::refuse("fork")?,
        Action::Serve(_) => emulate::refuse("serve")?,
        Action::Mcp(_) => emulate::refuse("mcp")?,
        Action::Bench(_) => emulate::refuse("bench")?,
        _ => {}
    }
    match action {
        Action::Run(arguments) => run::run(*arguments),
        Action::Exec(arguments) => run::exec(*arguments),
        Action::Create(arguments) => sandboxes::create(*arguments).map(|()| 0),
        Action::Cp(arguments) => copy::run(&arguments).map(|()| 0),
        Action::Diff(arguments) => workspace::diff(&arguments),
        Action::Apply(arguments) => workspace::apply(arguments),
        Action::Fork { name, count } => sandboxes::fork(&name, count).map(|()| 0),
        Action::Ls { mut list, filter, .. } => {
            list.label.extend(filter);
            sandboxes::list(&list).map(|()| 0)
        }
        Action::Stats(arguments) => stats::run(&arguments).map(|()| 0),
        Action::Update(arguments) => update::run(arguments).map(|()| 0),
        Action::Stop { names } => sandboxes::for_each(&names, Sandbox::stop),
        Action::Start { names } => sandboxes::for_each(&names, Sandbox::start),
        Action::Inspect { name, .. } => output::print_json(&Store::open()?.sandbox(&name)?.info()).map(|()| 0),
        Action::Logs(arguments) => jobs::logs(&arguments),
        Action::Jobs(arguments) => jobs::list(&arguments).map(|()| 0),
        Action::Wait(target) => jobs::wait(&target),
        Action::Kill(arguments) => jobs::kill(&arguments).map(|()| 0),
        Action::Rm { names, force } => sandboxes::remove(&names, force),
        Action::Gc(format) => sandboxes::collect_garbage(format).map(|()| 0),
        Action::Snapshot(action) => snapshots::perform(action),
        Action::Image(action) => images::perform(action),
        Action::Images(format) => images::perform(images::Action::Ls(format)),
        Action::Pull(arguments) => images::perform(images::Action::Pull(arguments)),
        Action::Rmi(arguments) => images::perform(images::Action::Rm(arguments)),
        Action::Build(arguments) => build::build(*arguments).map(|()| 0),
        Action::Commit { name, image } => build::commit(&name, &image).map(|()| 0),
        Action::Serve(arguments) => serve::run(*arguments).map(|()| 0),
        Action::Mcp(arguments) => mcp::run(*arguments).map(|()| 0),
        Action::Setup { emulate } => setup(emulate::is_wanted(emulate)?),
        Action::Doctor { full, format } => doctor::run(full, format.json),
        Action::Bench(arguments) => bench::run(*arguments).map(|()| 0),
    }
}

/// Does `work` for every name, even after a failure, and returns the exit status.
fn for_each(names: &[String], work: impl Fn(&str) -> Result<()>) -> u8 {
    let failures = names.iter().filter_map(|name| work(name).err()).map(output::complain).count();
    if failures == 0 { 0 } else { FAILURE }
}

fn setup(emulate: bool) -> Result<u8> {
    let store = Store::open()?;
    images::with_bar(|options, _| store.setup(&options))?;
    if emulate {
        cinderbox_sandbox::emulated::prepare(&store)?;
    }
    output::print(format_args!("the kernel and the default image are in {}", store.root().display()))?;
    Ok(0)
}
