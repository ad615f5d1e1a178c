//! Single operations on files, each on the thread of a [transfer](crate::transfer).
//!
//! They have root's rights. The user only gives the home at which relative paths start, and owns what is created.

mod changes;
mod facts;
mod metadata;
mod upload;

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use cinderbox_protocol::frame::{self, HEADER_LEN, Kind};
use cinderbox_protocol::{Failure, FileAction, Reply};

use crate::error::{Error, Result};
use crate::launch::Account;
use facts::Describer;

const CHUNK: usize = 64 << 10;

/// The connection to the host.
pub struct Host<'a> {
    pub socket: BorrowedFd<'a>,
    pub input: &'a mut dyn Read,
    pub output: BufWriter<&'a mut dyn Write>,
}

impl Host<'_> {
    fn tell(&mut self, reply: &Reply) -> io::Result<()> {
        frame::write_message(&mut self.output, reply)
    }
}

pub fn serve(user: &str, path: &[u8], action: &FileAction, mut host: Host) -> Result<()> {
    let account = Account::look_up(user)?;
    let path = &resolve(path, &account.home);
    let describe = |path: &Path, host: &mut Host| host.tell(&Reply::File(Describer::default().describe(path)?));
    let (verb, outcome) = match action {
        FileAction::Describe => ("examine", describe(path, &mut host)),
        FileAction::List { depth } => ("list", list(path, *depth, &mut host)),
        FileAction::Read => ("read", read(path, 0, u64::MAX, &mut host)),
        FileAction::ReadRange { offset, len } => ("read", read(path, *offset, *len, &mut host)),
        FileAction::Write => {
            ("write", upload::receive(path, &account, None, &mut host).and_then(|()| describe(path, &mut host)))
        }
        FileAction::WriteWithMetadata(metadata) => {
            let received = upload::receive(path, &account, Some(metadata), &mut host);
            ("write", received.and_then(|()| describe(path, &mut host)))
        }
        FileAction::MakeFolder => ("create", make_folder(path, &account).and_then(|()| describe(path, &mut host))),
        FileAction::Move { to } => {
            let to = &resolve(to, &account.home);
            let moved = path.symlink_metadata().and_then(|_| make_parents(to, &account));
            ("move", moved.and_then(|()| fs::rename(path, to)).and_then(|()| describe(to, &mut host)))
        }
        FileAction::Remove => ("remove", remove(path).and_then(|()| host.tell(&Reply::Done))),
        FileAction::Watch { recursive } => ("watch", changes::report(path, *recursive, &mut host)),
    };
    outcome.and(host.output.flush()).map_err(|cause| {
        let only_looks = matches!(action, FileAction::Describe | FileAction::Remove);
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => Failure::NotFound,
            io::ErrorKind::NotADirectory if only_looks => Failure::NotFound,
            io::ErrorKind::AlreadyExists => Failure::Exists,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Failure::Full,
            _ => Failure::Other,
        };
        Error { kind, ..Error::cannot(&format_args!("{verb} {}", path.display()), cause) }
    })
}

/// The absolute form of `path`, without `.` and `..`. A relative one starts at `home`, for which `~` stands too.
pub fn resolve(path: &[u8], home: &[u8]) -> PathBuf {
    let [path, home] = [path, home].map(|bytes| Path::new(OsStr::from_bytes(bytes)));
    let mut resolved = PathBuf::from("/");
    for component in home.join(path.strip_prefix("~").unwrap_or(path)).components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => drop(resolved.pop()),
            _ => {}
        }
    }
    resolved
}

