//! The released binary, and stores that it has made.

use std::fs;
use std::path::PathBuf;
use std::sync::Once;

use serde_json::Value;

use crate::harness::api::{self, Server};
use crate::harness::{Call, Guest, Home};
use crate::oci::tool;

/// Holds the release's `cinderbox`, and the `store` that its `setup` has filled.
fn folder() -> PathBuf {
    Home::shared().root().with_file_name("release")
}

fn program() -> PathBuf {
    folder().join("cinderbox")
}

pub trait ByRelease {
    /// Has the released binary run this command.
    fn by_release(self) -> Self;
}

impl ByRelease for Call {
    fn by_release(self) -> Self {
        self.env("PATH", format!("{}:{}", folder().display(), std::env::var("PATH").unwrap()))
    }
}

/// A private copy of the release's store, with its kernel, its default image, and a template that holds its agent.
pub fn store() -> Home {
    static TEMPLATE: Once = Once::new();
    let (home, original) = (Home::empty(), folder().join("store"));
    TEMPLATE.call_once(|| {
        home.run(&[], &["true"]).env("CINDERBOX_HOME", &original).by_release().ok();
    });
    // The harness's own copies follow today's layout of a store, which need not be the release's.
    tool("cp", &["--archive", "--link", original.to_str().unwrap(), home.root().to_str().unwrap()]);
    home
}

/// Runs `script` with bash, asserts success, and returns its output.
#[track_caller]
pub fn sh(guest: &Guest<'_>, script: &str) -> String {
    guest.exec(&[], &["bash", "-ec", script]).by_release().ok()
}

#[track_caller]
pub fn json(home: &Home, arguments: &[&str]) -> Value {
    serde_json::from_str(&home.cinderbox(&[arguments, &["--json"]].concat()).by_release().ok()).unwrap()
}

#[track_caller]
pub fn create<'a>(home: &'a Home, options: &[&str]) -> Guest<'a> {
    let name = home.cinderbox(&[&["create"], options].concat()).by_release().ok();
    let guest = home.guest(name.trim());
    assert_supervises(home, &guest.name);
    guest
}

#[track_caller]
pub fn save(guest: &Guest<'_>, snapshot: &str) {
    guest.home.cinderbox(&["snapshot", "save", &guest.name, snapshot]).by_release().ok();
}

#[track_caller]
pub fn remove(guest: Guest<'_>) {
    guest.home.cinderbox(&["rm", &guest.name]).by_release().ok();
}

#[track_caller]
pub fn serve(home: &Home, options: &[&str]) -> Server {
    // The host may have less memory than the guests could use.
    let options = [&["--max-memory", "64G"], options].concat();
    Server::start(api::command(program().to_str().unwrap(), home.root(), &options))
}

/// Asserts that the sandbox's supervisor is the released binary. If it were today's, every test would pass.
#[track_caller]
pub fn assert_supervises(home: &Home, sandbox: &str) {
    let pid = &json(home, &["inspect", sandbox])["supervisor_pid"];
    assert_eq!(fs::read_link(format!("/proc/{pid}/exe")).unwrap(), program());
}
