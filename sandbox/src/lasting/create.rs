//! Creating a lasting sandbox: its folder is filled out of sight, and its supervisor names it once the guest is ready.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cinderbox_snapshot::{Guest, IMAGE_FILE, Manifest, STATE_FILE, Shape};
use cinderbox_vmm::control;

use super::audited;
use super::folder::Folder;
use super::wire::{Answer, HostId, Plan, Record, Terms};
use crate::audit::Log;
use crate::command::bytes;
use crate::egress::Egress;
use crate::error::Context;
use crate::options::Limits;
use crate::policy::keeping_placeholders;
use crate::staging::Staging;
use crate::start::{self, Beginning};
use crate::store::{check_name, link};
use crate::vm::Boot;
use crate::{Command, Error, ErrorKind, Grants, Options, Result, Sandbox, Store, gateway, helper, host, workspace};

/// A save or an import that fills the host's disk frees it again, and must not take its neighbours' work with it.
const WAIT_FOR_SPACE: Duration = Duration::from_secs(60);

/// What [`Store::create`] needs beyond the machine's [`Options`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Also the guest's host name; random if unset.
    pub name: Option<String>,
    /// Remove the sandbox this long after it was created.
    pub ttl: Option<Duration>,
    /// Variables for every command.
    pub env: Vec<(OsString, OsString)>,
    /// The working folder of commands that name none.
    pub workdir: Option<PathBuf>,
    /// The user of commands that name none.
    pub user: Option<String>,
    /// The time limit of commands that have none.
    pub timeout: Option<Duration>,
    /// Remove the sandbox when its handle and all clones of that are gone, even if this process is killed.
    /// Forks do not inherit this.
    pub transient: bool,
}

/// A sandbox about to be created.
pub struct Draft<'a> {
    pub store: &'a Store,
    pub kvm: &'a File,
    pub name: String,
    pub snapshot: Option<String>,
    pub parent: Option<String>,
    pub terms: Terms,
    pub grants: Grants,
    pub console: bool,
    pub transient: bool,
    pub log: Option<&'a Log>,
}

impl Store {
    /// Starts a sandbox that lasts until it is removed, and returns when it is ready for commands.
    pub fn create(&self, options: &Options, settings: &Settings) -> Result<Sandbox> {
        let name = settings.name.clone().unwrap_or_else(|| format!("box-{:.8}", host::random_name()));
        audited::starting(options.audit.as_deref(), &name, |log| self.create_as(&name, options, settings, log))
    }

    fn create_as(&self, name: &str, options: &Options, settings: &Settings, log: Option<&Log>) -> Result<Sandbox> {
        check_name("sandbox", name)?;
        if Folder::of(self, name).0.exists() {
            return Err(taken(name));
        }
        Command { env: settings.env.clone(), ..Command::default() }.check()?;
        let workspace = workspace::granted(self, options)?.map(bytes);
        let mut grants = options.grants.clone();
        // The supervisor only shows it, and its encoding takes only UTF-8.
        grants.workspace = workspace.as_ref().map(|path| String::from_utf8_lossy(path).into_owned().into());
        let for_secrets =
            if grants.secrets.is_empty() { Vec::new() } else { gateway::variables(&Egress::new(self, &grants)?) };
        let terms = Terms {
            env: keeping_placeholders(for_secrets.iter().chain(&settings.env))
                .map(|(name, value)| (bytes(name), bytes(value)))
                .collect(),
            workdir: settings.workdir.as_ref().map(bytes).or(workspace.as_ref().map(|_| bytes(workspace::GUEST_PATH))),
            workspace,
            user: settings.user.clone(),
            timeout: settings.timeout,
            ttl: settings.ttl,
            limits: Limits { wait_for_space: WAIT_FOR_SPACE, ..options.limits() },
            audit: log.map(|log| bytes(log.path())),
        };
        let snapshot = options.snapshot.clone();
        start::begin(self, options, |kvm, beginning| {
            let (name, snapshot, terms) = (name.to_owned(), snapshot.clone(), terms.clone());
            let draft = Draft {
                store: self,
                kvm,
                name,
                snapshot,
                parent: None,
                terms,
                grants: grants.clone(),
                console: options.console,
                transient: settings.transient,
                log,
            };
            match beginning {
                Beginning::Restore(folder, snapshot) => draft.restore(folder, &snapshot.manifest),
                Beginning::Boot(folder, boot) => {
                    let Boot { shape, kernel, guest, .. } = *boot;
                    draft.launch(folder, [IMAGE_FILE.into()], shape, guest, Some(kernel))
                }
            }
        })
    }
}

impl Draft<'_> {
    /// Starts it from the snapshot in `folder`.
    pub fn restore(self, folder: &Path, manifest: &Manifest) -> Result<Sandbox> {
        let files = manifest.shared_files().chain([STATE_FILE.into()]);
        self.launch(folder, files, manifest.shape, manifest.guest.clone(), None)
    }

    /// The sandbox gets its own links to the `files` in `from`, so that it outlives whatever it came from.
    fn launch(
        self,
        from: &Path,
        files: impl IntoIterator<Item = String>,
        shape: Shape,
        guest: Guest,
        kernel: Option<File>,
    ) -> Result<Sandbox> {
        let Self { store, kvm, name, snapshot, parent, terms, grants, console, transient, log } = self;
        let (mut first_half, socket) = helper::spawn_supervisor().to("start the supervisor")?;
        let _ = first_half.wait();
        let staging = Staging::new(store)?;
        files.into_iter().try_for_each(|file| link(from, &staging.path(), &file))?;
        if parent.is_some() && terms.workspace.is_some() {
            workspace::inherit(from, &staging.path())?;
        }
        let (host, created_at) = (HostId::of_this_host(), host::now().as_secs());
        let (image, cpu_baseline) = (guest.image.clone(), guest.cpu_baseline);
        let record = Record {
            host,
            created_at,
            shape,
            image,
            snapshot,
            parent,
            terms,
            id: u64::from_le_bytes(host::random()),
            cpu_baseline,
        };
        Folder(staging.path()).write_record(&record)?;

        let boot = kernel.is_some().then_some(guest);
        let audit_id = log.map(|log| log.id().into());
        let plan = Plan {
            store: bytes(store.root()),
            staging: bytes(staging.path()),
            name,
            boot,
            console,
            audit_id,
            grants,
            transient,
        };
        let files: Vec<_> = [kvm, staging.lock()].into_iter().chain(&kernel).map(AsFd::as_fd).collect();
        control::send(&socket, &plan, &files).to("start the supervisor")?;
        match control::receive(&socket) {
            Ok(Some((Answer::Done, _))) => {
                Ok(Sandbox { tie: transient.then(|| socket.into()), ..Sandbox::new(store, &plan.name, record) })
            }
            Ok(Some((Answer::Failed(error), _))) if error.kind() == ErrorKind::Exists => Err(taken(&plan.name)),
            Ok(Some((Answer::Failed(error), _))) => Err(error),
            _ => Err(Error::new(ErrorKind::Host, "the supervisor was killed as it started", "try again")),
        }
    }
}

fn taken(name: &str) -> Error {
    let remedy = format!("choose another name, or remove it with `cinderbox rm {name}`");
    Error::new(ErrorKind::Exists, format!("there is a sandbox {name} already"), remedy)
}
