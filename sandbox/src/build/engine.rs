//! Carries out a plan, step by step, and takes from the cache what it can.

use std::collections::HashMap;
use std::io::Write;

use super::cache::{self, Draft, Key, Layer};
use super::context::Context;
use super::copy::{self, Copier, sources};
use super::options::BuildOptions;
use super::plan::{Action, Files, Plan, RunMount};
use super::run::{Outcome, Runner};
use super::run_mounts::{Mounts, cache_key};
use super::stage::{Bases, StageFiles};
use super::tree::Tree;
use crate::base::Result;
use crate::store::Store;
use crate::store::image::{self, Assembly};
use crate::types::{GrantsInfo, Options};

pub struct Engine<'a> {
    store: &'a Store,
    options: &'a BuildOptions,
    machine: &'a Options,
    inputs: Inputs<'a>,
}

/// The trees that steps read from.
pub struct Inputs<'a> {
    store: &'a Store,
    machine: &'a Options,
    context: Context,
    bases: Bases,
    /// Those that are done.
    stages: Vec<StageFiles>,
    /// Images by their names, and `scratch`.
    others: HashMap<Option<String>, StageFiles>,
}

impl<'a> Engine<'a> {
    pub fn new(
        store: &'a Store,
        options: &'a BuildOptions,
        machine: &'a Options,
        context: Context,
        bases: Bases,
    ) -> Self {
        let inputs = Inputs { store, machine, context, bases, stages: Vec::new(), others: HashMap::new() };
        Self { store, options, machine, inputs }
    }

    pub fn build(mut self, plan: &Plan, name: &str) -> Result<()> {
        if self.options.no_cache {
            self.empty_cache_mounts(plan);
        }
        let total: usize = plan.stages.iter().map(|stage| stage.steps.len()).sum();
        let mut numbers = 1..;
        for stage in &plan.stages {
            let mut files = self.inputs.files(&stage.base)?.branch();
            for (step, number) in stage.steps.iter().zip(&mut numbers) {
                let title = format!("[{number}/{total}] {}", step.summary);
                let layer = self.layer_of(&step.action, &mut files, &title, self.options.no_cache);
                files.push(layer.map_err(|error| error.prefixed(&step.place))?);
            }
            self.inputs.stages.push(files);
        }
        let (Some(stage), Some(mut files)) = (plan.stages.last(), self.inputs.stages.pop()) else { return Ok(()) };
        let digest = Key::of(&[&files.key.digest(), &format!("{:?}", stage.settings)]).digest();
        if image::is_current(self.store, name, &digest) {
            return Ok(());
        }
        drop(self.inputs);
        self.machine.progress("writing the image");
        files.take_assembly(self.store)?.install(self.store, name, &stage.settings, Some(&digest))
    }

    fn empty_cache_mounts(&self, plan: &Plan) {
        for step in plan.stages.iter().flat_map(|stage| &stage.steps) {
            let Action::Run(run) = &step.action else { continue };
            for mount in &run.mounts {
                if let RunMount::Cache { id, status, .. } = mount {
                    cache::remove(self.store, &cache_key(id, *status));
                }
            }
        }
    }

    pub fn layer_of(&mut self, action: &Action, files: &mut StageFiles, title: &str, is_forced: bool) -> Result<Layer> {
        let key = Key::of(&[&files.key.digest(), &format!("{action:?}"), &self.inputs.digest(action)?]);
        self.cached_or_made(key, files, title, is_forced, |engine, image, layer| engine.perform(action, image, layer))
    }

    /// `make` writes the layer that `key` stands for, unless the cache has it.
    pub fn cached_or_made(
        &mut self,
        key: Key,
        files: &mut StageFiles,
        title: &str,
        is_forced: bool,
        make: impl FnOnce(&mut Self, &mut Assembly, &mut dyn Write) -> Result<Outcome>,
    ) -> Result<Layer> {
        let key = if self.options.client.is_some() { key.for_client() } else { key };
        let grants = format!("{:?}", GrantsInfo::from(&self.machine.grants));
        let cached = (!is_forced).then(|| cache::find(self.store, &key)).flatten();
        if let Some(layer) =
            cached.filter(|layer| layer.record.denied_under.as_ref().is_none_or(|then| *then == grants))
        {
            self.options.log(&format!("{title} (cached)"));
            return Ok(layer);
        }
        self.options.log(title);
        let mut draft = Draft::new(self.store)?;
        let outcome = make(self, files.assembly(self.store)?, &mut draft.output)?;
        files.try_out(self.store, draft.file()?)?;
        draft.keep(self.store, &key, outcome.was_denied.then_some(grants))
    }

    fn perform(&mut self, action: &Action, image: &mut Assembly, layer: &mut dyn Write) -> Result<Outcome> {
        match action {
            Action::Copy(copy) => copy::write(layer, copy, self.inputs.tree(&copy.from)?, &mut image.builder)?,
            Action::MakeFolder { path, owner } => {
                Copier::new(layer, &mut image.builder, owner.as_deref(), None)?.make_folder(path.as_bytes())?;
            }
            Action::Run(run) => {
                let mounts = Mounts::prepare(self.store, run, self.machine, &mut self.inputs, image)?;
                let runner = Runner { store: self.store, options: self.options, machine: self.machine };
                return runner.run(run, &mounts, image, layer);
            }
        }
        Ok(Outcome::default())
    }
}

impl Inputs<'_> {
    pub fn tree(&mut self, from: &Files) -> Result<&mut dyn Tree> {
        let store = self.store;
        if *from == Files::Context {
            Ok(&mut self.context)
        } else {
            Ok(&mut self.files(from)?.assembly(store)?.builder)
        }
    }

    fn files(&mut self, from: &Files) -> Result<&mut StageFiles> {
        let name = match from {
            Files::Stage(index) => return Ok(&mut self.stages[*index]),
            Files::Image(name) => Some(name.clone()),
            Files::Empty | Files::Context => None,
        };
        let files = match &name {
            Some(name) => self.bases.stage(self.store, name, self.machine)?,
            None => StageFiles::empty(),
        };
        Ok(self.others.entry(name).or_insert(files))
    }

    /// Of all that `action` reads, besides its own stage.
    fn digest(&mut self, action: &Action) -> Result<String> {
        let mut digests = Vec::new();
        match action {
            Action::Copy(copy) if copy.from == Files::Context => {
                for source in &copy.sources {
                    let matches = copy::matches(&mut self.context, source)?;
                    digests.push(sources::digest(&mut self.context, &matches)?);
                }
            }
            Action::Copy(copy) => digests.push(self.files(&copy.from)?.key.digest()),
            Action::Run(run) => {
                for mount in &run.mounts {
                    match mount {
                        RunMount::Bind { from: Files::Context, source, .. } => {
                            let path = sources::exactly(&mut self.context, source.as_bytes())?;
                            digests.push(sources::digest(
                                &mut self.context,
                                &[sources::Match { name: Vec::new(), path }],
                            )?);
                        }
                        RunMount::Bind { from, .. } => digests.push(self.files(from)?.key.digest()),
                        _ => {}
                    }
                }
            }
            Action::MakeFolder { .. } => {}
        }
        Ok(digests.join(" "))
    }
}
