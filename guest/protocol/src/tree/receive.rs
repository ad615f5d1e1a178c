//! Stores a tree from a sender that may be hostile.
//!
//! Every call names one entry of an open folder and follows no symlink, so no stream can reach outside.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, FallocateFlags, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::destination::{Place, is_name};
use super::draft::{Draft, TemporaryName};
use super::{
    Context, Destination, Entry, Error, Item, MAX_CHUNK, MAX_DEPTH, Result, Summary, Time, Trust, as_path, refusal,
    too_deep,
};
use crate::frame::{self, Kind};

/// What counts against the limit. No entry or frame is free, so the limit also ends an endless stream.
const BLOCK: u64 = 4096;
const INODE: u64 = 256;
const MAX_NAME: usize = 255;

/// Reads one tree from `input`, and not a byte more. After a failure, the files that were complete remain.
pub fn receive(input: &mut dyn Read, destination: &Destination) -> Result<Summary> {
    let mut receiver = Receiver {
        input,
        payload: Vec::new(),
        trust: destination.trust,
        used: 0,
        summary: Summary::default(),
        path: PathBuf::new(),
    };
    let outermost = receiver.item()?;
    let place = destination.resolve(&outermost)?;
    let mut folders = Vec::new();
    let outcome = receiver.tree(outermost, &place, &mut folders);
    for (folder, entry) in folders {
        let _ = receiver.apply(folder.as_fd(), &entry);
    }
    outcome.map(|()| receiver.summary)
}

struct Receiver<'a> {
    input: &'a mut dyn Read,
    payload: Vec<u8>,
    trust: Trust,
    used: u64,
    summary: Summary,
    /// Of the current entry, for messages only.
    path: PathBuf,
}

