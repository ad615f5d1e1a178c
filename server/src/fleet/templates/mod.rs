//! Templates that clients build. Each build that is ready is a snapshot with a random name in the store, so that a
//! client's name never touches the operator's.

mod base;
mod build_log;
mod builder;
mod catalog;
mod queue;
mod requests;
mod startup;
mod upkeep;
mod uploads;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

pub use self::base::Parent;
pub use self::build_log::{BuildLog, Level, LogEntry};
pub use self::builder::{Recipe, RecipeStep};
pub use self::catalog::{Build, BuildState, Template};
use self::catalog::{Product, split};
use self::queue::Queue;
pub use self::requests::BuildSize;
pub use self::uploads::Uploads;
use super::Fleet;
use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::records::{Defaults, Shelf};
use crate::{Config, lock, log};

pub struct Templates {
    /// For the uploads, for the pulled images, for the cached steps and for the finished builds, each.
    max_disk: u64,
    records: Shelf,
    /// Names in the store that have to go unless a record has them. One is noted before it comes into being, and
    /// before its record drops it, so that a server may die at any moment.
    leftovers: Shelf,
    /// The names of the images that builds have pulled. Loading them would remove a record that is being written.
    pulled: Mutex<Shelf>,
    catalog: Mutex<Catalog>,
    queue: Queue,
    uploads: Arc<Uploads>,
}

#[derive(Default)]
struct Catalog {
    /// By their ids.
    templates: BTreeMap<String, Template>,
    /// By the names of their snapshots.
    rooms: BTreeMap<String, Lease>,
    /// The ids of those whose counts of starts are newer than their records.
    unsaved: BTreeSet<String>,
}

impl Templates {
    pub fn open(folder: &Path, config: &Config) -> cinderbox_sandbox::Result<Self> {
        Ok(Self {
            max_disk: config.max_build_disk,
            records: Shelf::open(folder.join("templates"))?,
            leftovers: Shelf::open(folder.join("leftovers"))?,
            pulled: Shelf::open(folder.join("pulled"))?.into(),
            catalog: Mutex::default(),
            queue: Queue::new(config.max_builds, config.max_build_time),
            uploads: Uploads::open(folder.join("uploads"), config.max_build_disk)?,
        })
    }
}

impl Catalog {
    fn find(&self, id_or_name: &str) -> Option<&Template> {
        self.templates.get(id_or_name).or_else(|| self.templates.values().find(|it| it.name == id_or_name))
    }

    fn get(&self, id_or_name: &str) -> Result<&Template> {
        self.find(id_or_name).ok_or_else(|| {
            FleetError::NotFound(format!("the template {id_or_name:.128} was not found among those of clients"))
        })
    }
}

impl Fleet {
    pub fn uploads(&self) -> &Arc<Uploads> {
        &self.templates.uploads
    }

    pub fn templates(&self) -> Vec<Template> {
        self.catalog().templates.values().cloned().collect()
    }

    /// Without the builds whose snapshots the operator has removed.
    pub fn template(&self, id_or_name: &str) -> Result<Template> {
        let template = self.catalog().get(id_or_name)?.clone();
        let lost: Vec<_> = template.products().into_keys().filter(|name| !self.has_snapshot(name)).collect();
        if lost.is_empty() {
            return Ok(template);
        }
        let is_lost = |build: &Build| build.product().is_some_and(|it| lost.contains(&&*it.snapshot));
        self.remove_builds(&template.id, is_lost)?;
        self.catalog().get(id_or_name).cloned()
    }

    /// The name in the store and the defaults of the build that `NAME[:TAG]` stands for.
    pub(super) fn find_built(&self, reference: &str) -> Option<(String, Defaults)> {
        let Product { snapshot, user, workdir, .. } = self.product(reference)?;
        Some((snapshot, Defaults { user, workdir, ..Defaults::default() }))
    }

    /// The error for a `NAME[:TAG]` that stands for nothing, if a client has a template of that name.
    pub(super) fn missing_tag(&self, reference: &str) -> Option<FleetError> {
        let (name, tag) = split(reference);
        self.catalog().find(name).map(|template| template.lacks(tag))
    }

    pub(super) fn count_start(&self, reference: &str) {
        let catalog = &mut *self.catalog();
        let Some(id) = catalog.find(split(reference).0).map(|template| template.id.clone()) else { return };
        if let Some(template) = catalog.templates.get_mut(&id) {
            (template.starts, template.last_started_at) = (template.starts + 1, Some(log::now()));
        }
        catalog.unsaved.insert(id);
    }

    fn product(&self, reference: &str) -> Option<Product> {
        let (name, tag) = split(reference);
        self.catalog().find(name)?.tagged(tag)?.product().cloned()
    }

    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        lock(&self.templates.catalog)
    }

    fn remove_builds(&self, id_or_name: &str, is_removed: impl Fn(&Build) -> bool) -> Result<()> {
        self.change(id_or_name, |template| {
            template.remove_builds(is_removed);
            Ok(())
        })
    }

    /// Nothing changes if `edit` fails.
    fn change<T>(&self, id_or_name: &str, edit: impl FnOnce(&mut Template) -> Result<T>) -> Result<T> {
        let catalog = self.catalog();
        let mut template = catalog.get(id_or_name)?.clone();
        let result = edit(&mut template)?;
        self.store_template(catalog, template).map(|()| result)
    }

    /// Removes the snapshots that `template` no longer has, and itself if it has no build.
    fn store_template(&self, mut catalog: MutexGuard<'_, Catalog>, template: Template) -> Result<()> {
        let (id, kept) = (template.id.clone(), template.products());
        let had = catalog.templates.get(&id).map(Template::products).unwrap_or_default();
        let dropped: Vec<String> = had.into_keys().filter(|name| !kept.contains_key(name)).map(Into::into).collect();
        dropped.iter().try_for_each(|name| self.templates.leftovers.put(name, &(), true))?;
        if template.builds.is_empty() {
            self.templates.records.remove(&id);
            catalog.templates.remove(&id);
        } else {
            self.templates.records.put(&id, &template, true)?;
            catalog.templates.insert(id.clone(), template);
        }
        catalog.unsaved.remove(&id);
        drop(catalog);
        dropped.iter().for_each(|name| self.clear_leftover(name));
        Ok(())
    }

    /// Removes all that the store has under `name`, except a snapshot that is a template's.
    fn clear_leftover(&self, name: &str) {
        let is_kept = self.catalog().templates.values().any(|template| template.products().contains_key(name));
        let images = [name.into(), base::image_name(name)].into_iter().filter(|it| self.store.image(it).is_ok());
        let mut cleared = images.map(|image| self.store.remove_image(&image)).fold(Ok(()), std::result::Result::and);
        if !is_kept {
            cleared = cleared.and(self.remove_snapshot(name));
            self.catalog().rooms.remove(name);
        }
        match cleared {
            Ok(()) => self.templates.leftovers.remove(name),
            Err(error) => log::warning("remove_failed", json!({ "snapshot": name, "message": error.to_string() })),
        }
    }
}
