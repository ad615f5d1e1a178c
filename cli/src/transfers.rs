//! The flags that copy files around a run.

use cinderbox_sandbox::{Options, Result};
use clap::Args;

#[derive(Args)]
pub struct TransferFlags {}

impl TransferFlags {
    pub fn apply_to(self, _options: &mut Options) -> Result<()> {
        Ok(())
    }
}
