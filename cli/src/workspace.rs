//! `cinderbox diff` and `cinderbox apply`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cinderbox_sandbox::{Applied, ApplyOptions, Error, ErrorKind, FileStat, Result, Sandbox, Store, printable};
use clap::Args;

use crate::output;

/// The status when a file changed on both sides.
const CONFLICT: u8 = 1;

#[derive(Args)]
pub struct Diff {
    name: String,
    /// Print only how many lines changed in each file
    #[arg(long)]
    stat: bool,
    /// Write the sandbox's new commits to a git bundle, and print no patch
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

#[derive(Args)]
pub struct Apply {
    name: String,
    /// Take only these files and folders, named from the workspace's top
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Merge text files that changed on both sides, unless the changes overlap
    #[arg(long)]
    merge: bool,
}

pub fn diff(Diff { name, stat, bundle }: &Diff) -> Result<u8> {
    let sandbox = Store::open()?.sandbox(name)?;
    if let Some(file) = bundle {
        write_bundle(&sandbox, file)?;
    }
    if *stat {
        return print_stat(&sandbox.diff_stat()?);
    } else if bundle.is_some() {
        return Ok(0);
    }
    let changes = sandbox.diff(&mut Patch(io::stdout()))?;
    let Some(conflicts) = changes.describe_conflicts() else { return Ok(0) };
    output::complain(format_args!("{conflicts}\n  `apply` will refuse, and this patch would undo the host's side"));
    Ok(CONFLICT)
}

fn write_bundle(sandbox: &Sandbox, file: &Path) -> Result<()> {
    if file == Path::new("-") {
        return Err(Error::new(ErrorKind::Invalid, "git can fetch a bundle only from a file", "name one"));
    }
    let mut applied = Applied::default();
    applied.bundles = sandbox.bundle(file)?;
    output::complain(
        applied.describe_bundles().unwrap_or("the sandbox has made no commit, so no bundle was written".into()),
    );
    Ok(())
}

fn print_stat(stats: &[FileStat]) -> Result<u8> {
    let names: Vec<_> = stats.iter().map(|it| printable(it.path.as_os_str().as_bytes()).replace('\n', "\\n")).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(60);
    for (name, stat) in names.iter().zip(stats) {
        let size = stat.lines.map_or("binary".into(), |(added, removed)| format!("+{added} -{removed}"));
        output::print(format_args!("{name:width$} | {size}{}", if stat.is_conflict { " (conflict)" } else { "" }))?;
    }
    if !stats.is_empty() {
        let (added, removed): (Vec<_>, Vec<_>) = stats.iter().filter_map(|stat| stat.lines).unzip();
        let (added, removed): (usize, usize) = (added.iter().sum(), removed.iter().sum());
        let files = if stats.len() == 1 { "file" } else { "files" };
        output::print(format_args!("{} {files} changed, +{added} -{removed}", stats.len()))?;
    }
    Ok(if stats.iter().any(|stat| stat.is_conflict) { CONFLICT } else { 0 })
}

pub fn apply(Apply { name, paths, merge }: Apply) -> Result<u8> {
    let mut options = ApplyOptions::default();
    options.paths = paths;
    options.merge = merge;
    match Store::open()?.sandbox(&name)?.apply_with(&options) {
        Ok(changes) => {
            let [added, changed, removed] = [changes.added, changes.changed, changes.removed].map(|list| list.len());
            let merged = if changes.merged.is_empty() {
                String::new()
            } else {
                format!(" ({} by a merge)", changes.merged.len())
            };
            output::print(format_args!("{added} added, {changed} changed{merged}, {removed} removed")).map(|()| 0)
        }
        Err(error) if error.kind() == ErrorKind::Conflict => {
            output::complain(error);
            Ok(CONFLICT)
        }
        Err(error) => Err(error),
    }
}

/// A reader that has seen enough is no error.
struct Patch(io::Stdout);

impl Write for Patch {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write_all(bytes) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(bytes.len()),
        }
    }

    /// A patch ends with a line feed, which flushes standard output.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
