//! The model's sandbox and its checkpoints.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::SystemTime;

use cinderbox_sandbox::{
    Applied, Checkpoint, Error, ErrorKind, Options, Result, Sandbox, SandboxState, Settings, Store,
};

use super::invalid;
use crate::lock;

/// Each may hold as much of the host's disk as the guest has memory and disk.
const MAX_CHECKPOINTS: usize = 16;
const MAX_NAME: usize = 100;
const START_OVER: &str = "call `reset` for a fresh sandbox, or `roll_back` to a checkpoint";

pub struct State {
    store: Store,
    options: Options,
    /// Starts, saves and removals take turns. Commands run outside the lock.
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    settings: Settings,
    sandbox: Option<Sandbox>,
    checkpoints: BTreeMap<String, Checkpoint>,
    newest_checkpoint: String,
    is_closed: bool,
}

impl State {
    pub fn new(store: Store, options: Options, mut settings: Settings) -> Self {
        settings.transient = true;
        settings.save_if_abandoned = true;
        Self { store, options, held: Mutex::new(Held { settings, ..Held::default() }) }
    }

    /// Does `work` in the sandbox, which is started if there is none.
    pub fn with_sandbox<T>(&self, work: impl FnOnce(&Sandbox) -> Result<T>) -> Result<T> {
        let sandbox = self.started(&mut lock(&self.held))?;
        work(&sandbox).map_err(|error| explain(&sandbox, error))
    }

    pub fn checkpoint(&self, name: &str) -> Result<()> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            return Err(invalid("that cannot name a checkpoint", format!("use 1 to {MAX_NAME} bytes")));
        }
        let mut held = lock(&self.held);
        if held.checkpoints.len() >= MAX_CHECKPOINTS && !held.checkpoints.contains_key(name) {
            let remedy = format!("replace one by using its name again: {:?}", held.checkpoints.keys());
            return Err(invalid(format!("there are {MAX_CHECKPOINTS} checkpoints, which is the limit"), remedy));
        }
        let sandbox = self.started(&mut held)?;
        let checkpoint = sandbox.checkpoint().map_err(|error| explain(&sandbox, error))?;
        held.checkpoints.insert(name.into(), checkpoint);
        held.newest_checkpoint = name.into();
        Ok(())
    }

    pub fn roll_back(&self, name: &str) -> Result<()> {
        let mut held = lock(&self.held);
        let Held { sandbox, checkpoints, .. } = &mut *held;
        let Some(checkpoint) = checkpoints.get(name) else {
            let remedy = format!("the checkpoints are {:?}", checkpoints.keys());
            return Err(invalid(format!("there is no checkpoint {:.200}", format!("{name:?}")), remedy));
        };
        // The handle stays if the restore fails, so that no later call gets a fresh sandbox unawares.
        sandbox.iter().try_for_each(Sandbox::remove).map_err(for_the_user)?;
        *sandbox = Some(checkpoint.restore().map_err(for_the_user)?);
        Ok(())
    }

    pub fn reset(&self) -> Result<()> {
        let mut held = lock(&self.held);
        held.sandbox.take().map_or(Ok(()), |sandbox| sandbox.remove().map_err(for_the_user))
    }

    pub fn close(&self) -> Result<()> {
        let mut held = lock(&self.held);
        held.is_closed = true;
        let checkpoints = std::mem::take(&mut held.checkpoints);
        let Some(sandbox) = held.sandbox.take() else { return Ok(()) };
        if self.options.grants.workspace.is_none() {
            return sandbox.remove();
        }
        match checkpoints.get(&held.newest_checkpoint) {
            Some(checkpoint) if is_dead(&sandbox) => {
                tell("the sandbox is dead, so only the work up to its newest checkpoint is saved");
                sandbox.remove()?;
                keep_work_and_remove(&checkpoint.restore()?, false)
            }
            _ => keep_work_and_remove(&sandbox, self.options.apply),
        }
    }

    fn started(&self, held: &mut Held) -> Result<Sandbox> {
        if let Some(sandbox) = &held.sandbox {
            return Ok(sandbox.clone());
        } else if held.is_closed {
            return Err(invalid("the server is stopping", ""));
        }
        let sandbox = self.store.create(&self.options, &held.settings).map_err(for_the_user)?;
        // The user knows it by this name, after a reset too.
        held.settings.name = Some(sandbox.name().into());
        Ok(held.sandbox.insert(sandbox).clone())
    }
}

/// Closing the client is the normal way to finish, so it must not cost the model's work.
fn keep_work_and_remove(sandbox: &Sandbox, apply: bool) -> Result<()> {
    let kept = match sandbox.conclude_workspace(apply) {
        Ok(applied) => {
            let Applied { added, changed, removed, .. } = applied;
            applied.describe_bundles().iter().for_each(|lines| tell(lines));
            if added + changed + removed > 0 {
                tell(&format!("applied: {added} added, {changed} changed, {removed} removed"));
            }
            match applied.problem {
                Some(problem) if applied.is_incomplete => Err(rescue(sandbox, &problem)),
                Some(problem) if apply => Err(Error::new(ErrorKind::Host, problem, "")),
                other => {
                    other.iter().for_each(|lines| tell(lines));
                    Ok(())
                }
            }
        }
        Err(error) => Err(rescue(sandbox, &format!("cannot read the workspace's changes: {}", error.message()))),
    };
    kept.and(sandbox.remove())
}

/// Keeps the whole sandbox, for work that could not be taken out of it.
fn rescue(sandbox: &Sandbox, problem: &str) -> Error {
    let seconds = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let name = format!("{:.40}-unsaved-{seconds}", sandbox.name());
    let remedy = match sandbox.save(&name) {
        Ok(()) => format!("it is kept as a snapshot: run `cinderbox create --from {name}`, and then `cinderbox cp`"),
        Err(_) => "that work is lost".into(),
    };
    Error::new(ErrorKind::Host, problem, remedy)
}

fn tell(message: &str) {
    // The client may have gone, with its end of the pipe.
    let _ = writeln!(io::stderr(), "cinderbox: {message}");
}

/// One that has stopped for being idle starts again when it is needed.
fn is_dead(sandbox: &Sandbox) -> bool {
    !matches!(sandbox.info().state, SandboxState::Running | SandboxState::Stopped)
}

/// The library's remedies for a lost sandbox are commands on the host, which a model cannot run.
fn explain(sandbox: &Sandbox, error: Error) -> Error {
    let is_lost = matches!(error.kind(), ErrorKind::GuestCrash | ErrorKind::GuestShutdown | ErrorKind::CpuTimeLimit);
    if is_lost || is_dead(sandbox) {
        // The rest is the guest's console, which every later call would repeat.
        return Error::new(error.kind(), error.message().lines().next().unwrap_or_default(), START_OVER);
    }
    match error.kind() {
        ErrorKind::Invalid | ErrorKind::NotFound | ErrorKind::Exists | ErrorKind::Limit => error,
        _ => for_the_user(error),
    }
}

/// For a failure of the host, which the model can only pass on.
fn for_the_user(error: Error) -> Error {
    let remedy = error.remedy().map(|remedy| format!(", who may need to: {remedy}")).unwrap_or_default();
    Error::new(error.kind(), error.message(), format!("no tool can mend this; tell the user{remedy}"))
}
