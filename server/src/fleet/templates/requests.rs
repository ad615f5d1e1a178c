//! What clients ask of their templates.

use std::sync::Arc;

use cinderbox_sandbox::format_size;

use super::catalog::{self, Build, BuildState, DEFAULT_TAG, Template, split};
use super::{BuildLog, Recipe};
use crate::fleet::error::{FleetError, Result};
use crate::fleet::records::Machine;
use crate::fleet::{Fleet, Size};
use crate::{credentials, log};

/// The SDKs and frameworks ask for this much when their user has asked for nothing.
const USUAL_CPUS: u8 = 2;
const USUAL_MEMORY: u64 = 1 << 30;
/// These follow `/templates/` in routes of their own.
const ROUTES: [&str; 2] = ["tags", "aliases"];

#[derive(Clone, Copy)]
pub struct BuildSize {
    pub size: Size,
    pub free_disk: Option<u64>,
}

impl Fleet {
    /// Returns the template, whose last build is the new one.
    pub fn request_build(&self, reference: &str, tags: Vec<String>, size: BuildSize) -> Result<Template> {
        self.templates.queue.check_open()?;
        let (name, tag) = split(reference);
        catalog::check_name(name)?;
        let mut tags = catalog::checked_tags(tags.into_iter().chain(tag.map(Into::into)))?;
        tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
        self.check_free(name, &tags)?;
        let machine = self.machine_for(size)?;
        self.drop_spare_builds(super::upkeep::SPARE_LIFE);

        let (catalog, now) = (self.catalog(), log::now());
        let mut template = catalog.find(name).cloned().unwrap_or_else(|| Template {
            id: format!("t{}", credentials::random::<10>()),
            name: name.into(),
            created_at: now,
            builds: Vec::new(),
            tags: Default::default(),
            starts: 0,
            last_started_at: None,
        });
        template.check_room_for(&tags)?;
        let (id, state) = (random_uuid(), BuildState::Waiting);
        let (created_at, updated_at) = (now, now);
        template.builds.push(Build {
            id,
            machine,
            wanted_tags: tags,
            created_at,
            updated_at,
            finished_at: None,
            state,
        });
        self.store_template(catalog, template.clone()).map(|()| template)
    }

    /// Puts a build that waits into the queue.
    pub fn start_build(self: &Arc<Self>, template: &str, id: &str, recipe: Recipe) -> Result<()> {
        let (place, build) = self.change(template, |template| {
            let build = template.builds.iter_mut().find(|build| build.id == id).ok_or_else(|| no_build(id))?;
            if !matches!(build.state, BuildState::Waiting) {
                return Err(FleetError::Conflict(format!("the build {id} has been started already")));
            }
            build.enter(BuildState::Building, log::now());
            Ok((self.templates.queue.join(&template.id, id)?, build.clone()))
        })?;
        let (template, id) = (place.template().to_owned(), build.id.clone());
        self.spawn("build", move |fleet| fleet.build(&place, &build, &recipe)).map_err(|error| {
            self.fail_build(&template, &id, None, error.message());
            error.into()
        })
    }

    /// The template's id, the build, and its log if this server still has that.
    pub fn build_status(&self, template: &str, id: &str) -> Result<(String, Build, Option<Arc<BuildLog>>)> {
        let catalog = self.catalog();
        let template = catalog.get(template)?;
        let build = template.build(id).ok_or_else(|| no_build(id))?;
        Ok((template.id.clone(), build.clone(), self.templates.queue.log(id)))
    }

    /// The id of the template that has a build under `NAME[:TAG]`. All others that a sandbox can start from have their
    /// names for ids.
    pub fn template_id(&self, reference: &str) -> Result<String> {
        let (name, tag) = split(reference);
        let is_built = |it: &Template| if tag.is_some() { it.tagged(tag).is_some() } else { !it.tags.is_empty() };
        match self.template(name).ok().filter(is_built) {
            Some(template) => Ok(template.id),
            None => match self.resolve(reference, Size::default()) {
                Err(error @ FleetError::NotFound(_)) => Err(error),
                _ => Ok(reference.into()),
            },
        }
    }

    /// Returns the id of the build that `target` stands for.
    pub fn assign_tags(&self, target: &str, tags: &[String]) -> Result<String> {
        let ((name, tag), tags) = (split(target), catalog::checked_tags(tags.iter().cloned())?);
        self.check_free(&self.template(name)?.name, &tags)?;
        self.change(name, |template| {
            let build = template.tagged(tag).ok_or_else(|| template.lacks(tag))?.id.clone();
            template.assign(&tags, &build, log::now()).map(|()| build)
        })
    }

    pub fn remove_tags(&self, name: &str, tags: Vec<String>) -> Result<()> {
        let tags = catalog::checked_tags(tags)?;
        self.change(name, |template| {
            tags.iter().for_each(|tag| template.untag(tag, log::now()));
            Ok(())
        })
    }

    /// A client's template or snapshot. Sandboxes that have started from it go on.
    pub fn delete_template(&self, id_or_name: &str) -> Result<()> {
        let found = self.catalog().find(id_or_name).map(|template| template.id.clone());
        let Some(id) = found else { return self.delete_snapshot(id_or_name) };
        self.remove_builds(&id, |_| true)?;
        self.templates.queue.cancel_all_of(&id, "the template was deleted");
        Ok(())
    }

    /// No name may come to mean something else than it does for other clients.
    fn check_free(&self, name: &str, tags: &[String]) -> Result<()> {
        if ROUTES.contains(&name) || self.catalog().templates.contains_key(name) {
            return Err(FleetError::Conflict(format!("the name {name} is reserved; choose another")));
        }
        for reference in [name.into()].into_iter().chain(tags.iter().map(|tag| format!("{name}:{tag}"))) {
            // A build may have pulled an image of its own template's name since.
            let is_clients = |it: &Template| split(&reference).1.is_none_or(|tag| it.tags.contains_key(tag));
            if !self.catalog().find(name).is_some_and(|it| !it.tags.is_empty() && is_clients(it)) {
                self.check_not_operators(&reference)?;
            }
            if self.find_snapshot(&reference).is_some() {
                return Err(FleetError::Conflict(format!("{reference} is a snapshot's name; delete that first")));
            }
        }
        Ok(())
    }

    /// The usual size is lowered to the ceiling, since no user has asked for it. A larger one is refused.
    fn machine_for(&self, BuildSize { size, free_disk }: BuildSize) -> Result<Machine> {
        let largest = self.ceiling.machine(Size::default())?;
        let cpus = size.cpus.map(|cpus| if cpus <= USUAL_CPUS { cpus.min(largest.cpus) } else { cpus });
        let memory = size.memory.map(|bytes| if bytes <= USUAL_MEMORY { bytes.min(largest.memory) } else { bytes });
        if free_disk.is_some_and(|bytes| bytes > largest.disk) {
            return Err(FleetError::Invalid(format!(
                "a sandbox may have at most {} of disk, unless the server's policy raises `disk`",
                format_size(largest.disk)
            )));
        }
        self.ceiling.machine(Size { cpus, memory })
    }
}

fn no_build(id: &str) -> FleetError {
    FleetError::NotFound(format!("the build {id:.40} was not found"))
}

/// Of version 4.
fn random_uuid() -> String {
    let hex = credentials::random::<15>();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..])
}
