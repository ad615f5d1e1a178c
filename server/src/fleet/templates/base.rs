//! What a build starts from.

use std::collections::BTreeMap;

use cinderbox_sandbox::steps::Base;
use cinderbox_sandbox::{ErrorKind, Grants, ImageOptions, ImagePattern, Settings, format_size};
use serde_json::json;

use super::catalog::Startup;
use super::queue::Place;
use super::{BuildLog, Level};
use crate::fleet::error::{FleetError, Result};
use crate::fleet::records::Defaults;
use crate::fleet::start::{Origin, Source};
use crate::fleet::{Fleet, Size};
use crate::{credentials, lock, log};

/// What the SDKs build from by default.
const E2B_BASE: &str = "e2bdev/base:latest";

pub enum Parent {
    Image { name: String, has_login: bool },
    Template(String),
}

/// That of the image into which the build `stored` commits a snapshot, to start from it.
pub fn image_name(stored: &str) -> String {
    format!("{stored}-base")
}

impl Fleet {
    /// Also returns what the build inherits if it has no startup of its own.
    pub(super) fn base(&self, from: &Parent, stored: &str, place: &Place) -> Result<(Base, Option<Startup>)> {
        let template = match from {
            Parent::Image { name, has_login } => return Ok((self.base_image(name, *has_login, &place.log)?, None)),
            Parent::Template(template) => template,
        };
        if let Some(product) = self.product(template) {
            return Ok((Base::UnderSnapshot(product.snapshot), product.startup));
        }
        let (Source { origin, machine }, defaults) = self.resolve(template, Size::default())?;
        let image = match origin {
            Origin::Image(name) => name,
            Origin::Interpreter(preloaded) => preloaded.image,
            Origin::Snapshot(name) => {
                let _room = self.wait_for_room(machine.memory, place)?;
                return Ok((Base::WholeImage(self.commit_snapshot(name, defaults, stored)?), None));
            }
        };
        // Unlike the default image itself, the templates that stand for it have a user.
        Ok((
            if image == "default" && defaults.user.is_some() { Base::Image(image) } else { Base::WholeImage(image) },
            None,
        ))
    }

    /// An image in the store is never pulled again, which would replace it. Nothing but `base-images` leads to a
    /// registry, and so to the operator's logins.
    fn base_image(&self, name: &str, has_login: bool, build_log: &BuildLog) -> Result<Base> {
        if self.store.image(name).is_ok() {
            return Ok(Base::Image(name.into()));
        } else if E2B_BASE.parse::<ImagePattern>()?.matches(name) {
            return Ok(Base::Image("default".into()));
        } else if !self.ceiling.0.base_images.iter().any(|pattern| pattern.matches(name)) {
            return Err(FleetError::NotFound(format!(
                "the image {:.200} is not on this server, whose operator can add it with `cinderbox image pull`, or \
                 list it under `base-images` in the policy",
                name.escape_debug().to_string()
            )));
        }
        if has_login {
            build_log.add(Level::Warn, "the request's login is not used: this server pulls with its operator's");
        }
        self.check_room_to_pull()?;
        build_log.info(&format!("[base] pull {name}"));
        self.store.pull_image(name, &ImageOptions::default()).map_err(|error| {
            // Its words may name the operator's logins, mirrors and proxies.
            log::warning("pull_failed", json!({ "image": name, "message": error.to_string() }));
            let cause = match error.kind() {
                ErrorKind::NotFound => "its registry does not have it",
                ErrorKind::Denied => "its registry has refused this server",
                ErrorKind::Network => "its registry cannot be reached",
                _ => "it cannot be stored",
            };
            FleetError::NotFound(format!("cannot pull {name}: {cause}; the server's log has the details"))
        })?;
        lock(&self.templates.pulled).put(&credentials::random::<10>(), &name, true)?;
        Ok(Base::Image(name.into()))
    }

    /// An image's size is known only when it is stored, so the last ones may cross the cap.
    fn check_room_to_pull(&self) -> Result<()> {
        let (pulled, mut sizes) = (lock(&self.templates.pulled), BTreeMap::new());
        for (record, name) in pulled.load::<String>()? {
            match self.store.image(&name) {
                Ok(image) => drop(sizes.insert(image.name, image.image_bytes)),
                Err(_) => pulled.remove(&record),
            }
        }
        if sizes.values().sum::<u64>() < self.templates.max_disk {
            return Ok(());
        }
        Err(FleetError::Full(format!(
            "the images that builds have pulled have reached the server's --max-build-disk of {}; its operator can \
             remove some with `cinderbox image rm`",
            format_size(self.templates.max_disk)
        )))
    }

    /// Its files are on its scratch disk, which only a guest can read.
    fn commit_snapshot(
        &self,
        snapshot: String,
        Defaults { env, user, workdir }: Defaults,
        stored: &str,
    ) -> Result<String> {
        let mut settings = Settings::default().transient(true).name(image_name(stored));
        settings.env = env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        (settings.user, settings.workdir) = (user, workdir.map(Into::into));
        let sandbox = self.store.create(&self.options_with(Grants::default()).snapshot(snapshot), &settings)?;
        let committed = sandbox.commit(&image_name(stored));
        sandbox.remove()?;
        Ok(committed.map(|_| image_name(stored))?)
    }
}
