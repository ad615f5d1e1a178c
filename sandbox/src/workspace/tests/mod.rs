//! The guest is a folder here, filled and read by the agent's own code. Patches are checked with the real git.

mod applying;
mod checkouts;
mod commits;
mod hostile;
mod updating;
mod walking;

use std::io::{self, Read};
use std::process::Command;
use std::time::Duration;

use cinderbox_protocol::tree::{self, Destination, Source, Trust};

use super::baseline::Baseline;
use super::fetch::Fetched;
use super::rules::Rules;
use super::send::Sent;
use super::stream::Stream;
use super::*;

const ROOM: u64 = 32 << 20;

/// Holds `host`, `guest` and `store`.
struct Bench {
    folder: tempfile::TempDir,
    workspace: Workspace,
    baseline: Baseline,
    warnings: Vec<String>,
}

impl Bench {
    /// Runs `script` in `host`, which is then copied in.
    fn new(script: &str) -> Self {
        Self::within("host", script)
    }

    fn within(root: &str, script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::at(folder.path().join("store")).unwrap();
        let workspace = Workspace::new(&store, &folder.path().canonicalize().unwrap().join(root), ROOM);
        let mut bench = Self { folder, workspace, baseline: Baseline::default(), warnings: Vec::new() };
        bench.sh(".", "mkdir host guest store");
        bench.sh("host", script);
        let mut stream = Vec::new();
        let git = GitEnvironment::new(bench.variables());
        Sent { baseline: bench.baseline, warnings: bench.warnings } =
            bench.workspace.write_tree(&mut stream, &explain, &git, None, None).unwrap();
        let guest = Destination { path: &bench.path("guest"), name: None, trust: Trust::None { limit: ROOM } };
        tree::receive(&mut stream.as_slice(), &guest).unwrap();
        bench
    }

    fn variables(&self) -> [(&'static str, std::ffi::OsString); 3] {
        [
            ("PATH", std::env::var_os("PATH").unwrap()),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
            ("HOME", self.path("").into()),
        ]
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    #[track_caller]
    fn sh(&self, folder: &str, script: &str) -> String {
        let prelude = "umask 022; commit() { git -c user.name=a -c user.email=a@b commit -qm a; }";
        let mut command = Command::new("bash");
        command.args(["-ec", &format!("{prelude}\n{script}")]).current_dir(self.path(folder)).env_clear();
        command.envs(self.variables());
        if folder.starts_with("guest") {
            command.env("HOME", self.path("nowhere"));
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout.escape_ascii().to_string().replace("\\n", " ").trim().into()
    }

    /// The files and symlinks outside `.git`.
    fn names(&self, folder: &str) -> String {
        self.sh(folder, "find . -path ./.git -prune -o ! -type d -printf '%P\\n' | sort")
    }

    /// The same, with their modes and contents.
    fn survey(&self, folder: &str) -> String {
        let find = "find . -path ./.git -prune -o";
        self.sh(folder, &format!("({find} ! -type d -printf '%p %M %l\\n'; {find} -type f -exec cksum {{}} +) | sort"))
    }

    fn read(&self, mut stream: impl Read) -> Result<Fetched> {
        self.read_tree(Stream::new(&mut stream, &drop, &explain, ROOM, Duration::MAX))
    }

    fn read_tree(&self, stream: Stream<'_>) -> Result<Fetched> {
        self.workspace.read_tree(stream, &mut Rules::new(&self.workspace)?, &self.baseline)
    }

    fn fetch(&self) -> Fetched {
        let mut stream = Vec::new();
        Source::open(&self.path("guest")).unwrap().send(&mut stream).unwrap();
        self.read(stream.as_slice()).unwrap()
    }

    fn diff(&self) -> (String, Changes) {
        let (fetched, mut patch) = (self.fetch(), Vec::new());
        let changes = self.workspace.diff(&fetched, &self.baseline, &mut patch).unwrap();
        (String::from_utf8(patch).unwrap(), changes)
    }

    fn apply(&mut self) -> Result<Changes> {
        self.workspace.apply(&self.fetch(), &mut self.baseline, &mut Applied::default())
    }
}

fn explain(symptom: io::Error) -> Error {
    Error::io("talk", &symptom)
}

fn words(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" ")
}
