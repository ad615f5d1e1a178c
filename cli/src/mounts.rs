//! The flag that attaches images.

use cinderbox_sandbox::{Error, ErrorKind, Mount, Options, Result};
use clap::Args;

#[derive(Args)]
pub struct MountFlags {
    /// Attach a stored image read-only at PATH, up to eight times
    #[arg(long, value_name = "IMAGE:PATH")]
    mount: Vec<String>,
}

impl MountFlags {
    pub fn apply_to(self, options: &mut Options) -> Result<()> {
        options.mounts = self.mount.iter().map(|mount| parse(mount)).collect::<Result<_>>()?;
        Ok(())
    }
}

fn parse(text: &str) -> Result<Mount> {
    const DOCKERS_KEYS: [&str; 7] = ["type", "source", "src", "target", "destination", "dst", "readonly"];
    if text.split_once(['=', ',']).is_some_and(|(key, _)| DOCKERS_KEYS.contains(&key)) {
        let message = "--mount shares no folder or volume: use --workspace DIR for a copy, or `cinderbox image import \
                       DIR IMAGE` and --mount IMAGE:PATH for read-only data";
        return Err(Error::new(ErrorKind::Invalid, message, ""));
    }
    text.parse()
}
