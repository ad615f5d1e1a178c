//! Creating a named sandbox: its folder is filled out of sight, and its supervisor names it once the guest is ready.

use std::os::fd::AsFd;
use std::time::Duration;

use cinderbox_snapshot::{IMAGE_FILE, Mount, STATE_FILE};

use super::{Sandbox, audited, origin, spawn};
use crate::audit::Log;
use crate::base::{Context, Error, ErrorKind, Result, now, random, random_name, to_bytes};
use crate::instance::{Resolved, Resolver};
use crate::network::egress::Egress;
use crate::network::variables;
use crate::store::staging::Staging;
use crate::store::{Store, check_name, link};
use crate::supervisor::folder::Folder;
use crate::supervisor::wire::{HostId, Plan, Record, Terms};
use crate::types::policy::keeping_placeholders;
use crate::types::{Command, Grants, Limits, Options, Settings};
use crate::vm::{Boot, Source};
use crate::workspace::{self, GitEnvironment, NamedWorkspace};

/// A save or an import that fills the host's disk frees it again, and must not take its neighbours' work with it.
const WAIT_FOR_SPACE: Duration = Duration::from_secs(60);

/// A sandbox about to be created.
#[derive(Clone)]
pub struct Draft<'a> {
    pub name: &'a str,
    pub snapshot: Option<String>,
    pub parent: Option<String>,
    pub terms: Terms,
    pub grants: Grants,
    pub console: bool,
    pub transient: bool,
    /// Its working set is all but sure to be written.
    pub has_work: bool,
    pub log: Option<&'a Log>,
}

impl Store {
    /// Starts a sandbox that lasts until it is removed, and returns when it is ready for commands.
    pub fn create(&self, options: &Options, settings: &Settings) -> Result<Sandbox> {
        let name = settings.name.clone().unwrap_or_else(|| format!("box-{:.8}", random_name()));
        audited::starting(options.audit.as_deref(), &name, |log| self.create_as(&name, options, settings, log))
    }

    fn create_as(&self, name: &str, options: &Options, settings: &Settings, log: Option<&Log>) -> Result<Sandbox> {
        check_name("sandbox", name)?;
        if Folder::of(self, name).0.exists() {
            return Err(taken(name));
        }
        Command { env: settings.env.clone(), ..Command::default() }.check()?;
        settings.check_labels()?;
        let workspace = workspace::granted(self, options)?.map(to_bytes);
        let mut grants = options.grants.clone();
        // The supervisor only shows it, and its encoding takes only UTF-8.
        grants.workspace = workspace.as_ref().map(|path| String::from_utf8_lossy(path).into_owned().into());
        let for_secrets = if grants.secrets.is_empty() { Vec::new() } else { variables(&Egress::new(self, &grants)?) };
        let in_workspace = workspace.as_ref().map(|_| to_bytes(workspace::GUEST_PATH));
        let terms = Terms {
            env: keeping_placeholders(for_secrets.iter().chain(&settings.env))
                .map(|(name, value)| (to_bytes(name), to_bytes(value)))
                .collect(),
            workdir: settings.workdir.as_ref().map(to_bytes).or(in_workspace),
            workspace,
            user: settings.user.clone(),
            timeout: settings.timeout,
            ttl: settings.ttl,
            limits: Limits { wait_for_space: WAIT_FOR_SPACE, ..options.limits() },
            audit: log.map(|log| to_bytes(log.path())),
            save_if_abandoned: settings.save_if_abandoned.then_some(true),
            update_workspace: options.update_workspace.then_some(true),
            labels: (!settings.labels.is_empty()).then(|| settings.labels.clone()),
            idle_stop: settings.idle_stop,
        };
        let (snapshot, console) = (options.snapshot.clone(), options.console);
        let (transient, has_work) = (settings.transient, options.interpreter.is_some());
        let draft = Draft { name, snapshot, parent: None, terms, grants, console, transient, has_work, log };
        if options.cold {
            Boot::verify_programs(self, options)?;
        }
        let mut resolver = Resolver::new(self, options);
        loop {
            match draft.clone().launch(self, resolver.resolve()?) {
                Ok((sandbox, warnings)) => {
                    options.warn(&warnings);
                    return Ok(sandbox);
                }
                Err(error) => resolver.recover(error)?,
            }
        }
    }
}

impl Draft<'_> {
    /// The sandbox gets its own links to its source's files, so that it outlives whatever it came from.
    /// Also returns warnings for the user.
    pub fn launch(self, store: &Store, Resolved { kvm, folder, source }: Resolved) -> Result<(Sandbox, Vec<String>)> {
        let Self { name, snapshot, parent, terms, grants, console, transient, has_work, log } = self;
        let socket = spawn::supervisor(store)?;
        let staging = Staging::new(store)?;
        let (names, kernel) = match &source {
            Source::Boot(boot) => (vec![IMAGE_FILE.into()], Some(&boot.kernel)),
            Source::Restore(snapshot) => (snapshot.manifest.shared_files().chain([STATE_FILE.into()]).collect(), None),
        };
        if parent.is_some() && terms.workspace.is_some() {
            NamedWorkspace::inherit(&folder, &staging.path())?;
        }
        names.iter().try_for_each(|name: &String| link(&folder, &staging.path(), name))?;
        let mounts = source.mounts();
        for (index, new) in (source.machine().1.mounts().len()..).zip(source.new_mounts()) {
            std::fs::hard_link(&new.source, staging.path().join(Mount::file_name(index))).on("link", &new.source)?;
        }
        origin::keep(&source, &folder, &staging.path(), terms.workspace.is_some())?;
        let (shape, guest) = source.machine();
        let record = Record {
            host: HostId::of_this_host(),
            created_at: now().as_secs(),
            shape,
            image: guest.image.clone(),
            snapshot,
            parent,
            terms,
            id: u64::from_le_bytes(random()),
            cpu_baseline: guest.cpu_baseline,
            mounts: (!mounts.is_empty()).then_some(mounts),
        };
        Folder(staging.path()).write_record(&record)?;

        let plan = Plan {
            store: to_bytes(store.root()),
            staging: to_bytes(staging.path()),
            name: name.into(),
            boot: kernel.map(|_| guest.clone()),
            console,
            audit_id: log.map(|log| log.id().into()),
            grants,
            transient,
            git: record.terms.workspace.as_ref().map(|_| GitEnvironment::capture()),
            resume: None,
            has_work: has_work.then_some(true),
        };
        let files: Vec<_> = [&kvm, staging.lock()].into_iter().chain(kernel).map(AsFd::as_fd).collect();
        let warnings = spawn::instruct(store, &socket, &plan, &files);
        let warnings = warnings.map_err(|error| if error.kind() == ErrorKind::Exists { taken(name) } else { error })?;
        Ok((Sandbox { liveness: transient.then(|| socket.into()), ..Sandbox::new(store, name, record) }, warnings))
    }
}

fn taken(name: &str) -> Error {
    let remedy = format!("choose another name, or remove it with `cinderbox rm {name}`");
    Error::new(ErrorKind::Exists, format!("there is a sandbox {name} already"), remedy)
}
