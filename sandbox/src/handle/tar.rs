//! Copying with a tar stream on the host's side. The tree passes through a folder in the store.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::io::Errno;
use tar::{Archive, Builder, EntryType, Header};

use super::Sandbox;
use crate::agent::Copied;
use crate::base::{Context, Error, Result};
use crate::store::entries;
use crate::store::staging::Staging;

impl Sandbox {
    /// Like [`copy_out`](Self::copy_out) into an empty folder, whose contents then go to `to` as a tar archive.
    /// Its entries belong to root.
    pub fn copy_out_as_tar(&self, from: impl AsRef<Path>, to: impl Write) -> Result<Copied> {
        let staging = Staging::new(&self.store)?;
        let copied = self.copy_out(from, staging.path())?;
        let mut archive = Builder::new(to);
        let written =
            append_all(&mut archive, &staging.path(), "".as_ref()).and_then(|()| archive.into_inner()?.flush());
        written.to("write the archive").map(|()| copied)
    }

    /// Copies the entries of a tar archive into the sandbox's folder `to`, like [`copy_in`](Self::copy_in).
    pub fn copy_in_from_tar(&self, from: impl Read, to: impl AsRef<Path>) -> Result<Copied> {
        let staging = Staging::new(&self.store)?;
        let mut all = Copied { entries: 0, bytes: 0, skipped: 0, first_skipped: Vec::new() };
        unpack(from, &staging.path(), &mut all).map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Error::io("unpack the archive in the store", &Errno::NOSPC.into())
            }
            _ => Error::invalid(
                format!("cannot unpack the archive: {error}"),
                "give a whole tar archive, not compressed",
            ),
        })?;
        // One by one, so that `to` keeps its own mode.
        for entry in entries(&staging.path())? {
            let copied = self.copy_in(entry, to.as_ref().join("."))?;
            all.entries += copied.entries;
            all.bytes += copied.bytes;
        }
        Ok(all)
    }
}

/// It notes in `copied` the special files, which it leaves out.
fn unpack(from: impl Read, folder: &Path, copied: &mut Copied) -> io::Result<()> {
    const NAMED: usize = 8;
    let (mut archive, mut folders) = (Archive::new(from), Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        match entry.header().entry_type() {
            EntryType::Block | EntryType::Char | EntryType::Fifo => {
                copied.skipped += 1;
                copied.first_skipped.extend((copied.first_skipped.len() < NAMED).then_some(entry.path()?.into()));
            }
            EntryType::Directory => folders.push(entry),
            _ => drop(entry.unpack_in(folder)?),
        }
    }
    // A folder's mode may forbid filling it, so the innermost come first.
    folders.sort_by(|one, other| other.path_bytes().cmp(&one.path_bytes()));
    folders.iter_mut().try_for_each(|entry| entry.unpack_in(folder).map(drop))
}

fn append_all(archive: &mut Builder<impl Write>, folder: &Path, within: &Path) -> io::Result<()> {
    // The guest's modes may deny even the owner.
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    for path in entries(folder).map_err(io::Error::other)? {
        let (name, about) = (within.join(path.file_name().unwrap_or_default()), path.symlink_metadata()?);
        let mut header = Header::new_gnu();
        header.set_metadata(&about);
        header.set_mode(about.mode() & 0o7777);
        header.set_mtime(about.mtime().try_into().unwrap_or(0));
        header.set_uid(0);
        header.set_gid(0);
        if about.is_symlink() {
            archive.append_link(&mut header, name, fs::read_link(path)?)?;
        } else if about.is_dir() {
            archive.append_data(&mut header, name.join(""), io::empty())?;
            append_all(archive, &path, &name)?;
        } else {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
            archive.append_data(&mut header, name, File::open(path)?)?;
        }
    }
    Ok(())
}
