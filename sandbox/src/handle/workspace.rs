//! The workspace of a named sandbox, whose baseline lies in the sandbox's folder.

use std::fs::File;
use std::io::Write;

use super::Sandbox;
use crate::base::{Error, ErrorKind, Result, path_from_bytes};
use crate::store::wait_for_lock;
use crate::supervisor::wire::Note;
use crate::types::Applied;
use crate::workspace::{BASELINE_FILE, Baseline, Changes, Workspace};

const LOCK: &str = "workspace-lock";

impl Sandbox {
    /// Writes what the sandbox has changed in its workspace as a patch for `git apply`, which is safe to print.
    /// It leads from the host's files as they are now, so for a conflict it would undo the host's change.
    pub fn diff(&self, patch: &mut dyn Write) -> Result<Changes> {
        let (workspace, turn) = (self.workspace()?, self.hold_workspace()?);
        let baseline = Baseline::read(&self.folder().join(BASELINE_FILE))?;
        let fetched = workspace.fetch(self.remote.clone(), &baseline)?;
        drop(turn);
        workspace.diff(&fetched, &baseline, patch)
    }

    /// Makes the same changes in the host's folder. If a file changed on both sides, it writes nothing and fails
    /// with [`ErrorKind::Conflict`]. After any other failure, another call goes on where this one stopped.
    pub fn apply(&self) -> Result<Changes> {
        let (workspace, _turn) = (self.workspace()?, self.hold_workspace()?);
        let mut applied = Applied::default();
        let outcome = self.fetch_and_apply(&workspace, &mut applied);
        self.log(vec![Note::Applied(applied)]);
        outcome.map_err(|error| {
            self.log_failure(&error);
            let remedy = format!("see `cinderbox diff {}`, and make both sides agree or undo one", self.name());
            if error.kind() == ErrorKind::Conflict { error.with_remedy(remedy) } else { error }
        })
    }

    /// Keeps the baseline as it is for as long as the lock is held.
    pub(super) fn hold_workspace(&self) -> Result<Option<File>> {
        self.record.terms.workspace.is_some().then(|| wait_for_lock(&self.folder().join(LOCK))).transpose()
    }

    fn fetch_and_apply(&self, workspace: &Workspace, applied: &mut Applied) -> Result<Changes> {
        let file = self.folder().join(BASELINE_FILE);
        let mut baseline = Baseline::read(&file)?;
        let fetched = workspace.fetch(self.remote.clone(), &baseline)?;
        let outcome = workspace.apply(&fetched, &mut baseline, applied);
        // What was written before a failure counts too.
        let noted = baseline.write(&file);
        outcome.and_then(|changes| noted.map(|()| changes))
    }

    fn workspace(&self) -> Result<Workspace> {
        let Some(root) = &self.record.terms.workspace else {
            let remedy = "create one with --workspace DIR, or fetch files with `cinderbox cp`";
            return Err(Error::invalid(format!("the sandbox {} has no workspace", self.name()), remedy));
        };
        Ok(Workspace::new(&self.store, path_from_bytes(root), self.record.shape.disk))
    }
}
