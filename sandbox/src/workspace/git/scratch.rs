//! A repository of our own making that borrows another's objects, for the host's git to work in.
//!
//! It has copies of the other's refs and index, and none of its settings or hooks. So git runs nothing that the
//! other names, reaches no remote, and writes nothing there.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use super::config::{Config, render};
use super::{GitEnvironment, Repository};
use crate::base::{Context, Error, ErrorKind, Result, one_line, printable};
use crate::store::staging::Staging;
use crate::store::{Store, create_folder, entries};

/// A FIFO among the objects would keep git waiting for ever.
const TIMEOUT: Duration = Duration::from_secs(600);

pub struct Scratch {
    staging: Staging,
    git_dir: PathBuf,
    index: PathBuf,
    search_path: PathBuf,
}

impl Scratch {
    pub fn new(store: &Store, environment: &GitEnvironment, repository: &Repository) -> Result<Self> {
        if let Some(link) = repository.link_among_objects() {
            let link = printable(link.as_os_str().as_encoded_bytes());
            return Err(Error::invalid(format!("{link} is a symlink, which could lead to any repository"), ""));
        }
        let staging = Staging::new(store)?;
        let common = staging.path().join("common");
        let is_linked = repository.own != repository.common;
        let git_dir = if is_linked { common.join("worktrees/only") } else { common.clone() };
        for folder in
            [&git_dir, &common.join("objects/info"), &common.join("refs"), &staging.path().join("out/objects/pack")]
        {
            create_folder(folder)?;
        }
        let local = Config::local(repository);
        let mut config = render("core.repositoryformatversion", b"1");
        for key in ["extensions.objectformat", "extensions.refstorage"] {
            config.extend(local.get(key).map(|value| render(key, value)).unwrap_or_default());
        }
        let fill = || -> io::Result<()> {
            for name in ["HEAD", "packed-refs", "refs", "reftable", "shallow"] {
                copy(&repository.common.join(name), &common.join(name))?;
            }
            for name in repository.index_files() {
                copy(&repository.own.join(&name), &git_dir.join(name))?;
            }
            if is_linked {
                ["HEAD", "reftable"]
                    .iter()
                    .try_for_each(|name| copy(&repository.own.join(name), &git_dir.join(name)))?;
                fs::write(git_dir.join("commondir"), "../..")?;
            }
            // Inside the repository, a symbolic ref could lead through this link to the refs of any other.
            std::os::unix::fs::symlink(repository.common.join("objects"), staging.path().join("borrowed"))?;
            fs::write(common.join("objects/info/alternates"), "../../borrowed\n")?;
            fs::write(common.join("config"), config)
        };
        fill().on("copy the refs of", &repository.common)?;
        // A relative folder on the PATH could be the workspace itself.
        let folders = std::env::split_paths(environment.get("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref()));
        let search_path =
            std::env::join_paths(folders.filter(|folder| folder.is_absolute())).unwrap_or_default().into();
        Ok(Self { staging, index: git_dir.join("index"), git_dir, search_path })
    }

    /// A folder for what is to go into the guest's `.git`.
    pub fn output(&self) -> PathBuf {
        self.staging.path().join("out")
    }

    /// From now on git uses a new index, which goes into the guest.
    pub fn begin_new_index(&mut self) {
        self.index = self.output().join("index");
    }

    /// The output of a git command, or `None` if it exits with 1, which is how git answers no.
    pub fn ask(&self, arguments: &[&str], input: &[u8]) -> Result<Option<Vec<u8>>> {
        let file = |name: &str| self.staging.path().join(name);
        let mut git = Command::new("git");
        git.args(arguments).current_dir(self.output()).env_clear().env("PATH", &self.search_path);
        git.env("GIT_DIR", &self.git_dir).env("GIT_WORK_TREE", self.output());
        git.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_NO_REPLACE_OBJECTS", "1");
        git.env("GIT_INDEX_FILE", &self.index);
        let mut run = || -> io::Result<Option<i32>> {
            File::create(file("input"))?.write_all(input)?;
            git.stdin(File::open(file("input"))?).stdout(File::create(file("output"))?);
            let (mut child, began) = (git.stderr(File::create(file("errors"))?).spawn()?, Instant::now());
            while child.try_wait()?.is_none() && began.elapsed() < TIMEOUT {
                std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50)));
            }
            child.kill().and_then(|()| child.wait()).map(|status| status.code())
        };
        match run().to("run the host's git")? {
            Some(0) => fs::read(file("output")).map(Some).to("read git's output"),
            Some(1) => Ok(None),
            _ => {
                let words = one_line(fs::read_to_string(file("errors")).unwrap_or_default().trim());
                Err(Error::new(ErrorKind::Host, format!("the host's git {} failed: {words}", arguments[0]), ""))
            }
        }
    }

    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let failed = || Error::new(ErrorKind::Host, format!("the host's git {} failed", arguments[0]), "");
        self.ask(arguments, input)?.ok_or_else(failed)
    }

    /// For a command that prints one line, such as an object's id.
    pub fn line(&self, arguments: &[&str], input: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.ask(arguments, input)?.map(|line| line.trim_ascii_end().into()))
    }
}

/// It leaves symlinks out, which could lead to the refs of another repository.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    match from.symlink_metadata() {
        Ok(about) if about.is_file() => fs::copy(from, to).map(drop),
        Ok(about) if about.is_dir() => {
            fs::create_dir_all(to)?;
            let inside = entries(from).map_err(io::Error::other)?;
            inside.iter().try_for_each(|path| copy(path, &to.join(path.file_name().unwrap_or_default())))
        }
        _ => Ok(()),
    }
}
