//! The workspace of a named sandbox. Its baseline lies in the sandbox's folder, for any process to work with.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cinderbox_protocol::Bytes;

use super::baseline::Baseline;
use super::bases::{self, BaseWriter, Bases};
use super::bundle::Bundler;
use super::fetch::Fetched;
use super::folder::Folder;
use super::journal::Journal;
use super::patch::MAX_TEXT;
use super::plan::Plan;
use super::{Changes, FileStat, GUEST_PATH, Workspace, as_path, show};
use crate::agent::Transport;
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::{link, sealed, wait_for_lock};
use crate::types::{Applied, ApplyOptions, Bundle};

const BASELINE_FILE: &str = "workspace";
/// Lists the guest's folders that ignore themselves, if an update has found any.
const IGNORED_FILE: &str = "workspace-ignored";
const LOCK: &str = "workspace-lock";

/// Nobody else changes the baseline while this exists.
pub struct NamedWorkspace {
    workspace: Workspace,
    folder: PathBuf,
    transport: Arc<dyn Transport>,
    lock: File,
}

impl NamedWorkspace {
    /// Notes what has been sent to a new sandbox, in its `folder`.
    pub(super) fn create(workspace: &Workspace, baseline: &Baseline, folder: &Path) -> Result<()> {
        if !workspace.self_ignored.is_empty() {
            let paths: Vec<Bytes> = workspace.self_ignored.iter().cloned().map(Into::into).collect();
            fs::write(folder.join(IGNORED_FILE), sealed::encode(&paths)).on("write to", folder)?;
        }
        baseline.write(&folder.join(BASELINE_FILE))
    }

    /// `folder` is the sandbox's.
    pub fn open(mut workspace: Workspace, folder: &Path, transport: Arc<dyn Transport>) -> Result<Self> {
        let ignored = folder.join(IGNORED_FILE);
        if ignored.exists() {
            let paths: Vec<Bytes> = fs::read(&ignored).and_then(|bytes| sealed::decode(&bytes)).on("read", &ignored)?;
            workspace.self_ignored = paths.into_iter().map(Into::into).collect();
        }
        let named = Self { workspace, folder: folder.into(), transport, lock: wait_for_lock(&folder.join(LOCK))? };
        if Journal::exists(folder) {
            let mut baseline = named.baseline()?;
            Journal::replay(folder, &named.workspace.root, &mut baseline)?;
            named.commit(&baseline)?;
        }
        Ok(named)
    }

    /// Gives the sandbox or the checkpoint in `to` the baseline of the one in `from`.
    pub fn inherit(from: &Path, to: &Path) -> Result<()> {
        let bases = bases::files_in(from)?;
        let names = bases.iter().filter_map(|path| path.file_name()?.to_str());
        let ignored = from.join(IGNORED_FILE).exists().then_some(IGNORED_FILE);
        names.chain(ignored).chain([BASELINE_FILE]).try_for_each(|name| link(from, to, name))
    }

    pub fn diff(self, patch: &mut dyn Write) -> Result<Changes> {
        let (baseline, fetched) = self.fetch()?;
        // The reader may be a pager.
        drop(self.lock);
        self.workspace.diff(&fetched, &baseline, patch)
    }

    pub fn stat(&self) -> Result<Vec<FileStat>> {
        let (baseline, fetched) = self.fetch()?;
        Plan::new(Folder::open(&self.workspace.root)?, &baseline, &fetched)?.stat().to("compare the files")
    }

    pub fn bundle(&self, file: &Path) -> Result<Vec<Bundle>> {
        let (_, fetched) = self.fetch()?;
        Bundler::new(&self.workspace, &self.transport).save_all(&fetched, file)
    }

    pub fn apply(&self, options: &ApplyOptions, applied: &mut Applied) -> Result<Changes> {
        let (mut baseline, mut fetched) = self.fetch()?;
        self.keep_only(&options.paths, &mut fetched)?;
        let mut plan = self.workspace.plan(&fetched, &baseline)?;
        if options.merge {
            plan.merge(&Bases::open(&self.folder)?, &baseline).to("merge the files")?;
        }
        plan.refuse_conflicts(applied)?;
        self.keep_bases(&fetched)?;
        let outcome = plan.apply(&mut baseline, applied, Some(Journal::begin(&self.folder)?));
        // What was written before a failure counts too.
        let noted = self.commit(&baseline);
        outcome.and_then(|changes| noted.map(|()| changes))
    }

    /// Does for a sandbox that is about to go what `run --apply` does. `name` begins that of the folder with its changes.
    pub fn conclude(&self, name: &str, apply: bool) -> Result<Applied> {
        let (mut baseline, fetched) = self.fetch()?;
        let unapplied = if apply { None } else { Some("the sandbox has changes that were not applied") };
        let applied = self.workspace.conclude(&self.transport, &fetched, &mut baseline, unapplied, &format!("{name}-"));
        // The baseline hardly matters now, and where the changes went does.
        let _ = self.commit(&baseline);
        Ok(applied)
    }

    fn baseline(&self) -> Result<Baseline> {
        Baseline::read(&self.folder.join(BASELINE_FILE))
    }

    fn commit(&self, baseline: &Baseline) -> Result<()> {
        baseline.write(&self.folder.join(BASELINE_FILE))?;
        Journal::remove(&self.folder)
    }

    fn fetch(&self) -> Result<(Baseline, Fetched)> {
        let baseline = self.baseline()?;
        let fetched = self.workspace.fetch(Arc::clone(&self.transport), &baseline)?;
        Ok((baseline, fetched))
    }

    /// The guest's files are about to become the baseline.
    fn keep_bases(&self, fetched: &Fetched) -> Result<()> {
        let mut writer = BaseWriter::new(&self.folder);
        for blob in fetched.files.values().flatten().filter(|blob| blob.len <= MAX_TEXT) {
            let mut text = Vec::new();
            fetched.read(blob).read_to_end(&mut text).to("read the workspace's changes")?;
            writer.add(blob.version, &text)?;
        }
        writer.finish()
    }

    /// Drops the changes outside `paths`, if there are any.
    fn keep_only(&self, paths: &[PathBuf], fetched: &mut Fetched) -> Result<()> {
        let mut wanted = Vec::new();
        for path in paths {
            let inner =
                [&self.workspace.root, Path::new(GUEST_PATH)].iter().find_map(|root| path.strip_prefix(root).ok());
            let inner: PathBuf = inner.unwrap_or(path).components().filter(|part| *part != Component::CurDir).collect();
            let is_known = inner.as_os_str().is_empty() || fetched.present.contains(inner.as_os_str().as_bytes());
            if !is_known && !fetched.files.keys().any(|changed| as_path(changed).starts_with(&inner)) {
                let message = format!("the sandbox's workspace has no {}", show(path.as_os_str().as_bytes()));
                return Err(Error::new(
                    ErrorKind::NotFound,
                    message,
                    "give paths from the workspace's top, as `diff --stat` shows them",
                ));
            }
            wanted.push(inner);
        }
        fetched
            .files
            .retain(|changed, _| paths.is_empty() || wanted.iter().any(|path| as_path(changed).starts_with(path)));
        Ok(())
    }
}
