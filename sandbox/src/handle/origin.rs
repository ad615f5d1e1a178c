//! The snapshot that a sandbox started from, against which `diff` compares its workspace.

use std::path::Path;

use crate::base::Result;
use crate::vm::Source;

pub fn keep(_source: &Source, _source_folder: &Path, _sandbox_folder: &Path, _has_own_workspace: bool) -> Result<()> {
    Ok(())
}
