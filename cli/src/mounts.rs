//! The flag that attaches images.

use cinderbox_sandbox::{Options, Result};
use clap::Args;

#[derive(Args)]
pub struct MountFlags {}

impl MountFlags {
    pub fn apply_to(self, _options: &mut Options) -> Result<()> {
        Ok(())
    }
}
