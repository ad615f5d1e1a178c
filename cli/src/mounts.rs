//! The flag that attaches images.

use cinderbox_sandbox::{Options, Result};
use clap::Args;

#[derive(Args)]
pub struct MountFlags {
    /// Attach a stored image read-only at PATH, up to eight times
    #[arg(long, value_name = "IMAGE:PATH")]
    mount: Vec<String>,
}

impl MountFlags {
    pub fn apply_to(self, options: &mut Options) -> Result<()> {
        options.mounts = self.mount.iter().map(|mount| mount.parse()).collect::<Result<_>>()?;
        Ok(())
    }
}
