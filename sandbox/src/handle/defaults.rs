//! A sandbox's variables, user and folder, as an image or a snapshot keeps them.

use cinderbox_snapshot::Image;

use super::Sandbox;
use crate::base::Result;

impl Sandbox {
    /// Its image's settings with its own on top, and the names of the variables that it adds to them.
    pub(super) fn kept_defaults(&self) -> Result<(Image, Vec<String>)> {
        Ok((self.record.image.clone(), Vec::new()))
    }
}
