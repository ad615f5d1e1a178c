//! What all tests share.
//!
//! Tests run in parallel and as any user. One that only runs commands uses [`Home::shared`], through [`run`] and
//! [`sh`]. One that inspects or damages a store makes its own. Each new machine shape costs a template, so a shape
//! that is used once is cheaper with `--cold`.

// Paths are explicit, because the soak tests include this file from another folder.
#[path = "../fixtures/api.rs"]
#[allow(dead_code, reason = "the native tests use the rest")]
pub mod api;
#[path = "harness/call.rs"]
mod call;
#[path = "harness/guest.rs"]
mod guest;
#[path = "harness/home.rs"]
mod home;
#[path = "../fixtures/https.rs"]
pub mod https;
#[path = "harness/network.rs"]
pub mod network;
#[path = "harness/processes.rs"]
mod processes;
#[path = "harness/served.rs"]
mod served;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use call::{Call, Job, Outcome};
pub use guest::Guest;
pub use home::Home;
pub use served::Served;
use tempfile::TempDir;

/// Only a hang takes this long, even in an emulated host on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// `cinderbox run OPTIONS -- ARGV` in the shared store.
pub fn run(options: &[&str], argv: &[&str]) -> Call {
    Home::shared().run(options, argv)
}

/// Runs `script` with bash, which stops at the first command that fails.
pub fn sh(options: &[&str], script: &str) -> Call {
    Home::shared().sh(options, script)
}

pub fn python(options: &[&str], program: &str) -> Call {
    run(options, &["python3", "-c", program])
}

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Bytes without a short period, so that a block that is lost, repeated or misplaced shows.
pub fn noise(len: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).flat_map(u64::to_be_bytes).take(len).collect()
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same_bytes(found: &[u8], expected: &[u8]) {
    if found != expected {
        let same = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("got {} bytes for {}, and they differ from byte {same}", found.len(), expected.len());
    }
}

/// A folder that is removed when dropped. It lies beside the shared store: hard links into that work, and the
/// emulated host's temporary folder is a network file system.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("test-").tempdir_in(shared_root().parent().unwrap()).unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// The path of `name`, as an argument.
    pub fn path(&self, name: &str) -> String {
        self.root().join(name).into_os_string().into_string().unwrap()
    }

    /// Writes a file and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }
}

fn shared_root() -> PathBuf {
    let root = std::env::var_os("CINDERBOX_HOME").expect("run these tests with scripts/test or scripts/soak");
    fs::canonicalize(root).unwrap()
}
