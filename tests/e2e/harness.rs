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
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use call::{Call, Job, Outcome};
pub use guest::Guest;
pub use home::Home;
pub use served::Served;
use tempfile::TempDir;

/// Only a hang takes this long, even in an emulated host on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(180);

pub const GIT_USER: [(&str, &str); 5] = [
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ("GIT_AUTHOR_NAME", "Ann"),
    ("GIT_AUTHOR_EMAIL", "ann@example.test"),
    ("GIT_COMMITTER_NAME", "Ann"),
    ("GIT_COMMITTER_EMAIL", "ann@example.test"),
];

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

/// Whether the host has this release of Linux or a later one.
pub fn has_linux(major: u32, minor: u32) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge([major, minor])
}

/// Bytes without a short period, so that a block that is lost, repeated or misplaced shows.
pub fn noise(len: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).flat_map(u64::to_be_bytes).take(len).collect()
}

/// Flips the bits `mask` of byte `at` of each `marker` in a file, and returns how many there were. As with a disk's
/// fault, all hard links see it, and the file's time stays.
pub fn alter(path: &Path, marker: &[u8], at: usize, mask: u8) -> usize {
    let (bytes, about) = (fs::read(path).unwrap(), fs::metadata(path).unwrap());
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    let places: Vec<_> = memchr::memmem::find_iter(&bytes, marker).collect();
    places.iter().for_each(|place| file.write_all_at(&[marker[at] ^ mask], (place + at) as u64).unwrap());
    file.set_modified(about.modified().unwrap()).and_then(|()| file.set_permissions(about.permissions())).unwrap();
    places.len()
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

    /// Runs `script` on the host, in this folder, and returns its output. Git's user is [`GIT_USER`] there.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut command = Command::new("bash");
        let output = command.args(["-ec", script]).current_dir(self.root()).envs(GIT_USER).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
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
