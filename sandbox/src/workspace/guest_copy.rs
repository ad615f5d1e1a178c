//! A workspace that this process has copied into a guest.

use std::borrow::Cow;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::baseline::Baseline;
use super::fetch::Fetched;
use super::folder::Folder;
use super::plan::Plan;
use super::{Applied, BASELINE_FILE, GUEST_PATH, Workspace, apply, split};
use crate::agent::Transport;
use crate::base::{Context, Error, Result, lock, printable, random_name};
use crate::store::create_folder;
use crate::types::{Command, Ending, Options, Report};

pub struct GuestCopy {
    workspace: Workspace,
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
    /// Copies the folder into the guest, where it belongs to `owner`.
    pub fn send(workspace: Workspace, transport: Arc<dyn Transport>, owner: Option<&str>) -> Result<Self> {
        let baseline = Mutex::new(workspace.send(transport, owner)?);
        Ok(Self { workspace, baseline, is_fetching: Mutex::default(), fetched: Condvar::new() })
    }

    /// For a named sandbox, whose changes other processes fetch.
    pub fn move_baseline_to(&self, folder: &Path) -> Result<()> {
        std::mem::take(&mut *lock(&self.baseline)).write(&folder.join(BASELINE_FILE))
    }

    /// For a `run`, whose guest is gone afterwards: applies the changes of a command that succeeded, or else saves
    /// them, and says so in `report`.
    pub fn apply_or_save(&self, transport: Arc<dyn Transport>, report: &mut Report) {
        if matches!(report.ending, Ending::NotFound | Ending::NotExecutable) {
            return;
        }
        let (baseline, mut applied) = (&mut *lock(&self.baseline), Applied::default());
        let trouble = match report.ending {
            Ending::CpuTimeLimit | Ending::GuestCrash | Ending::GuestShutdown => {
                Some("the workspace's changes ended with the guest".into())
            }
            _ => match self.fetch(transport, baseline) {
                Ok(fetched) => self.workspace.settle(&fetched, baseline, report.status == 0, &mut applied),
                Err(error) => Some(error.prefixed("the workspace's changes are lost").to_string()),
            },
        };
        report.apply = Some(applied.into());
        let Some(trouble) = trouble else { return };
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

    fn fetch(&self, transport: Arc<dyn Transport>, baseline: &Baseline) -> Result<Fetched> {
        *lock(&self.is_fetching) = true;
        let fetched = self.workspace.fetch(transport, baseline);
        *lock(&self.is_fetching) = false;
        self.fetched.notify_all();
        fetched
    }
}

impl Workspace {
    /// Returns what the user has to know, unless all was applied.
    pub(super) fn settle(
        &self,
        fetched: &Fetched,
        baseline: &mut Baseline,
        succeeded: bool,
        applied: &mut Applied,
    ) -> Option<String> {
        let why = match succeeded {
            _ if fetched.files.is_empty() => return None,
            true => self.apply(fetched, baseline, applied).err()?.to_string(),
            false => "nothing was applied, because the command failed".into(),
        };
        Some(match self.save(fetched, baseline) {
            Ok(folder) => {
                let folder = applied.saved.insert(folder.display().to_string());
                format!("{why}\n  the sandbox's changes are saved in {}", printable(folder.as_bytes()))
            }
            Err(error) => format!("{why}\n  {}", error.prefixed("the sandbox's changes were not all saved")),
        })
    }

    fn save(&self, fetched: &Fetched, baseline: &Baseline) -> Result<PathBuf> {
        let saved = self.store.folder("unapplied")?.join(random_name());
        let (files, patch) = (saved.join("files"), saved.join("changes.patch"));
        create_folder(&files)?;
        let folder = Folder(File::open(&files).on("open", &files)?.into());
        for (path, blob) in fetched.files.iter().filter_map(|(path, blob)| Some((path, blob.as_ref()?))) {
            let (at, name) = split(path);
            let write = |parent| apply::write(&parent, name, None, blob, fetched.read(blob));
            folder.descend(at, true).and_then(write).on("write to", &files)?;
        }
        // Without the host's folder there is nothing to compare with, and the files must do.
        if let Ok(plan) = Folder::open(&self.root).and_then(|folder| Plan::new(folder, baseline, fetched)) {
            File::create(&patch).and_then(|mut file| plan.write_patch(&mut file)).on("write", &patch)?;
        }
        Ok(saved)
    }
}
