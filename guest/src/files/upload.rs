//! Writing a file. The contents gather in a draft, so that nothing changes unless all of them arrive.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cinderbox_protocol::frame::{self, Kind, MAX_PAYLOAD};
use cinderbox_protocol::tree::Draft;
use cinderbox_protocol::{Metadata, Reply};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::{Host, make_parents, metadata, open_regular, unless_gone};
use crate::launch::Account;

/// Unless some is `wanted`, a file keeps the metadata that it has.
pub fn receive(path: &Path, account: &Account, wanted: Option<&Metadata>, host: &mut Host) -> io::Result<()> {
    make_parents(path, account)?;
    let open = |may_create| open_regular(path, File::options().write(true).create(may_create));
    let is_new = unless_gone(open(false))?.is_none();
    let (folder, root) = (File::open(path.parent().unwrap_or(path))?, File::open("/")?);
    let mut draft = match Draft::with_mode(folder.as_fd(), 0o666.into()) {
        // A folder such as /proc takes no new file.
        Err(_) if !is_new => Draft::create(root.as_fd()),
        draft => draft,
    }?;
    // Metadata that does not fit is refused before any contents are sent.
    wanted.map_or(Ok(()), |wanted| metadata::replace(&draft.file, wanted))?;
    host.tell(&Reply::Done)?;
    host.output.flush()?;
    let len = gather(host, &mut draft.file)?;

    let file = if is_new && path.symlink_metadata().is_err() {
        draft.publish(path.file_name().unwrap_or_default().as_bytes())?;
        // This changes nothing, but those who watch the folder wait to hear of a write.
        open(false).and_then(|file| file.set_len(len).map(|()| file))?
    } else {
        let (file, earlier) = (open(true)?, metadata::read(path));
        let changed = wanted.filter(|wanted| **wanted != earlier);
        let replaced = changed.map_or(Ok(()), |wanted| metadata::replace(&file, wanted));
        if let Err(error) = replaced.and_then(|()| overwrite(&file, &mut draft.file, len)) {
            let _ = changed.map(|_| metadata::replace(&file, &earlier));
            return Err(error);
        }
        file
    };
    // The files of /proc take no owner.
    let _ = rustix::fs::fchown(&file, Some(account.uid), Some(account.gid));
    Ok(())
}

fn gather(host: &mut Host, draft: &mut File) -> io::Result<u64> {
    let mut payload = Vec::new();
    loop {
        match frame::read(&mut host.input, MAX_PAYLOAD, &mut payload)? {
            Kind::Contents if payload.is_empty() => return draft.stream_position(),
            Kind::Contents => draft.write_all(&payload)?,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// Not a rename: the file keeps its mode and its links, and those who watch it or have it open see it change.
fn overwrite(mut file: &File, draft: &mut File, len: u64) -> io::Result<()> {
    let old_len = file.metadata()?.len();
    if let Err(errno @ (Errno::NOSPC | Errno::DQUOT)) = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, len) {
        // Gives back the part that was reserved.
        file.set_len(old_len)?;
        return Err(errno.into());
    }
    draft.rewind()?;
    io::copy(draft, &mut file)?;
    if old_len > len {
        file.set_len(len)?;
    }
    Ok(())
}
