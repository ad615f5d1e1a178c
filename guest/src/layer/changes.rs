//! Finds what differs from the image. The overlay's upper folder says where to look, and the root says what is there.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cinderbox_protocol::layer::HIDDEN;

use super::export::{Export, names};
use crate::boot::ENGINES;
use crate::error::{Context, Result};
use crate::trust;

/// What is under the agent's mounts.
const COVERED: [&str; 4] = ["etc/hostname", "etc/hosts", "etc/resolv.conf", HIDDEN];

pub fn write(export: &mut Export, root: &Path, scratch: &Path) -> Result<()> {
    let index = fs::read_dir(scratch.join("work/index")).into_iter().flatten().flatten();
    let linked = index.filter_map(|entry| entry.metadata().ok()).map(|facts| change_time(&facts)).collect();
    Changes { export, root, scratch, linked }.entry(Path::new(""), true, false)
}

struct Changes<'a, 'b> {
    export: &'a mut Export<'b>,
    root: &'a Path,
    scratch: &'a Path,
    /// The times of the changes to files that have several names in the image. The upper folder has only the names
    /// that were used, so the others have to be searched for.
    linked: BTreeSet<(i64, i64)>,
}

impl Changes<'_, '_> {
    /// Inside a folder that `is_new`, or was renamed, nothing is as the image has it.
    fn entry(&mut self, path: &Path, is_in_upper: bool, is_new: bool) -> Result<()> {
        if is_among(&COVERED, path) {
            return Ok(());
        }
        if let Some(bypass) = self.bypass(path) {
            return if names(&bypass, path)?.is_empty() { Ok(()) } else { self.export.tree(&bypass, path) };
        }
        let source = self.root.join(path);
        match source.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.export.hide(path),
            Err(error) => Err(error).or_cannot(format_args!("read /{}", path.display())),
            Ok(facts) if facts.is_dir() => self.folder(path, &facts, is_in_upper, is_new),
            Ok(facts) if is_new || is_in_upper || self.linked.contains(&change_time(&facts)) => {
                self.export.tree(&source, path)
            }
            Ok(_) => Ok(()),
        }
    }

    fn folder(&mut self, path: &Path, facts: &Metadata, is_in_upper: bool, is_inside_new: bool) -> Result<()> {
        let (source, upper) = (self.root.join(path), self.scratch.join("upper").join(path));
        let has = |name: &str| rustix::fs::lgetxattr_query(&upper, name).is_ok();
        let replaces =
            !is_inside_new && is_in_upper && (has("trusted.overlay.opaque") || has("trusted.overlay.redirect"));
        let is_new = is_inside_new || replaces;
        self.export.enter(&source, path, (is_in_upper || is_new) && !self.is_agents(path, facts, is_new))?;
        if replaces {
            self.export.hide_contents(path)?;
        }
        let changed = if is_in_upper { names(&upper, path)? } else { BTreeSet::new() };
        let others = if is_new || !self.linked.is_empty() { names(&source, path)? } else { BTreeSet::new() };
        for name in changed.union(&others) {
            self.entry(&path.join(name), changed.contains(name), is_new)?;
        }
        self.export.leave();
        Ok(())
    }

    /// Whether the folder is as the agent would have left it.
    fn is_agents(&self, path: &Path, facts: &Metadata, is_new: bool) -> bool {
        let has = |permissions| (facts.mode() & 0o7777, facts.uid(), facts.gid()) == (permissions, 0, 0);
        let is_for_ca = || self.export.has_ca() && trust::may_create(&Path::new("/").join(path));
        match path.as_os_str().as_encoded_bytes() {
            b"" => has(0o755),
            b"tmp" => has(0o1777),
            b"dev" | b"etc" | b"proc" | b"sys" => is_new && has(0o755),
            _ => is_new && has(0o755) && is_for_ca(),
        }
    }

    /// A container engine's folder is a part of the scratch disk, beside the overlay.
    fn bypass(&self, path: &Path) -> Option<PathBuf> {
        let name = path.strip_prefix("var/lib").ok()?;
        let is_engine = is_among(&ENGINES, name);
        is_engine.then(|| self.scratch.join("work").join(name)).filter(|folder| folder.is_dir())
    }
}

fn is_among(paths: &[&str], path: &Path) -> bool {
    paths.iter().any(|known| path.as_os_str() == *known)
}

fn change_time(facts: &Metadata) -> (i64, i64) {
    (facts.ctime(), facts.ctime_nsec())
}
