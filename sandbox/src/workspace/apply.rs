//! Writes the guest's changes to the host's folder.

use std::io::{self, Read};
use std::os::fd::AsFd;

use cinderbox_protocol::tree::{Draft, TemporaryName};
use rustix::fs::{AtFlags, FileType, Gid, Mode, Stat, Uid};

use super::baseline::{Baseline, Kind};
use super::fetch::Fetched;
use super::folder::Folder;
use super::journal::{Intent, Journal};
use super::plan::{Plan, Step, Verdict};
use super::{Applied, Changes, Workspace, failure, show, split};
use crate::base::{Context, Error, ErrorKind, Result};

impl Workspace {
    pub(super) fn apply(&self, fetched: &Fetched, baseline: &mut Baseline, applied: &mut Applied) -> Result<Changes> {
        let plan = self.plan(fetched, baseline)?;
        plan.refuse_conflicts(applied)?;
        plan.apply(baseline, applied, None)
    }

    /// Other applies to the folder wait until the plan is dropped.
    pub(super) fn plan<'a>(&self, fetched: &'a Fetched, baseline: &Baseline) -> Result<Plan<'a>> {
        let folder = Folder::open(&self.root)?;
        folder.lock();
        Plan::new(folder, baseline, fetched)
    }
}

impl Plan<'_> {
    pub fn refuse_conflicts(&self, applied: &mut Applied) -> Result<()> {
        let changes = self.changes();
        let Some(mut message) = changes.describe_conflicts() else { return Ok(()) };
        applied.conflicts = changes.conflicts.len();
        if let Some(step) = self.steps.iter().find(|step| step.verdict == Verdict::OnlyPointer) {
            message += &format!("\nin place of {}, the sandbox has only a pointer of Git LFS", show(step.path));
        }
        Err(Error::new(ErrorKind::Conflict, message + "\nnothing was applied", ""))
    }

    /// `baseline` and `applied` follow each file, so they are right after a failure too.
    pub fn apply(
        &self,
        baseline: &mut Baseline,
        applied: &mut Applied,
        mut journal: Option<Journal>,
    ) -> Result<Changes> {
        // Removals go first, to make way for a folder in place of a file, or the reverse.
        let (removals, writes): (Vec<_>, Vec<_>) = self.steps.iter().partition(|step| step.new.is_none());
        let mut written = Vec::new();
        for step in removals.into_iter().chain(writes) {
            let base = step.new.map(|blob| blob.version);
            let mut record = |is_ready| {
                let (old, merged) = (step.old.map(|(_, version)| version), step.merged.as_ref().map(|(it, _)| *it));
                let intent = Intent { path: step.path.to_vec().into(), old, written: merged.or(base), base, is_ready };
                journal.as_mut().map_or(Ok(()), |journal| journal.record(&intent))
            };
            record(false).to("write the journal of the apply")?;
            if step.verdict == Verdict::Pending {
                self.perform(step, &mut || record(true)).map_err(failure("write", step.path))?;
                *match (step.old, step.new) {
                    (None, _) => &mut applied.added,
                    (_, None) => &mut applied.removed,
                    _ => &mut applied.changed,
                } += 1;
                written.push(step.path);
            }
            baseline.note(step.path, base);
        }
        self.folder.sync(&written).map_err(failure("write", b"the changes"))?;
        Ok(self.changes())
    }

    /// It calls `on_ready` when nothing is left to do but a rename.
    fn perform(&self, step: &Step, on_ready: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        let ((mut at, name), old) = (split(step.path), step.old.as_ref().map(|(stat, _)| stat));
        let parent = self.folder.descend(at, step.new.is_some())?;
        if let Some(blob) = step.new {
            if parent.stat(name)?.is_some_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir()) {
                remove_empty_folders(&parent, name)?;
            }
            let draft = match &step.merged {
                Some((version, text)) => draft(&parent, old, version.kind, blob.mode, text.as_slice()),
                None => draft(&parent, old, blob.version.kind, blob.mode, self.fetched.read(blob)),
            }?;
            check_untouched(&parent, name, old)?;
            return on_ready().and_then(|()| draft.rename(name));
        }
        check_untouched(&parent, name, old)?;
        rustix::fs::unlinkat(&parent.0, name, AtFlags::empty())?;
        on_ready()?;
        // A folder that the guest has removed goes with its last file.
        while !at.is_empty() && !self.fetched.present.contains(at) {
            let (outer, name) = split(at);
            if rustix::fs::unlinkat(self.folder.descend(outer, false)?.0, name, AtFlags::REMOVEDIR).is_err() {
                break;
            }
            at = outer;
        }
        Ok(())
    }
}

/// A whole new file to rename in place of `old`, so that a reader sees one or the other, and a hard link keeps the old.
pub fn draft<'a>(
    parent: &'a Folder,
    old: Option<&Stat>,
    kind: Kind,
    mode: u32,
    mut contents: impl Read,
) -> io::Result<TemporaryName<'a>> {
    let folder = parent.0.as_fd();
    if kind == Kind::Symlink {
        let mut target = Vec::new();
        contents.read_to_end(&mut target)?;
        let (link, ()) = TemporaryName::create(folder, |name| rustix::fs::symlinkat(&target[..], folder, name))?;
        return Ok(link);
    }
    let old_file = old.filter(|stat| FileType::from_raw_mode(stat.st_mode).is_file());
    let mode = old_file.map_or(mode & 0o775 | 0o600, |stat| keep_mode(stat.st_mode & 0o777, kind));
    let mut draft = Draft::with_mode(folder, Mode::from(mode))?;
    io::copy(&mut contents, &mut draft.file)?;
    if let Some(stat) = old_file {
        // Only root may keep another's ownership, and some file systems have neither owners nor modes.
        let _ = rustix::fs::fchown(&draft.file, Some(Uid::from_raw(stat.st_uid)), Some(Gid::from_raw(stat.st_gid)));
        let _ = rustix::fs::fchmod(&draft.file, Mode::from(mode));
    }
    let (temporary, ()) = TemporaryName::create(folder, |_| Ok(()))?;
    draft.publish(temporary.name.as_bytes()).map(|()| temporary)
}

/// The host's `mode`, executable by its readers if `kind` has become so.
fn keep_mode(mode: u32, kind: Kind) -> u32 {
    match kind {
        _ if kind == Kind::of_file(mode) => mode,
        Kind::Executable => mode | 0o100 | ((mode & 0o044) >> 2),
        _ => mode & 0o666,
    }
}

/// Someone may have saved the file since it was compared.
fn check_untouched(parent: &Folder, name: &[u8], old: Option<&Stat>) -> io::Result<()> {
    let mark = |stat: &Stat| (stat.st_ino, stat.st_mode, stat.st_size, stat.st_mtime, stat.st_mtime_nsec);
    match parent.stat(name)?.as_ref().map(mark) == old.map(mark) {
        true => Ok(()),
        false => Err(io::Error::other("it changed on the host just now")),
    }
}

fn remove_empty_folders(parent: &Folder, name: &[u8]) -> io::Result<()> {
    let folder = parent.descend(name, false)?;
    folder.names()?.iter().try_for_each(|inner| remove_empty_folders(&folder, inner))?;
    Ok(rustix::fs::unlinkat(&parent.0, name, AtFlags::REMOVEDIR)?)
}