impl Receiver<'_> {
    /// `folders` are those that are being filled, outermost first. They get their modes and times last.
    fn tree(&mut self, outermost: Item, place: &Place, folders: &mut Vec<(OwnedFd, Entry)>) -> Result<()> {
        self.path.clone_from(&place.path);
        match (&place.name, outermost) {
            (Some(name), item) if is_name(name) => folders.extend(self.entry(place.folder.as_fd(), name, item)?),
            // The user's own folder keeps its mode.
            (None, Item::Folder(_)) => self.summary.entries += 1,
            _ => return Err(malformed("something other than what was asked for")),
        }
        let is_merged = place.name.is_none();
        while is_merged || !folders.is_empty() {
            let item = self.item()?;
            let name = match &item {
                Item::File(entry) | Item::Folder(entry) | Item::Symlink(entry, _) => entry.name.clone(),
                Item::Skipped(name) => name.clone(),
                Item::End => {
                    let Some((folder, entry)) = folders.pop() else { break };
                    self.apply(folder.as_fd(), &entry).or_cannot("set the mode and times of", &self.path)?;
                    self.path.pop();
                    continue;
                }
                _ => return Err(malformed("a hole outside a file")),
            };
            if !is_name(&name) || name.len() > MAX_NAME {
                return Err(malformed("a name that is no file's"));
            }
            self.path.push(as_path(&name));
            let parent = folders.last().map_or(&place.folder, |(folder, _)| folder).as_fd();
            match item {
                Item::Folder(_) if folders.len() + usize::from(is_merged) == MAX_DEPTH => return too_deep(&self.path),
                Item::Skipped(_) => {
                    self.charge(INODE)?;
                    self.summary.skip(&self.path, &place.path);
                }
                item => {
                    if let Some(folder) = self.entry(parent, &name, item)? {
                        folders.push(folder);
                        continue;
                    }
                }
            }
            self.path.pop();
        }
        Ok(())
    }

    /// Stores a file or a symlink, or returns a folder to be filled.
    fn entry(&mut self, parent: BorrowedFd, name: &[u8], item: Item) -> Result<Option<(OwnedFd, Entry)>> {
        self.summary.entries += 1;
        match item {
            Item::File(entry) => self.file(parent, name, &entry).map(|()| None),
            Item::Symlink(entry, target) => self.symlink(parent, name, &entry, &target).map(|()| None),
            Item::Folder(entry) => {
                self.charge(BLOCK)?;
                match self.folder(parent, name) {
                    Err(Errno::NOTDIR | Errno::LOOP) => refusal("replace", &self.path, "it is not a folder"),
                    outcome => Ok(Some((outcome.or_cannot("create", &self.path)?, entry))),
                }
            }
            _ => Err(malformed("no file, folder or symlink")),
        }
    }

    fn folder(&self, parent: BorrowedFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
        let is_new = match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            outcome => outcome.map(|()| true)?,
        };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = rustix::fs::openat(parent, name, flags, Mode::empty())?;
        if is_new {
            self.give_away(folder.as_fd(), "")?;
        }
        // An earlier copy may have left it read-only.
        let mode = Mode::from_raw_mode(rustix::fs::fstat(&folder)?.st_mode);
        if !mode.contains(Mode::RWXU) {
            rustix::fs::fchmod(&folder, mode | Mode::RWXU)?;
        }
        Ok(folder)
    }

    fn file(&mut self, parent: BorrowedFd, name: &[u8], entry: &Entry) -> Result<()> {
        self.charge(INODE)?;
        self.check_replaceable(parent, name)?;
        let draft = Draft::create(parent).or_cannot("create", &self.path)?;
        self.contents(&draft.file)?;
        // In this order, because a change of owner clears the set-id bits.
        self.give_away(draft.file.as_fd(), "")
            .and_then(|()| self.apply(draft.file.as_fd(), entry))
            .or_cannot("set the mode and times of", &self.path)?;
        draft.publish(name).or_cannot("write", &self.path)
    }

    fn contents(&mut self, file: &File) -> Result<()> {
        let mut offset = 0u64;
        loop {
            match self.frame()? {
                None => {
                    let len = self.payload.len() as u64;
                    self.charge((offset % BLOCK + len).max(1).next_multiple_of(BLOCK))?;
                    file.write_all_at(&self.payload, offset).or_cannot("write", &self.path)?;
                    offset += len;
                    self.summary.bytes += len;
                }
                Some(Item::Hole(len)) => {
                    // A file system that has no holes would write the zeros.
                    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    let has_holes = rustix::fs::fallocate(file, punch, offset, 1).is_ok();
                    self.charge(if has_holes { INODE } else { len.max(INODE) })?;
                    offset = offset.saturating_add(len);
                    file.set_len(offset).or_cannot("write", &self.path)?;
                }
                Some(Item::End) => return Ok(()),
                Some(_) => return Err(malformed("an entry inside a file")),
            }
        }
    }

    fn symlink(&mut self, parent: BorrowedFd, name: &[u8], entry: &Entry, target: &[u8]) -> Result<()> {
        self.charge(BLOCK)?;
        self.check_replaceable(parent, name)?;
        let create = || {
            let (link, ()) = TemporaryName::create(parent, |name| rustix::fs::symlinkat(target, parent, name))?;
            self.give_away(parent, &link.name)?;
            rustix::fs::utimensat(parent, &link.name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?;
            link.rename(name)
        };
        create().or_cannot("create", &self.path)
    }

    fn check_replaceable(&self, parent: BorrowedFd, name: &[u8]) -> Result<()> {
        let existing = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
        match existing.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Ok(FileType::RegularFile | FileType::Symlink) | Err(Errno::NOENT) => Ok(()),
            Ok(FileType::Directory) => refusal("replace", &self.path, "it is a folder"),
            Ok(_) => refusal("replace", &self.path, "it is a device, a pipe or a socket"),
            Err(errno) => Err(errno).or_cannot("create", &self.path),
        }
    }

    /// Sets the owner of `name` in `fd`, or without a name of `fd` itself.
    fn give_away(&self, fd: BorrowedFd, name: &str) -> rustix::io::Result<()> {
        let Trust::Full { uid, gid } = self.trust else { return Ok(()) };
        rustix::fs::chownat(fd, name, Some(uid), Some(gid), AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
    }

    fn apply(&self, fd: BorrowedFd, entry: &Entry) -> rustix::io::Result<()> {
        let allowed = if matches!(self.trust, Trust::Full { .. }) { 0o7777 } else { 0o1777 };
        rustix::fs::fchmod(fd, Mode::from_raw_mode(entry.mode & allowed))?;
        rustix::fs::futimens(fd, &times(entry))
    }

    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.used = self.used.saturating_add(bytes);
        match self.trust {
            Trust::None { limit } if self.used > limit => Err(Error::TooLarge(limit)),
            _ => Ok(()),
        }
    }

    fn item(&mut self) -> Result<Item> {
        self.frame()?.ok_or_else(|| malformed("contents outside a file"))
    }

    /// `None` stands for contents, which are in `payload`.
    fn frame(&mut self) -> Result<Option<Item>> {
        match frame::read(&mut self.input, MAX_CHUNK, &mut self.payload).map_err(Error::Stream)? {
            Kind::Contents => Ok(None),
            Kind::Message => match frame::decode(&self.payload).map_err(Error::Stream)? {
                Item::Failed(message) => Err(Error::Sender(message)),
                item => Ok(Some(item)),
            },
            _ => Err(malformed("a process's stream")),
        }
    }
}

fn times(entry: &Entry) -> Timestamps {
    // Larger numbers of nanoseconds have special meanings to the kernel.
    let time = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.min(999_999_999).into() };
    Timestamps { last_access: time(entry.accessed), last_modification: time(entry.modified) }
}

fn malformed(what: &str) -> Error {
    Error::Stream(io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}")))
}
