//! The inputs and outputs of a run. The host's side of each is checked before any guest starts.
//!
//! Unlike in `cp`, where a folder goes never depends on what is there already, so a second run does as the first did.

mod input;
mod output;
mod outputs;
#[cfg(test)]
mod tests;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_protocol::tree;

pub use self::input::Inputs;
pub use self::outputs::Outputs;
use crate::base::{Error, Result};
use crate::types::Transfer;

const MAX_PATH: usize = 4096;

/// The last name in `path`, unless it is written as a folder: with `/`, `.` or `..` at its end.
fn last_name(path: &Path) -> Option<&[u8]> {
    tree::name_of(path).filter(|_| !path.as_os_str().as_bytes().ends_with(b"/"))
}

fn check_paths(Transfer { source, destination }: &Transfer) -> Result<()> {
    for path in [source, destination].map(|path| path.as_os_str().as_bytes()) {
        if path.is_empty() || path.len() >= MAX_PATH || path.contains(&0) {
            let problem = format!("cannot copy {:?} to {:?}", tree::abridge(source), tree::abridge(destination));
            return Err(Error::invalid(problem, format!("give two paths of 1 to {} bytes, without NUL", MAX_PATH - 1)));
        }
    }
    Ok(())
}
