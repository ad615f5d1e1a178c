//! Where Docker and podman keep their settings.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::source::{invalid, words};
use crate::{Error, Result};

/// The folders that hold `docker/` and `containers/`.
pub struct Places {
    pub user: Vec<PathBuf>,
    pub system: PathBuf,
}

impl Places {
    pub fn of_this_host() -> Self {
        // podman looks for some files under ~/.config even if XDG_CONFIG_HOME is set.
        let home = path_in("HOME").map(|home| home.join(".config"));
        let mut user: Vec<_> = path_in("XDG_CONFIG_HOME").into_iter().chain(home).collect();
        user.dedup();
        Self { user, system: "/etc".into() }
    }

    /// Each place for `path`, the user's first.
    pub fn all(&self, path: &str) -> impl Iterator<Item = PathBuf> {
        self.user.iter().chain([&self.system]).map(move |folder| folder.join(path))
    }
}

pub fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A file that only root may read is the daemon's business, and counts as absent.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => Ok(None),
        Err(error) => Err(unusable(path, &words(&error))),
    }
}

/// The files in `folder` that end in `extension`, in order.
pub fn list(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|it| it.extension() == Some(extension.as_ref()) && it.is_file()).collect();
    paths.sort();
    paths
}

pub fn unusable(path: &Path, problem: &str) -> Error {
    invalid(format!("cannot use {}: {problem}", path.display()), "correct that file, or remove it")
}
