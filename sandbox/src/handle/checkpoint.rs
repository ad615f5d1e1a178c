//! Saving a sandbox: as a snapshot, or as a checkpoint from which forks start and to which it can return.

use std::os::fd::AsFd;
use std::{fmt, fs};

use cinderbox_snapshot::{Manifest, STATE_FILE, Snapshot, read_manifest};

use super::create::Draft;
use super::{Sandbox, audited, origin};
use crate::audit::Text;
use crate::base::{Context, Error, Result, now, path_from_bytes, random_name, to_bytes};
use crate::instance::{Resolved, disk_only};
use crate::store::staging::Staging;
use crate::store::staging::replace::replace;
use crate::store::{Store, check_name, link, snapshots};
use crate::supervisor::wire::{Note, Request, Terms};
use crate::types::{Grants, SaveOptions};
use crate::vm::{Source, host};
use crate::workspace::NamedWorkspace;

const MAX_FORKS: usize = 4096;

/// A sandbox as it was, with its settings and grants. Unlike a snapshot it has no name and is not synced to disk, and
/// it lasts only until it is dropped.
pub struct Checkpoint {
    store: Store,
    staging: Staging,
    name: String,
    terms: Terms,
    grants: Grants,
    transient: bool,
}

impl Sandbox {
    /// Saves memory, processes and disk as the snapshot `name`, durably. The sandbox goes on.
    pub fn save(&self, name: &str) -> Result<()> {
        self.save_with(name, &SaveOptions::default()).map(drop)
    }

    /// Like [`save`](Self::save), but it can replace a snapshot, and keep the sandbox's defaults. Returns the names of
    /// the variables that it then keeps. Secrets' placeholders and the settings for their CA never are.
    pub fn save_with(&self, name: &str, options: &SaveOptions) -> Result<Vec<String>> {
        let kept = self.store_snapshot(name, options).inspect_err(|error| self.log_failure(error))?;
        self.log(vec![Note::Saved(Text::new(name))]);
        Ok(kept)
    }

    /// Starts `count` independent copies of this sandbox as it is now. If one fails, none is left. They share its
    /// unchanged memory and disk, and inherit its settings and grants, but no published port.
    /// Each has its whole time to live anew.
    pub fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        self.fork_with_names(count, || format!("{:.54}-{:.8}", self.name(), random_name()))
    }

    /// Like [`fork`](Self::fork), for a caller whose forks must not give their parent's name away.
    #[doc(hidden)]
    pub fn fork_with_names(&self, count: usize, new_name: impl Fn() -> String) -> Result<Vec<Sandbox>> {
        let forks = self.start_forks(count, new_name).inspect_err(|error| self.log_failure(error))?;
        self.log(forks.iter().map(|fork| Note::Forked(Text::new(fork.name()))).collect());
        Ok(forks)
    }

    /// Saves memory, processes and disk for [`Checkpoint::restore`]. The sandbox goes on.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        // No apply may come between the save and the baseline that goes with it.
        let workspace = self.record.terms.workspace.is_some().then(|| self.workspace()).transpose()?;
        let staging = self.capture(true)?;
        if workspace.is_some() {
            NamedWorkspace::inherit(self.folder(), &staging.path())?;
        } else {
            origin::inherit(self.folder(), &staging.path())?;
        }
        Ok(Checkpoint {
            store: self.store.clone(),
            staging,
            name: self.name().into(),
            terms: self.record.terms.clone(),
            grants: self.grants()?,
            transient: self.liveness.is_some(),
        })
    }

    fn store_snapshot(&self, name: &str, options: &SaveOptions) -> Result<Vec<String>> {
        let target = match options.replace {
            true => snapshots::folder(&self.store, name)?,
            false => snapshots::vacancy(&self.store, name)?,
        };
        let (image, kept) = options.keep_defaults.then(|| self.kept_defaults()).transpose()?.unzip();
        let staging = self.capture(false)?;
        let folder = staging.path();
        let rewrite = |manifest: &Manifest| {
            fs::remove_file(folder.join(STATE_FILE)).and_then(|()| manifest.write(&folder)).on("write to", &folder)
        };
        if options.disk_only {
            disk_only::drop_memory(&self.store, &folder, self.record.terms.limits, rewrite)?;
        }
        // The supervisor may be older than this option.
        if let Some(image) = image {
            let mut manifest = read_manifest(&folder)?;
            manifest.guest.image = image;
            rewrite(&manifest)?;
        }
        match options.replace {
            true => replace(&self.store, &staging, name)?,
            false => snapshots::publish(&staging, &target, name)?,
        }
        Ok(kept.unwrap_or_default())
    }

    fn start_forks(&self, count: usize, new_name: impl Fn() -> String) -> Result<Vec<Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::invalid(
                format!("cannot make {count} forks at once"),
                format!("ask for 1 to {MAX_FORKS}"),
            ));
        }
        let (checkpoint, mut forks) = (self.checkpoint()?, Vec::new());
        for _ in 0..count {
            match checkpoint.fork(&new_name()) {
                Ok(fork) => forks.push(fork),
                Err(error) => {
                    forks.iter().for_each(|fork| drop(fork.remove()));
                    return Err(error);
                }
            }
        }
        Ok(forks)
    }

    /// A snapshot that has no name, and is not synced to disk.
    pub(super) fn capture(&self, copy_ahead: bool) -> Result<Staging> {
        let staging = Staging::new(&self.store)?;
        let request = Request::Save { folder: to_bytes(staging.path()), copy_ahead: Some(copy_ahead) };
        // The supervisor has deadlines of its own, which follow the sandbox's size.
        let save = || self.remote.ask_and_watch(&request, &[staging.lock().as_fd()]).map(drop);
        let saved = self.ask_or_lock(save, |_| {
            let manifest = Manifest { saved_at: now().as_secs(), ..read_manifest(self.folder())? };
            manifest.shared_files().try_for_each(|name| link(self.folder(), &staging.path(), &name))?;
            manifest.write(&staging.path()).on("write to", &staging.path())
        });
        saved.map_err(|error| error.prefixed(format_args!("cannot save {}", self.name())))?;
        Ok(staging)
    }
}

impl Checkpoint {
    /// Starts the sandbox again from here, under its name and with its ports. Remove the one that has them first.
    pub fn restore(&self) -> Result<Sandbox> {
        self.start(&self.name, &self.grants, self.transient)
    }

    fn fork(&self, name: &str) -> Result<Sandbox> {
        check_name("sandbox", name)?;
        self.start(name, &Grants { ports: Vec::new(), ..self.grants.clone() }, false)
    }

    fn start(&self, name: &str, grants: &Grants, transient: bool) -> Result<Sandbox> {
        audited::starting(self.terms.audit.as_ref().map(|path| path_from_bytes(path)), name, |log| {
            let draft = Draft {
                name,
                snapshot: None,
                parent: Some(self.name.clone()),
                terms: self.terms.clone(),
                grants: grants.clone(),
                console: false,
                transient,
                has_work: false,
                log,
            };
            let folder = self.staging.path();
            let source = Source::Restore(Snapshot::open(&folder)?.into());
            draft
                .launch(&self.store, Resolved { kvm: host::open_kvm(true)?, folder, source })
                .map(|(sandbox, _)| sandbox)
        })
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("sandbox", &self.name).finish_non_exhaustive()
    }
}
