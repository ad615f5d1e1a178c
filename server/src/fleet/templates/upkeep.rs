//! Takes over the last server's templates, and removes what has expired.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::catalog::{BuildState, Template};
use crate::fleet::Fleet;
use crate::log;

/// How long a build stays that has no tag: one that has failed, was superseded or was never started.
pub const SPARE_LIFE: Duration = Duration::from_secs(3600);
const MAX_SPARE: usize = 256;
const TICK: Duration = Duration::from_secs(1);

impl Fleet {
    pub(in crate::fleet) fn recover_templates(&self) -> cinderbox_sandbox::Result<()> {
        for (id, template) in self.templates.records.load::<Template>()? {
            let unfinished = template.builds.iter().filter(|build| matches!(build.state, BuildState::Building));
            let unfinished: Vec<_> = unfinished.map(|build| build.id.clone()).collect();
            let mut catalog = self.catalog();
            catalog.rooms.extend(template.products().into_keys().map(|name| (name.into(), self.saved.occupy(0))));
            catalog.templates.insert(id.clone(), template);
            drop(catalog);
            for build in unfinished {
                self.fail_build(&id, &build, None, "the server stopped during the build; build again".into());
            }
        }
        self.templates.leftovers.load::<()>()?.iter().for_each(|(name, ())| self.clear_leftover(name));
        cinderbox_sandbox::steps::trim_cache(&self.store, self.templates.max_disk)
    }

    pub(in crate::fleet) fn keep_templates(&self) {
        loop {
            std::thread::sleep(TICK);
            let Ok(_working) = self.work() else { return };
            self.templates.queue.cancel_overdue();
            self.drop_spare_builds(SPARE_LIFE);
            self.templates.uploads.expire();
            self.save_templates();
        }
    }

    /// Writes the changes that no client had to wait for.
    pub(in crate::fleet) fn save_templates(&self) {
        let unsaved = std::mem::take(&mut self.catalog().unsaved);
        for id in unsaved {
            if let Err(error) = self.change(&id, |_| Ok(())) {
                log::warning("record_failed", json!({ "template": id, "message": error.to_string() }));
            }
        }
    }

    /// Removes the builds that have been without a tag for `life`, and the oldest beyond their cap.
    pub(super) fn drop_spare_builds(&self, life: Duration) {
        let catalog = self.catalog();
        let mut spare: Vec<_> =
            catalog.templates.values().flat_map(|it| it.spare_builds().map(move |build| (&it.id, build))).collect();
        spare.sort_by_key(|(_, build)| std::cmp::Reverse(build.updated_at));
        let (mut expired, now) = (BTreeMap::<String, Vec<_>>::new(), log::now());
        for (index, (template, build)) in spare.into_iter().enumerate() {
            // Dropping one that has no snapshot would make no room.
            let life = if build.product().is_some() { life } else { SPARE_LIFE };
            if index >= MAX_SPARE || u128::try_from(now - build.updated_at).is_ok_and(|age| age > life.as_millis()) {
                expired.entry(template.clone()).or_default().push(build.id.clone());
            }
        }
        drop(catalog);
        for (template, builds) in expired {
            // If this fails, the next tick tries again. A build may have got a tag or begun meanwhile.
            let _ = self.change(&template, |template| {
                let spare: Vec<_> = template.spare_builds().map(|build| build.id.clone()).collect();
                template.remove_builds(|build| builds.contains(&build.id) && spare.contains(&build.id));
                Ok(())
            });
        }
    }
}
