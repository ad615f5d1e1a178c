//! Reclaims what dead processes left in the store.

use serde::Serialize;

use crate::base::{Error, Result};
use crate::build;
use crate::instance::template;
use crate::store::{Store, embedded, image, registry, staging, working_sets};

/// What [`Store::collect_garbage`] removed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The names of dead sandboxes.
    pub sandboxes: Vec<String>,
    /// How many unfinished or outdated things there were.
    pub leftovers: usize,
    /// How many layers the build cache had.
    pub build_layers: usize,
    /// Why something could not be removed, for each such thing. It is in no other work's way.
    pub stuck: Vec<String>,
}

impl Store {
    /// Removes this host's dead sandboxes, old templates, the build cache, and what interrupted commands left behind.
    pub fn collect_garbage(&self) -> Result<Collected> {
        let cache = build::remove_cache(self)?;
        let build_layers = cache.removed;
        // The sweep comes after the others, because it is where their remains end up.
        let swept = [
            image::remove_unused(self)?,
            template::remove_old(self)?,
            working_sets::remove_unused(self),
            staging::sweep(self),
        ];
        let leftovers = swept.iter().map(|swept| swept.removed).sum::<usize>()
            + embedded::remove_old(self)?
            + registry::remove_unused_notes(self)?;
        let mut stuck = swept.into_iter().chain([cache]).flat_map(|swept| swept.stuck).collect();
        let sandboxes = self.remove_dead_sandboxes(&mut stuck)?;
        Ok(Collected { sandboxes, leftovers, build_layers, stuck: stuck.iter().map(Error::message).collect() })
    }

    /// Removes only the unfinished work of processes that have died, and returns how many things that was.
    pub fn remove_unfinished(&self) -> usize {
        staging::sweep(self).removed
    }
}
