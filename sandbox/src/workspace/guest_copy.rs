//! A workspace that this process has copied into a guest.

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::baseline::Baseline;
use super::bases::BaseWriter;
use super::named::NamedWorkspace;
use super::send::Sent;
use super::{GUEST_PATH, GitEnvironment, Workspace};
use crate::agent::Transport;
use crate::base::{Error, Result, lock};
use crate::types::{Applied, Command, Ending, Options, Report};

pub struct GuestCopy {
    workspace: Workspace,
    /// What the user should know of the copy.
    pub warnings: Vec<String>,
    baseline: Mutex<Baseline>,
    /// The command has ended, and its changes are being read.
    is_fetching: Mutex<bool>,
    fetched: Condvar,
}

/// `command`, starting in the workspace if there is one and it names no other folder.
pub fn starting_there<'a>(options: &Options, command: &'a Command) -> Result<Cow<'a, Command>> {
    match (&options.grants.workspace, &command.workdir) {
        (None, _) if options.apply => Err(Error::invalid("there is no workspace to apply", "add --workspace DIR")),
        (Some(_), None) => Ok(Cow::Owned(Command { workdir: Some(GUEST_PATH.into()), ..command.clone() })),
        _ => Ok(Cow::Borrowed(command)),
    }
}

impl GuestCopy {
    /// Copies the folder into the guest, where it belongs to `owner`. The baseline of a named sandbox goes into that
    /// one's `folder`, for other processes.
    /// With `updates`, the copy that the guest has is changed in place.
    pub fn send(
        mut workspace: Workspace,
        transport: Arc<dyn Transport>,
        owner: Option<&str>,
        git: &GitEnvironment,
        folder: Option<&Path>,
        updates: bool,
    ) -> Result<Self> {
        let bases = folder.map(BaseWriter::new);
        let Sent { mut baseline, warnings } = match updates {
            true => workspace.update(transport, owner, git, bases)?,
            false => workspace.send(transport, owner, git, bases, None)?,
        };
        if let Some(folder) = folder {
            NamedWorkspace::create(&workspace, &std::mem::take(&mut baseline), folder)?;
        }
        Ok(Self {
            workspace,
            warnings,
            baseline: baseline.into(),
            is_fetching: Mutex::default(),
            fetched: Condvar::new(),
        })
    }

    /// For a `run`, whose guest is gone afterwards: applies the changes of a command that succeeded, or else saves
    /// them, and says so in `report`.
    pub fn apply_or_save(&self, transport: Arc<dyn Transport>, report: &mut Report) {
        if matches!(report.ending, Ending::NotFound | Ending::NotExecutable) {
            return;
        }
        let lost = |problem: String| Applied { problem: Some(problem), is_incomplete: true, ..Applied::default() };
        let applied = match report.ending {
            Ending::CpuTimeLimit | Ending::GuestCrash | Ending::GuestShutdown => {
                lost("the workspace's changes ended with the guest".into())
            }
            _ => self
                .conclude(&transport, report.status == 0)
                .unwrap_or_else(|error| lost(error.prefixed("the workspace's changes are lost").to_string())),
        };
        let Some(trouble) = report.apply.insert(applied.into()).problem.clone() else { return };
        if report.status == 0 {
            (report.status, report.ending) = (125, Ending::Failure);
        }
        report.message = Some(report.message.take().map(|message| message + "\n  ").unwrap_or_default() + &trouble);
    }

    /// Waits up to `time` for a reading of the changes to end, and says whether it is still going on.
    pub fn is_fetching_after(&self, time: Duration) -> bool {
        let waited = self.fetched.wait_timeout_while(lock(&self.is_fetching), time, |is_fetching| *is_fetching);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn conclude(&self, transport: &Arc<dyn Transport>, succeeded: bool) -> Result<Applied> {
        let baseline = &mut *lock(&self.baseline);
        let unapplied = (!succeeded).then_some("nothing was applied, because the command failed");
        *lock(&self.is_fetching) = true;
        let fetched = self.workspace.fetch(Arc::clone(transport), baseline);
        let applied = fetched.map(|fetched| self.workspace.conclude(transport, &fetched, baseline, unapplied, ""));
        *lock(&self.is_fetching) = false;
        self.fetched.notify_all();
        applied
    }
}
