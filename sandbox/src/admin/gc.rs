//! Reclaims what dead processes left in the store.

use serde::Serialize;

use crate::base::Result;
use crate::instance::template;
use crate::store::{Store, embedded, image, registry, staging};

/// What [`Store::collect_garbage`] removed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// The names of dead sandboxes.
    pub sandboxes: Vec<String>,
    /// How many unfinished or outdated things there were.
    pub leftovers: usize,
}

impl Store {
    /// Removes this host's dead sandboxes, old templates, and what interrupted commands left behind.
    pub fn collect_garbage(&self) -> Result<Collected> {
        let leftovers = staging::sweep(self)? + image::remove_unused(self)? + template::remove_old(self)?;
        let leftovers = leftovers + embedded::remove_old(self)? + registry::remove_unused_notes(self)?;
        Ok(Collected { sandboxes: self.remove_dead_sandboxes()?, leftovers })
    }
}
