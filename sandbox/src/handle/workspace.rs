//! A named sandbox's workspace: seeing its changes, and bringing them and its commits back.

use std::io::Write;
use std::path::Path;

use super::Sandbox;
use crate::base::{Error, ErrorKind, Result};
use crate::supervisor::wire::Note;
use crate::types::{Applied, ApplyOptions, Bundle};
use crate::workspace::{Changes, Comparison, FileStat, NamedWorkspace};

impl Sandbox {
    /// Writes what the sandbox has changed in its workspace as a patch for `git apply`, which is safe to print.
    /// It leads from the host's files as they are now, so for a conflict it would undo the host's change.
    ///
    /// If the sandbox has only the workspace that came with its snapshot, the patch leads from that snapshot's files.
    pub fn diff(&self, patch: &mut dyn Write) -> Result<Changes> {
        match self.compare_with_origin()? {
            Some(comparison) => comparison.diff(patch),
            None => self.workspace()?.diff(patch),
        }
    }

    /// The size of each file's part in that patch.
    pub fn diff_stat(&self) -> Result<Vec<FileStat>> {
        match self.compare_with_origin()? {
            Some(comparison) => comparison.stat(),
            None => self.workspace()?.stat(),
        }
    }

    /// Writes the commits that were made in the workspace to `file` as a git bundle, with their branches' names.
    /// Each further repository with new commits, such as a submodule, gets `file` with `.1`, `.2` and so on added.
    /// Without any, it writes nothing.
    pub fn bundle(&self, file: impl AsRef<Path>) -> Result<Vec<Bundle>> {
        match self.compare_with_origin()? {
            Some(comparison) => comparison.bundle(file.as_ref()),
            None => self.workspace()?.bundle(file.as_ref()),
        }
    }

    /// Makes the same changes in the host's folder. If a file changed on both sides, it writes nothing and fails
    /// with [`ErrorKind::Conflict`]. After any other failure, another call goes on where this one stopped.
    pub fn apply(&self) -> Result<Changes> {
        self.apply_with(&ApplyOptions::default())
    }

    /// Like [`apply`](Self::apply), but it can merge, and can take only some files.
    pub fn apply_with(&self, options: &ApplyOptions) -> Result<Changes> {
        let mut applied = Applied::default();
        let outcome = self.workspace()?.apply(options, &mut applied);
        self.log(vec![Note::Applied(applied)]);
        outcome.map_err(|error| {
            self.log_failure(&error);
            let remedy = format!(
                "see `cinderbox diff {}`, and make both sides agree or undo one; or {}name the paths to apply",
                self.name(),
                if options.merge { "" } else { "try --merge, or " }
            );
            if error.kind() == ErrorKind::Conflict { error.with_remedy(remedy) } else { error }
        })
    }

    /// Call it before removing a sandbox whose work is wanted. Like `run --apply`, it saves the new commits and all
    /// that it does not apply, in a folder under `unapplied` in the store whose name begins with the sandbox's.
    pub fn conclude_workspace(&self, apply: bool) -> Result<Applied> {
        let applied = self.workspace()?.conclude(self.name(), apply).inspect_err(|error| self.log_failure(error))?;
        self.log(vec![Note::Applied(applied.clone())]);
        Ok(applied)
    }

    pub(super) fn workspace(&self) -> Result<NamedWorkspace> {
        match self.record.workspace(&self.store) {
            Some(workspace) => NamedWorkspace::open(workspace, self.folder(), self.remote.clone()),
            None if self.has_origin() => {
                let name = self.name();
                let message =
                    format!("the sandbox {name} has no workspace to apply: a snapshot names no folder of yours");
                let remedy =
                    format!("run `cinderbox diff {name} | git apply` there, or create one with --workspace DIR");
                Err(Error::invalid(message, remedy))
            }
            None => Err(self.no_workspace()),
        }
    }

    fn compare_with_origin(&self) -> Result<Option<Comparison>> {
        if !self.has_origin() {
            return Ok(None);
        }
        self.read_origin()?.ok_or_else(|| self.no_workspace())?.compare(self.remote.clone()).map(Some)
    }

    fn no_workspace(&self) -> Error {
        let remedy = "create one with --workspace DIR, or fetch files with `cinderbox cp`";
        Error::invalid(format!("the sandbox {} has no workspace", self.name()), remedy)
    }
}