/// Visits the entries of `folder` down to `depth`, sorted by name, each folder before its contents. `visit` learns
/// whether an entry is a folder. No symlink in `folder` is followed, and a folder that vanishes counts as empty.
fn walk(folder: &Path, depth: u32, mut visit: impl FnMut(&Path, bool) -> io::Result<()>) -> io::Result<()> {
    let entries = |folder: &Path, level: u32| -> io::Result<Vec<_>> {
        let entry = |entry: fs::DirEntry| (entry.path(), entry.file_type().is_ok_and(|it| it.is_dir()), level);
        let mut entries = fs::read_dir(folder)?.map(|found| found.map(entry)).collect::<io::Result<Vec<_>>>()?;
        entries.sort_unstable_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
        Ok(entries)
    };
    let mut pending = entries(folder, 1)?;
    while let Some((path, is_folder, level)) = pending.pop() {
        visit(&path, is_folder)?;
        if is_folder && level < depth {
            pending.extend(unless_gone(entries(&path, level + 1))?.unwrap_or_default());
        }
    }
    Ok(())
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn list(folder: &Path, depth: u32, host: &mut Host) -> io::Result<()> {
    let mut describer = Describer::default();
    walk(folder, depth, |path, _| {
        unless_gone(describer.describe(path))?.map_or(Ok(()), |facts| host.tell(&Reply::File(facts)))
    })?;
    host.tell(&Reply::Done)
}

/// A FIFO or a device could keep the thread for ever.
fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()? {
        about if about.is_file() => Ok(file),
        about if about.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::other("not a regular file")),
    }
}

fn read(path: &Path, offset: u64, mut len: u64, host: &mut Host) -> io::Result<()> {
    let mut file = open_regular(path, File::options().read(true))?;
    match file.seek(SeekFrom::Start(offset)) {
        Ok(_) => {}
        // No file on this file system can be so long.
        Err(error) if offset > 0 && error.kind() == io::ErrorKind::InvalidInput => len = 0,
        // Some of the kernel's own files cannot seek.
        Err(_) => drop(io::copy(&mut (&file).take(offset), &mut io::sink())?),
    }
    let mut file = file.take(len);
    host.tell(&Reply::Done)?;
    let mut buffer = vec![0; HEADER_LEN + CHUNK];
    loop {
        let len = file.read(&mut buffer[HEADER_LEN..])?;
        buffer[..HEADER_LEN].copy_from_slice(&frame::header(Kind::Contents, len));
        host.output.write_all(&buffer[..HEADER_LEN + len])?;
        if len == 0 {
            return Ok(());
        }
    }
}

fn make_folder(path: &Path, account: &Account) -> io::Result<()> {
    make_parents(path, account)?;
    make_one_folder(path, account)
}

fn make_parents(path: &Path, account: &Account) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.is_dir()).collect();
    missing.into_iter().rev().try_for_each(|folder| match make_one_folder(folder, account) {
        // Another request came first.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    })
}

/// Only a folder counts as already there.
fn make_one_folder(path: &Path, account: &Account) -> io::Result<()> {
    match fs::create_dir(path) {
        Ok(()) => Ok(rustix::fs::chown(path, Some(account.uid), Some(account.gid))?),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !path.is_dir() => {
            Err(io::ErrorKind::NotADirectory.into())
        }
        Err(error) => Err(error),
    }
}

/// Not `remove_dir_all`, whose recursion a deep tree would take past the end of this thread's stack.
fn remove(path: &Path) -> io::Result<()> {
    if path.parent().is_none() {
        return Err(io::Error::other("it is the root folder"));
    } else if !path.symlink_metadata()?.is_dir() {
        return fs::remove_file(path);
    }
    let mut folders = vec![path.to_owned()];
    walk(path, u32::MAX, |path, is_folder| {
        if is_folder {
            folders.push(path.into());
            return Ok(());
        }
        unless_gone(fs::remove_file(path)).map(drop)
    })?;
    folders.iter().rev().try_for_each(|folder| unless_gone(fs::remove_dir(folder)).map(drop))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_paths_and_the_tilde_start_at_home() {
        let cases = [("", "/h/u"), ("~", "/h/u"), ("~/a/", "/h/u/a"), ("~a", "/h/u/~a"), ("./a/../../b", "/h/b")];
        for (path, resolved) in cases.into_iter().chain([("/a//~/.", "/a/~"), ("/../..", "/"), ("./~", "/h/u/~")]) {
            assert_eq!(resolve(path.as_bytes(), b"/h/u").as_os_str(), resolved, "{path}");
        }
    }
}
