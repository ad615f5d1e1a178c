//! The workspace of a lasting sandbox, whose baseline lies in the sandbox's folder.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::baseline::Baseline;
use super::{Applied, Changes, Workspace};
use crate::command::path;
use crate::store::{link, wait_for_lock};
use crate::vm::Vm;
use crate::{Error, ErrorKind, Result, Sandbox, Store};

const BASELINE: &str = "workspace";
const LOCK: &str = "workspace-lock";

/// Copies `root` into a new sandbox, whose folder is `folder`.
pub fn install(store: &Store, vm: &Vm, root: &Path, user: Option<&str>, folder: &Path) -> Result<()> {
    let workspace = Workspace { store: store.clone(), root: root.into(), room: vm.shape.disk };
    workspace.send(vm, user.or(vm.guest.image.user.as_deref()))?.write(&folder.join(BASELINE))
}

/// Gives the sandbox in `fork` the baseline of the one in `parent`.
pub fn inherit(parent: &Path, fork: &Path) -> Result<()> {
    link(parent, fork, BASELINE)
}

impl Sandbox {
    /// Writes what the sandbox has changed in its workspace as a patch for `git apply`, which is safe to print.
    /// It leads from the host's files as they are now, so for a conflict it would undo the host's change.
    pub fn diff(&self, patch: &mut dyn Write) -> Result<Changes> {
        let (workspace, turn) = (self.workspace()?, self.hold_workspace()?);
        let baseline = Baseline::read(&self.folder().join(BASELINE))?;
        let fetched = workspace.fetch(&*self.link(), &baseline)?;
        drop(turn);
        workspace.diff(&fetched, &baseline, patch)
    }

    /// Makes the same changes in the host's folder. If a file changed on both sides, it writes nothing and fails
    /// with [`ErrorKind::Conflict`]. After any other failure, another call goes on where this one stopped.
    pub fn apply(&self) -> Result<Changes> {
        let (workspace, _turn) = (self.workspace()?, self.hold_workspace()?);
        let (file, mut applied) = (self.folder().join(BASELINE), Applied::default());
        let outcome = Baseline::read(&file).and_then(|mut baseline| {
            let fetched = workspace.fetch(&*self.link(), &baseline)?;
            let outcome = workspace.apply(&fetched, &mut baseline, &mut applied);
            let noted = baseline.write(&file);
            outcome.and_then(|changes| noted.map(|()| changes))
        });
        let remedy = format!("see `cinderbox diff {}`, and make both sides agree or undo one", self.name());
        self.log_apply(applied, outcome)
            .map_err(|error| if error.kind() == ErrorKind::Conflict { error.with_remedy(remedy) } else { error })
    }

    /// Keeps the baseline as it is for as long as the lock is held.
    pub(crate) fn hold_workspace(&self) -> Result<Option<File>> {
        let path = self.folder().join(LOCK);
        let hold = |_| wait_for_lock(&path);
        self.record.terms.workspace.as_ref().map(hold).transpose()
    }

    fn workspace(&self) -> Result<Workspace> {
        let Some(root) = &self.record.terms.workspace else {
            let remedy = "create one with --workspace DIR, or fetch files with `cinderbox cp`";
            return Err(Error::invalid(format!("the sandbox {} has no workspace", self.name()), remedy));
        };
        Ok(Workspace { store: self.store.clone(), root: path(root).into(), room: self.record.shape.disk })
    }
}
