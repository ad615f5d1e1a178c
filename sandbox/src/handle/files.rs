//! A named sandbox's files: copying trees, and single operations.

use std::path::Path;

use super::Sandbox;
use crate::agent::{Copied, Files, copy};
use crate::base::Result;

impl Sandbox {
    /// Copies the host's file, symlink or folder `from` into the sandbox, where it belongs to the default user.
    /// A relative `to` starts at the default working folder.
    ///
    /// If `to` is a folder, the copy goes inside it, or only its contents if `from` ends with `/.`. Otherwise the
    /// copy is named `to`, whose parent must exist. Folders are merged and files are replaced, but neither takes the
    /// place of the other.
    ///
    /// Modes, times, symlinks and holes are kept. Hard links become separate files, special files are
    /// [skipped](Copied::skipped), and folders may nest 512 deep. A file appears whole or not at all; after a
    /// failure, those that were complete remain.
    pub fn copy_in(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Copied> {
        copy::copy_in(self.remote.clone(), from.as_ref(), to.as_ref(), self.workdir(), self.default_user())
    }

    /// Copies the sandbox's `from` to the host, by the rules of [`copy_in`](Self::copy_in).
    ///
    /// The guest cannot make this write outside `to`, or more than its disk, memory and image hold together.
    /// The copy belongs to the caller, and has no setuid or setgid bits. Its symlinks may point anywhere, but no
    /// copy writes through one; even `to` itself is followed only if it ends with a slash.
    ///
    /// A stopped sandbox stays stopped, unless it has kept its supervisor. Of a dead one, this reads what had reached its
    /// disk: a file that changed in its last half minute may be old or damaged, unless it was synced.
    pub fn copy_out(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Copied> {
        let (shape, image) = (&self.record.shape, &self.record.image);
        let limit = shape.disk.saturating_add(shape.memory).saturating_add(image.len);
        copy::copy_out(self.reader()?, from.as_ref(), to.as_ref(), self.workdir(), limit)
    }

    /// The sandbox's files as seen by `user`, a `USER[:GROUP]`, or by its default user.
    pub fn files(&self, user: Option<&str>) -> Files {
        Files { transport: self.remote.for_calls(), user: user.or(self.default_user()).map(String::from) }
    }
}
