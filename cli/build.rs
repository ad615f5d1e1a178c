//! Records the commit for `cinderbox bench`, and has the linker put the code of a start together.

use std::env;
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
    if let Some(argument) = order_of_code() {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}

/// The argument that applies `start.ld`, if an empty program links with it. mold and gold cannot follow that script.
fn order_of_code() -> Option<String> {
    if env::var("PROFILE").ok()? != "release" {
        return None;
    }
    let (out, flags) = (env::var("OUT_DIR").ok()?, env::var("CARGO_ENCODED_RUSTFLAGS").ok()?);
    // Cargo keeps the argument, and corrects only this folder's path in it when the checkout has moved.
    let argument = format!("-T{out}/start.ld");
    std::fs::write(format!("{out}/start.ld"), include_str!("start.ld")).ok()?;
    std::fs::write(format!("{out}/empty.rs"), "fn main() {}").ok()?;
    let mut rustc = Command::new(env::var_os("RUSTC")?);
    rustc.current_dir(out).args(["empty.rs", "--target", &env::var("TARGET").ok()?]);
    rustc.args(flags.split_terminator('\x1f')).arg(format!("-Clink-arg={argument}"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.status().ok()?.success().then_some(argument)
}

/// This watches the sources and not `HEAD`, or else every commit would cost minutes of linking. What it recorded stays
/// true as long as they do not change.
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
