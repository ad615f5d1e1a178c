//! A client's template, as it is stored: its builds, and the tags that point at them. Times are in milliseconds since 1970.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::fleet::error::{FleetError, Result};
use crate::fleet::records::Machine;

/// What a name without a tag means.
pub const DEFAULT_TAG: &str = "default";
const MAX_TAGS: usize = 100;
const MAX_NAME: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub id: String,
    pub name: String,
    pub created_at: i64,
    /// Oldest first, and never none.
    pub builds: Vec<Build>,
    /// Each points at a build that is ready.
    pub tags: BTreeMap<String, Tag>,
    /// How many sandboxes have started from it, and when the last did.
    pub starts: u64,
    pub last_started_at: Option<i64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tag {
    pub build: String,
    pub assigned_at: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Build {
    /// A UUID.
    pub id: String,
    pub machine: Machine,
    /// The tags that move to it once it is ready.
    pub wanted_tags: Vec<String>,
    pub created_at: i64,
    /// When its state last changed, or it lost a tag.
    pub updated_at: i64,
    pub finished_at: Option<i64>,
    pub state: BuildState,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildState {
    /// For its client's uploads and steps.
    Waiting,
    /// Or in the queue.
    Building,
    Ready(Product),
    /// `step` is `base`, `finalize`, or a number from 1.
    Failed {
        step: Option<String>,
        message: String,
    },
}

/// Builds of one template that give the same share one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Product {
    /// Its name in the store.
    pub snapshot: String,
    /// Of the image, the machine and the startup.
    pub fingerprint: String,
    pub saved_at: i64,
    pub bytes: u64,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub startup: Option<Startup>,
}

/// What runs before the snapshot is saved. A build from this template inherits it, with its user and folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Startup {
    pub start: Option<String>,
    pub ready: Option<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

impl Template {
    pub fn build(&self, id: &str) -> Option<&Build> {
        self.builds.iter().find(|build| build.id == id)
    }

    /// A build's id serves as a tag too.
    pub fn tagged(&self, tag: Option<&str>) -> Option<&Build> {
        let tag = tag.unwrap_or(DEFAULT_TAG);
        self.build(tag).or_else(|| self.build(&self.tags.get(tag)?.build)).filter(|build| build.product().is_some())
    }

    /// Harbor looks for the words "does not exist".
    pub fn lacks(&self, tag: Option<&str>) -> FleetError {
        let (tag, name) = (tag.unwrap_or(DEFAULT_TAG), &self.name);
        FleetError::NotFound(format!("the tag {tag:.128} does not exist for the template {name}, or is not ready yet"))
    }

    pub fn tags_of<'a>(&'a self, build: &'a Build) -> impl Iterator<Item = &'a String> {
        self.tags.iter().filter(|(_, tag)| tag.build == build.id).map(|(name, _)| name)
    }

    pub fn check_room_for(&self, tags: &[String]) -> Result<()> {
        match self.tags.keys().chain(tags).collect::<BTreeSet<_>>().len() {
            ..=MAX_TAGS => Ok(()),
            _ => Err(FleetError::Invalid(format!("a template can have at most {MAX_TAGS} tags; remove some first"))),
        }
    }

    pub fn assign(&mut self, tags: &[String], build: &str, now: i64) -> Result<()> {
        self.check_room_for(tags)?;
        for tag in tags {
            self.untag(tag, now);
            self.tags.insert(tag.clone(), Tag { build: build.into(), assigned_at: now });
        }
        Ok(())
    }

    pub fn untag(&mut self, tag: &str, now: i64) {
        let Some(Tag { build: id, .. }) = self.tags.remove(tag) else { return };
        self.builds.iter_mut().filter(|build| build.id == id).for_each(|build| build.updated_at = now);
    }

    /// Their tags go with them.
    pub fn remove_builds(&mut self, is_removed: impl Fn(&Build) -> bool) {
        self.builds.retain(|build| !is_removed(build));
        self.tags.retain(|_, tag| self.builds.iter().any(|build| build.id == tag.build));
    }

    /// The builds that neither run nor have a tag, and so are kept only for a while.
    pub fn spare_builds(&self) -> impl Iterator<Item = &Build> {
        let is_spare =
            |build: &&Build| !matches!(build.state, BuildState::Building) && self.tags_of(build).count() == 0;
        self.builds.iter().filter(is_spare)
    }

    /// By their snapshots' names.
    pub fn products(&self) -> BTreeMap<&str, &Product> {
        self.builds.iter().filter_map(Build::product).map(|product| (&*product.snapshot, product)).collect()
    }
}

impl Build {
    pub fn product(&self) -> Option<&Product> {
        if let BuildState::Ready(product) = &self.state { Some(product) } else { None }
    }

    pub fn enter(&mut self, state: BuildState, now: i64) {
        self.finished_at = matches!(state, BuildState::Ready(_) | BuildState::Failed { .. }).then_some(now);
        (self.state, self.updated_at) = (state, now);
    }
}

/// The parts of `NAME[:TAG]`.
pub fn split(reference: &str) -> (&str, Option<&str>) {
    reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)))
}

pub fn check_name(name: &str) -> Result<()> {
    check_word("template", name, "._-/")
}

/// Without repeats.
pub fn checked_tags(tags: impl IntoIterator<Item = String>) -> Result<Vec<String>> {
    let tags: BTreeSet<String> = tags.into_iter().collect();
    if tags.len() > MAX_TAGS {
        return Err(FleetError::Invalid(format!("a template can have at most {MAX_TAGS} tags")));
    }
    tags.into_iter().map(|tag| check_word("tag", &tag, "._-").map(|()| tag)).collect()
}

fn check_word(kind: &str, word: &str, marks: &str) -> Result<()> {
    let allowed = |(index, it): (usize, char)| it.is_ascii_alphanumeric() || index > 0 && marks.contains(it);
    if (1..=MAX_NAME).contains(&word.len()) && word.char_indices().all(allowed) {
        return Ok(());
    }
    let shown = format!("{word:?}");
    Err(FleetError::Invalid(format!(
        "{shown:.140} cannot name a {kind}: give a letter or digit, and then up to 127 of those and {marks}"
    )))
}
