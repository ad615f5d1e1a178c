//! A workspace that came with a snapshot. It has no folder on the host, so the snapshot's tree is the other side.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use super::baseline::Baseline;
use super::bundle::Bundler;
use super::fetch::Fetched;
use super::guest_files::{GuestFiles, if_there};
use super::patch::{Change, Side};
use super::rules::Rules;
use super::{Changes, FileStat, GUEST_PATH, Workspace, as_path};
use crate::agent::{FileKind, Transport};
use crate::base::{Context, Result};
use crate::types::Bundle;

/// The files of a snapshot's workspace, and its rules for what belongs to it.
pub struct SavedWorkspace {
    /// Its root is the guest's, and is never opened.
    workspace: Workspace,
    rules: Rules,
    files: Fetched,
}

/// How a sandbox differs from that.
pub struct Comparison {
    workspace: Workspace,
    transport: Arc<dyn Transport>,
    old: Fetched,
    new: Fetched,
}

impl SavedWorkspace {
    /// `guest` has been restored from the snapshot and not woken. `None` if it has no such folder.
    pub fn read(workspace: Workspace, guest: &Arc<dyn Transport>) -> Result<Option<Self>> {
        let files = GuestFiles::new(guest, None);
        if if_there(files.agent()?.info(GUEST_PATH))?.is_none_or(|top| top.kind != FileKind::Folder) {
            return Ok(None);
        }
        let mut rules = Rules::of_snapshot(files)?;
        let files = workspace.read_copy(guest, |tree| workspace.read_tree(tree, &mut rules, &Baseline::default()))?;
        rules.release_guest();
        Ok(Some(Self { workspace, rules, files }))
    }

    pub fn compare(self, transport: Arc<dyn Transport>) -> Result<Comparison> {
        let Self { workspace, mut rules, files: old } = self;
        let versions = old.files.iter().filter_map(|(path, blob)| Some((path.clone(), blob.as_ref()?.version)));
        let baseline = Baseline(versions.collect());
        let new = workspace.read_copy(&transport, |tree| workspace.read_tree(tree, &mut rules, &baseline))?;
        Ok(Comparison { workspace, transport, old, new })
    }
}

impl Comparison {
    pub fn diff(&self, patch: &mut dyn Write) -> Result<Changes> {
        let (mut output, mut changes) = (BufWriter::new(patch), Changes::default());
        for change in self.changes() {
            change.write(self.old.uses_sha256, &mut output).to("write the patch")?;
            let list = match (change.old, change.new) {
                (Side::Absent, _) => &mut changes.added,
                (_, Side::Absent) => &mut changes.removed,
                _ => &mut changes.changed,
            };
            list.push(as_path(change.path).into());
        }
        output.flush().to("write the patch").map(|()| changes)
    }

    pub fn stat(&self) -> Result<Vec<FileStat>> {
        self.changes().map(|change| change.stat(false).to("compare the files")).collect()
    }

    pub fn bundle(&self, file: &Path) -> Result<Vec<Bundle>> {
        Bundler::new(&self.workspace, &self.transport).without_checkout().save_all(&self.new, file)
    }

    fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.new.files.iter().map(|(path, new)| Change {
            path,
            old: Side::fetched(&self.old, self.old.files.get(path).and_then(Option::as_ref)),
            new: Side::fetched(&self.new, new.as_ref()),
        })
    }
}
