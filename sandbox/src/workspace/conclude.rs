//! The end of a sandbox whose work is wanted: what is not applied is saved, and so are its commits.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::baseline::Baseline;
use super::bundle::Bundler;
use super::fetch::Fetched;
use super::folder::Folder;
use super::plan::Plan;
use super::{Workspace, apply, split};
use crate::agent::Transport;
use crate::base::{Context, Error, Result, printable, random_name};
use crate::store::{create_folder, staging};
use crate::types::Applied;

impl Workspace {
    /// Applies the changes, unless there is a reason why they stay `unapplied`. What has to be saved goes to a new
    /// folder in the store, whose name begins with `prefix`.
    pub(super) fn conclude(
        &self,
        transport: &Arc<dyn Transport>,
        fetched: &Fetched,
        baseline: &mut Baseline,
        unapplied: Option<&str>,
        prefix: &str,
    ) -> Applied {
        let saved = self.store.root().join(format!("unapplied/{prefix}{}", random_name()));
        let mut applied = Applied::default();
        let mut problems = Vec::from_iter(self.settle(fetched, baseline, unapplied, &saved, &mut applied));
        applied.is_incomplete = !problems.is_empty() && applied.saved.is_none();
        for error in self.save_commits(transport, fetched, &saved, &mut applied) {
            problems.insert(0, error.prefixed("the sandbox's commits were not all saved").to_string());
            applied.is_incomplete = true;
        }
        applied.problem = (!problems.is_empty()).then(|| problems.join("\n  "));
        applied
    }

    /// Returns what the user has to know, unless all was applied.
    pub(super) fn settle(
        &self,
        fetched: &Fetched,
        baseline: &mut Baseline,
        unapplied: Option<&str>,
        saved: &Path,
        applied: &mut Applied,
    ) -> Option<String> {
        let why = match unapplied {
            _ if fetched.files.is_empty() => return None,
            None => self.apply(fetched, baseline, applied).err()?.to_string(),
            Some(why) => why.into(),
        };
        Some(match self.save(fetched, baseline, saved) {
            Ok(()) => {
                let folder = applied.saved.insert(saved.display().to_string());
                format!("{why}\n  the sandbox's changes are saved in {}", printable(folder.as_bytes()))
            }
            Err(error) => format!("{why}\n  {}", error.prefixed("the sandbox's changes were not all saved")),
        })
    }

    fn save(&self, fetched: &Fetched, baseline: &Baseline, saved: &Path) -> Result<()> {
        // Without the host's folder there is nothing to compare with, and the files must do.
        let plan = Folder::open(&self.root).and_then(|folder| Plan::new(folder, baseline, fetched)).ok();
        let (files, patch) = (saved.join("files"), saved.join("changes.patch"));
        create_folder(&files)?;
        let folder = Folder(File::open(&files).on("open", &files)?.into());
        for (path, blob) in fetched.files.iter().filter_map(|(path, blob)| Some((path, blob.as_ref()?))) {
            let (at, name) = split(path);
            let write =
                |parent| apply::draft(&parent, None, blob.version.kind, blob.mode, fetched.read(blob))?.rename(name);
            folder.descend(at, true).and_then(write).on("write to", &files)?;
        }
        folder.sync(&fetched.files.keys().map(Vec::as_slice).collect::<Vec<_>>()).on("write to", &files)?;
        if let Some(plan) = plan {
            let mut file = File::create(&patch).on("create", &patch)?;
            plan.write_patch(&mut file).and_then(|()| file.sync_all()).on("write", &patch)?;
        }
        sync_names(saved)
    }

    /// One repository's failure does not cost the others' commits.
    fn save_commits(
        &self,
        transport: &Arc<dyn Transport>,
        fetched: &Fetched,
        saved: &Path,
        applied: &mut Applied,
    ) -> Vec<Error> {
        const MAX_ERRORS: usize = 10;
        let (mut bundler, mut errors) = (Bundler::new(self, transport), Vec::new());
        for folder in &fetched.repositories {
            let name = match folder[..] {
                [] => "commits.bundle".into(),
                _ => format!("nested-{}.bundle", applied.bundles.len()),
            };
            let (was_spent, place) = (bundler.is_spent(), || create_folder(saved).map(|()| saved.join(name)));
            errors.extend(bundler.save(folder, place, &mut applied.bundles).err());
            if was_spent {
                break;
            }
        }
        errors.truncate(MAX_ERRORS);
        errors.extend(fetched.has_all_repositories().err());
        if let Some(first) = applied.bundles.first() {
            applied.bundle = first.folder.as_os_str().is_empty().then(|| first.path.display().to_string());
            errors.extend(sync_names(saved).err());
        }
        errors
    }
}

/// The folder of all unapplied changes may be new as well.
fn sync_names(saved: &Path) -> Result<()> {
    saved.ancestors().take(3).try_for_each(|folder| staging::sync(folder).on("write to", folder))
}
