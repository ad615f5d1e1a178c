//! What the host is told of a file.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cinderbox_protocol::tree::Time;
use cinderbox_protocol::{Bytes, FileFacts};

use super::metadata;
use crate::launch::Names;

/// Reads the names of users and groups once for many files.
#[derive(Default)]
pub struct Describer(Option<Names>);

impl Describer {
    pub fn describe(&mut self, path: &Path) -> io::Result<FileFacts> {
        let own = path.symlink_metadata()?;
        let link_target = own.is_symlink().then(|| path.read_link()).transpose()?;
        let resolved_target = own.is_symlink().then(|| path.canonicalize().ok()).flatten();
        let about = if own.is_symlink() { path.metadata().unwrap_or(own) } else { own };
        let names = self.0.get_or_insert_with(Names::read);
        Ok(FileFacts {
            path: bytes(path),
            mode: about.mode(),
            size: about.size(),
            owner: names.user(about.uid()),
            group: names.group(about.gid()),
            modified: Time { seconds: about.mtime(), nanoseconds: about.mtime_nsec().try_into().unwrap_or(0) },
            link_target: link_target.as_deref().map(bytes),
            resolved_target: resolved_target.as_deref().map(bytes),
            metadata: Some(metadata::read(path)).filter(|metadata| !metadata.is_empty()),
        })
    }
}

pub fn bytes(path: &Path) -> Bytes {
    path.as_os_str().as_bytes().to_vec().into()
}
