//! Stores, and the commands that use them.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::processes::Process;
use super::{Call, Scratch, shared_root, wait_until};

/// A value for `CINDERBOX_HOME`. A private one is removed when dropped.
pub struct Home {
    root: PathBuf,
    /// The session of each command that was started through this value.
    sessions: Arc<Mutex<Vec<i32>>>,
    scratch: Option<Scratch>,
}

impl Home {
    /// The store that the scripts set up. Other tests use it at the same time.
    pub fn shared() -> Self {
        Self { root: shared_root(), sessions: Arc::default(), scratch: None }
    }

    /// A private store whose folder does not exist yet.
    pub fn empty() -> Self {
        let scratch = Scratch::new();
        Self { root: scratch.root().join("store"), sessions: Arc::default(), scratch: Some(scratch) }
    }

    /// A private store with the kernel and the default image. Its files are hard links: see [`Self::detach`].
    pub fn without_templates() -> Self {
        let (shared, home) = (Self::shared(), Self::empty());
        let image = shared.image_folder();
        for folder in [&shared.root.join("kernel"), &image] {
            home.link_files(&shared, folder);
        }
        fs::create_dir(home.root.join("tmp")).unwrap();
        fs::create_dir(home.root.join("tags")).unwrap();
        symlink(fs::read_link(shared.root.join("tags/default")).unwrap(), home.root.join("tags/default")).unwrap();
        home
    }

    /// The same, with the template of the default shape and no other.
    pub fn with_template() -> Self {
        let (shared, home) = (Self::shared(), Self::without_templates());
        // The shared store may also have templates from earlier builds, so a running monitor shows which is current.
        let mut job = shared.sh(&[], "echo ready; sleep 300").spawn();
        job.expect_line("ready");
        let files = job.monitor().open_files();
        let is_in_use = |template: &PathBuf| files.iter().any(|file| file.starts_with(template));
        home.link_files(&shared, &shared.templates().into_iter().find(is_in_use).expect("a template is open"));
        home.link_files(&shared, &shared.root.join("programs"));
        home
    }

    fn link_files(&self, from: &Self, folder: &Path) {
        let copy = self.root.join(folder.strip_prefix(&from.root).unwrap());
        fs::create_dir_all(&copy).unwrap();
        for file in entries(folder).into_iter().filter(|path| path.is_file()) {
            fs::hard_link(&file, copy.join(file.file_name().unwrap())).unwrap();
        }
    }

    /// Replaces a hard link by a writable copy, so that damage to it stays in this store.
    pub fn detach(&self, file: &Path) -> fs::File {
        assert!(self.scratch.is_some() && file.starts_with(&self.root), "{file:?} is not in a private store");
        let mut original = fs::File::open(file).unwrap();
        fs::remove_file(file).unwrap();
        let mut copy = fs::File::create_new(file).unwrap();
        std::io::copy(&mut original, &mut copy).unwrap();
        copy
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn kernel(&self) -> PathBuf {
        self.root.join("kernel/vmlinux")
    }

    /// The default image's EROFS file.
    pub fn image(&self) -> PathBuf {
        self.image_folder().join(cinderbox_snapshot::IMAGE_FILE)
    }

    fn image_folder(&self) -> PathBuf {
        fs::canonicalize(self.root.join("tags/default")).unwrap()
    }

    /// The folders of the default image's templates.
    pub fn templates(&self) -> Vec<PathBuf> {
        entries(&self.image_folder().join("templates")).into_iter().filter(|path| path.is_dir()).collect()
    }

    /// A line for everything in the store, which changes if a file is written to or replaced. It leaves
    /// out the copies of our own programs, which any first start makes, and the working sets that runs learn.
    pub fn listing(&self) -> Vec<String> {
        let (mut lines, mut pending) = (Vec::new(), entries(&self.root));
        pending.retain(|path| !path.ends_with("programs"));
        while let Some(path) = pending.pop() {
            if path.ends_with("working-sets") {
                continue;
            }
            let (name, about) = (path.strip_prefix(&self.root).unwrap().display(), path.symlink_metadata().unwrap());
            if about.is_dir() {
                lines.push(format!("{name}/"));
                pending.extend(entries(&path));
            } else {
                lines.push(format!("{name} {} {} {:?}", about.ino(), about.len(), about.modified().unwrap()));
            }
        }
        lines
    }

    /// The processes that were started through this value, and those that hold a file of a private store.
    pub fn processes(&self) -> Vec<Process> {
        let sessions = self.sessions.lock().unwrap().clone();
        let holds_a_file = |process: &Process| {
            self.scratch.is_some()
                && process.name.starts_with("cinderbox")
                && process.open_files().iter().any(|file| file.starts_with(&self.root))
        };
        Process::all().filter(|process| sessions.contains(&process.session) || holds_a_file(process)).collect()
    }

    #[track_caller]
    pub fn wait_until_no_process_remains(&self) {
        wait_until("no process of the store remains", || self.processes().is_empty());
    }

    pub fn cinderbox(&self, arguments: &[&str]) -> Call {
        Call::new(arguments, Arc::clone(&self.sessions)).env("CINDERBOX_HOME", &self.root)
    }

    pub fn run(&self, options: &[&str], argv: &[&str]) -> Call {
        self.cinderbox(&[&["run"], options, &["--"], argv].concat())
    }

    pub fn sh(&self, options: &[&str], script: &str) -> Call {
        self.run(options, &["bash", "-ec", script])
    }
}

/// In order. A folder that does not exist has none.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}
