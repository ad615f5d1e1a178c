//! The rows, in the groups that `--only` names.

mod boot;
mod clones;
mod guest;
mod images;
mod network;
mod reclaim;
mod runs;
mod saved;
mod saves;
mod served;
mod stopped;
mod workspace;

use cinderbox_sandbox::{Error, ErrorKind, Result};

pub use self::saved::{Wheel, read_wheels};
use crate::Arguments;
use crate::results::Row;
use crate::session::Session;

const DEFAULT: &str = "restore python cold saved git imports large pytest snapshot stdout stdin image scratch \
    clones clones-python freed deleted exec wake save fork policy download pool run-code";
const OPTIONAL: &str = "chain sweep burst evicted workspace build commit mount fleet";

/// The groups to measure, in order. The user's own run and `--burst` each replace the default ones.
pub fn select(arguments: &Arguments) -> Result<Vec<&'static str>> {
    let all = || DEFAULT.split(' ').chain(OPTIONAL.split(' '));
    if let Some(name) = arguments.only.iter().find(|&name| name != "all" && !all().any(|known| known == name)) {
        let remedy = format!("choose from: {DEFAULT} {OPTIONAL} all");
        return Err(Error::new(ErrorKind::Invalid, format!("there is no row {name:?}"), remedy));
    }
    let is_named = |group: &str| arguments.only.iter().any(|name| name == group || name == "all");
    let mut groups: Vec<_> =
        all().filter(|&group| is_named(group) || group == "burst" && arguments.burst.is_some()).collect();
    if !arguments.run_options.is_empty() || !arguments.argv.is_empty() {
        groups.insert(0, "own");
    }
    Ok(if groups.is_empty() { DEFAULT.split(' ').collect() } else { groups })
}

pub fn measure(group: &str, session: &Session, notes: &mut Vec<String>) -> Result<Vec<Row>> {
    match group {
        "own" => runs::own(session),
        "restore" => runs::restore(session),
        "python" => runs::python(session),
        "cold" => boot::cold(session, notes),
        "saved" => saved::one_command(session),
        "git" => runs::git(session),
        "imports" => runs::imports(session),
        "large" => runs::large(session),
        "pytest" => saved::pytest(session, notes),
        "stdout" | "stdin" | "image" | "scratch" => runs::transfer(session, group),
        "policy" => network::policy(session),
        "download" => network::download(session),
        "pool" => served::pool(session),
        "run-code" => served::run_code(session),
        "sweep" => runs::sweep(session),
        "burst" => runs::burst(session),
        "evicted" => runs::evicted(session, notes),
        "exec" => runs::exec(session),
        "wake" => stopped::wake(session),
        "fleet" => stopped::fleet(session),
        "clones" => clones::after_true(session),
        "clones-python" => clones::after_imports(session),
        "freed" => reclaim::memory(session),
        "deleted" => reclaim::blocks(session),
        "snapshot" => saves::first(session),
        "save" => saves::small(session),
        "fork" => saves::fork(session),
        "workspace" => workspace::measure(session),
        "build" => images::build(session),
        "commit" => images::commit(session),
        "mount" => images::mount(session),
        "chain" => saves::chain(session),
        _ => unreachable!("`select` returns no other group"),
    }
}
