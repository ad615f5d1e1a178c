//! Carries out one build, on a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use cinderbox_sandbox::steps::{self, Step};
use cinderbox_sandbox::{BuildOptions, ErrorKind, Settings, format_size};
use serde_json::json;

use super::catalog::{Build, BuildState, Product, Startup};
use super::queue::Place;
use super::{Level, Parent, startup};
use crate::fleet::capacity::Lease;
use crate::fleet::error::{FleetError, Result};
use crate::fleet::records::Machine;
use crate::fleet::{Fleet, Network};
use crate::http::Failure;
use crate::{credentials, log};

/// How often a build looks for room among the sandboxes.
const RETRY: Duration = Duration::from_secs(1);
/// When room is short, builds without a tag give way once they are this old. A sandbox may be starting from a newer one.
const SHORT_SPARE_LIFE: Duration = Duration::from_secs(10);

pub struct Recipe {
    pub from: Parent,
    /// Take nothing from the cache.
    pub force: bool,
    pub steps: Vec<RecipeStep>,
    pub start: Option<String>,
    pub ready: Option<String>,
}

pub struct RecipeStep {
    pub step: Step,
    pub force: bool,
}

impl Fleet {
    /// It does not hold up a stop of the server, which ends its guests. The next server clears up.
    pub(super) fn build(&self, place: &Place, build: &Build, recipe: &Recipe) {
        let stored = format!("api-{}", credentials::random::<10>());
        self.templates.queue.wait_for_turn(place);
        log::info("build_started", json!({ "template": place.template(), "build": build.id }));
        let made = self.make(place, build, recipe, &stored);
        let Ok(_working) = self.work() else { return };
        let published = made.and_then(|product| self.publish(place, build, product));
        self.clear_leftover(&stored);
        if let Err(error) = steps::trim_cache(&self.store, self.templates.max_disk) {
            log::warning("trim_failed", json!({ "message": error.to_string() }));
        }
        let is_ready = published.is_ok();
        if let Err(error) = published {
            let message = place.cancellation.reason().unwrap_or_else(|| explain(error));
            place.log.add(Level::Error, &message);
            self.fail_build(place.template(), &build.id, place.log.step(), message);
        }
        log::info("build_ended", json!({ "template": place.template(), "build": build.id, "ready": is_ready }));
    }

    /// Its client learns of this even if the disk is full. The next server fails the build in any case.
    pub(super) fn fail_build(&self, template: &str, id: &str, step: Option<String>, message: String) {
        let catalog = &mut *self.catalog();
        let mut builds = catalog.templates.get_mut(template).into_iter().flat_map(|template| &mut template.builds);
        if let Some(build) = builds.find(|build| build.id == id) {
            build.enter(BuildState::Failed { step, message }, log::now());
            catalog.unsaved.insert(template.into());
        }
    }

    /// A build's guest counts as a sandbox.
    pub(super) fn wait_for_room(&self, memory: u64, place: &Place) -> Result<Vec<Lease>> {
        let mut has_waited = false;
        loop {
            place.check()?;
            match self.admit(1, memory) {
                Err(FleetError::Full(cap)) if memory <= self.capacity.caps.memory => {
                    if !std::mem::replace(&mut has_waited, true) {
                        place.log.add(Level::Warn, &format!("waiting for room: {cap}"));
                    }
                    std::thread::sleep(RETRY);
                }
                other => return other,
            }
        }
    }

    fn make(&self, place: &Place, build: &Build, recipe: &Recipe, stored: &str) -> Result<Product> {
        let Machine { cpus, memory, disk } = build.machine;
        place.check()?;
        place.log.begin_step("base");
        let sizes = format!("{} of memory and {} of disk", format_size(memory), format_size(disk));
        place.log.info(&format!("[base] the template gets {cpus} vCPU{}, {sizes}", if cpus == 1 { "" } else { "s" }));
        self.templates.leftovers.put(stored, &(), true)?;
        let (base, inherited) = self.base(&recipe.from, stored, place)?;
        let _room = self.wait_for_room(memory, place)?;
        let options = self.build_options(place, build.machine, recipe.force)?;
        let mut image = steps::Build::begin(&self.store, &base, &options, self.templates.max_disk)?;
        for (RecipeStep { step, force }, number) in recipe.steps.iter().zip(1..) {
            place.check()?;
            place.log.begin_step(&number.to_string());
            if *force {
                image.force();
            }
            image.apply(step, &format!("{number}/{}", recipe.steps.len()))?;
        }

        place.check()?;
        place.log.begin_step("finalize");
        let (user, workdir) = (image.user().map(String::from), image.workdir().map(String::from));
        let (start, ready) = (recipe.start.clone(), recipe.ready.clone());
        let own = Startup { start, ready, user: user.clone(), workdir: workdir.clone() };
        let startup = Some(own).filter(|own| own.start.is_some() || own.ready.is_some()).or(inherited);
        let facts = format!("{:?}", (image.digest(), build.machine, &startup));
        let fingerprint = credentials::fingerprint(facts.as_bytes());
        let is_forced = recipe.force || recipe.steps.iter().any(|step| step.force);
        if let Some(twin) = self.twin(place.template(), &fingerprint, build).filter(|_| !is_forced) {
            place.log.info("[finalize] save the snapshot (cached)");
            return Ok(twin);
        }
        let room = self.room_to_save().or_else(|_| {
            self.drop_spare_builds(SHORT_SPARE_LIFE);
            self.room_to_save()
        })?;
        self.catalog().rooms.insert(stored.into(), room);
        place.log.info("[finalize] write the image");
        image.install(stored)?;
        let bytes = self.save_started(stored, startup.as_ref(), &options, place)?;
        self.check_disk(bytes).or_else(|_| {
            self.drop_spare_builds(SHORT_SPARE_LIFE);
            self.check_disk(bytes)
        })?;
        Ok(Product { snapshot: stored.into(), fingerprint, saved_at: log::now(), bytes, user, workdir, startup })
    }

