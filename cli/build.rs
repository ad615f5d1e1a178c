//! Records the commit for `cinderbox bench`.
//!
//! It watches the sources and not `HEAD`, or else every commit would cost minutes of linking. What it recorded stays
//! true as long as they do not change.

use std::path::Path;
use std::process::Command;

/// What may go into the binary, as git's pathspecs. That includes some scripts and recipes.
const SOURCES: [&str; 5] = [":!*.md", ":!docs", ":!fuzz", ":!scripts", ":!tests"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A source archive has no commit, even if it was unpacked inside some other repository.
    if let Some(commit) = Path::new("../.git").exists().then(commit).flatten() {
        println!("cargo::rustc-env=CINDERBOX_COMMIT={commit}");
    }
}

fn commit() -> Option<String> {
    let sources = git(&[&["ls-files", "--"], &SOURCES[..]].concat())?;
    // Cargo takes a missing file for one that always changes.
    for path in sources.lines().map(|path| Path::new("..").join(path)).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let changes = git(&[&["status", "--porcelain", "--untracked-files=no", "--"], &SOURCES[..]].concat())?;
    Some(git(&["rev-parse", "--short=12", "HEAD"])? + if changes.is_empty() { "" } else { "-dirty" })
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).current_dir("..").output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim_end().into())
}