    fn build_options(&self, place: &Place, machine: Machine, force: bool) -> Result<BuildOptions> {
        let (mut options, build_log) = (BuildOptions::default(), Arc::clone(&place.log));
        let granted = self.options_with(self.ceiling.grants(&Network::default())?);
        options.machine = granted.cold(true).cpus(machine.cpus).memory(machine.memory).disk(machine.disk);
        (options.no_cache, options.timeout) = (force, self.ceiling.0.timeout);
        options.on_log(move |line| build_log.info(line));
        options.for_client(place.cancellation.clone());
        Ok(options)
    }

    /// What an earlier build has made of the same. A start command may fetch something, so it runs again unless it
    /// has finished since `build` was asked for.
    fn twin(&self, template: &str, fingerprint: &str, build: &Build) -> Option<Product> {
        let template = self.catalog().find(template)?.clone();
        let is_fresh = |product: &Product| product.startup.is_none() || product.saved_at >= build.created_at;
        let products = template.builds.iter().rev().filter_map(Build::product);
        let mut twins = products.filter(|product| product.fingerprint == fingerprint && is_fresh(product));
        twins.find(|product| self.store.snapshot(&product.snapshot).is_ok()).cloned()
    }

    /// Boots the image `stored`, and saves it under the same name. Returns the size of both.
    fn save_started(
        &self,
        stored: &str,
        startup: Option<&Startup>,
        options: &BuildOptions,
        place: &Place,
    ) -> Result<u64> {
        place.check()?;
        let settings = Settings::default().transient(true).name(stored);
        let sandbox = self.store.create(&options.machine.clone().image(stored), &settings)?;
        let save = || -> Result<()> {
            startup.map_or(Ok(()), |startup| startup::run(&sandbox, startup, options, place))?;
            place.log.info("[finalize] save the snapshot");
            Ok(sandbox.save(stored)?)
        };
        save().and(sandbox.remove().map_err(Into::into))?;
        Ok(self.store.image(stored)?.image_bytes + self.store.snapshot(stored)?.total_bytes)
    }

    fn check_disk(&self, more: u64) -> Result<()> {
        let catalog = self.catalog();
        let products = catalog.templates.values().flat_map(|template| template.products().into_values());
        if products.map(|product| product.bytes).sum::<u64>() + more <= self.templates.max_disk {
            return Ok(());
        }
        let (more, cap) = (format_size(more), format_size(self.templates.max_disk));
        Err(FleetError::Full(format!(
            "with its {more}, the clients' templates would exceed this server's --max-build-disk of {cap}; delete some"
        )))
    }

    fn publish(&self, place: &Place, build: &Build, product: Product) -> Result<()> {
        place.check()?;
        self.change(place.template(), |template| {
            // The build whose snapshot it shares may have gone meanwhile.
            self.store.snapshot(&product.snapshot)?;
            let (now, own) = (log::now(), template.builds.iter_mut().find(|own| own.id == build.id));
            own.into_iter().for_each(|own| own.enter(BuildState::Ready(product.clone()), now));
            template.assign(&build.wanted_tags, &build.id, now)
        })
    }
}

/// For the client. The operator hears of what only the operator can mend.
fn explain(error: FleetError) -> String {
    match &error {
        FleetError::Library(cause) => match cause.kind() {
            ErrorKind::Invalid => cause.to_string(),
            ErrorKind::Limit | ErrorKind::CpuTimeLimit | ErrorKind::GuestShutdown => cause.message(),
            _ => {
                log::warning("build_failed", json!({ "message": cause.to_string() }));
                Failure::from(error).message
            }
        },
        _ => error.to_string(),
    }
}
