//! Walks a tree and sends it.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, SeekFrom, Stat};
use rustix::io::Errno;

use super::{Context, Entry, Error, Item, MAX_CHUNK, MAX_DEPTH, Result, Summary, Time, as_path, refusal, too_deep};
use crate::frame::{self, HEADER_LEN, Kind};

/// After so many entries, and after each full chunk, the sender looks for word from the receiver.
const HEED_EVERY: u64 = 32;
const SYSFS_MAGIC: rustix::fs::FsWord = 0x6265_6572;

/// Something that exists and can be sent.
pub struct Source<'a> {
    path: &'a Path,
    opened: Opened,
}

impl<'a> Source<'a> {
    /// A symlink is sent as it is, unless `path` ends with a slash.
    pub fn open(path: &'a Path) -> Result<Self> {
        match Opened::at(CWD, path).or_cannot("read", path)? {
            Some(opened) => Ok(Self { path, opened }),
            None => refusal("copy", path, "it is a device, a pipe or a socket"),
        }
    }

    /// If a file cannot be read, the receiver is told too.
    pub fn send(self, output: &mut dyn Write) -> Result<Summary> {
        self.send_heeding(output, &mut || None)
    }

    /// Asks `unwanted` now and then for the number in the next [`Item::Unwanted`], if one has come.
    pub fn send_heeding(self, output: &mut dyn Write, unwanted: &mut dyn FnMut() -> Option<u64>) -> Result<Summary> {
        let mut sender = Sender {
            unwanted,
            last_unwanted: 0,
            output: BufWriter::with_capacity(MAX_CHUNK, output),
            chunk: vec![0; HEADER_LEN + MAX_CHUNK],
            folders: Vec::new(),
            summary: Summary::default(),
            path: self.path.into(),
        };
        let outcome = sender.walk(self).and_then(|()| sender.output.flush().map_err(Error::Stream));
        if let Err(error @ Error::File { .. }) = &outcome {
            let _ = sender.item(&Item::Failed(error.to_string())).map(|()| sender.output.flush());
        }
        // Dropped whole, the buffer would wait once more for a connection that has failed.
        drop(sender.output.into_parts());
        outcome.map(|()| sender.summary)
    }
}

enum Opened {
    File(Stat, File),
    Folder(Stat, OwnedFd),
    Symlink(Stat, Vec<u8>),
}

impl Opened {
    /// `None` for a special file, which merely to open could block or set off a device.
    fn at(folder: BorrowedFd, name: &Path) -> rustix::io::Result<Option<Self>> {
        let stat = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile | FileType::Directory => {}
            FileType::Symlink => {
                return Ok(Some(Self::Symlink(stat, rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes())));
            }
            _ => return Ok(None),
        }
        // It may have been replaced meanwhile.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(folder, name, flags, Mode::empty())?;
        let stat = rustix::fs::fstat(&fd)?;
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Some(Self::File(stat, fd.into())),
            FileType::Directory => Some(Self::Folder(stat, fd)),
            _ => None,
        })
    }

    /// Such folders hold files that are endless or cannot be read.
    fn is_kernel_view(&self) -> bool {
        let Self::Folder(_, fd) = self else { return false };
        rustix::fs::fstatfs(fd).is_ok_and(|stat| [rustix::fs::PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&stat.f_type))
    }
}

struct Sender<'a> {
    output: BufWriter<&'a mut dyn Write>,
    /// Room for a whole frame, so that it takes one write.
    chunk: Vec<u8>,
    /// The folders that are being read, outermost first, each with its path's length in `path` and its number.
    folders: Vec<(Dir, usize, u64)>,
    unwanted: &'a mut dyn FnMut() -> Option<u64>,
    last_unwanted: u64,
    summary: Summary,
    /// Of the current entry, for messages only.
    path: PathBuf,
}

impl Sender<'_> {
    fn walk(&mut self, source: Source) -> Result<()> {
        self.entry(b"", source.opened)?;
        loop {
            if self.summary.entries.is_multiple_of(HEED_EVERY) {
                self.heed();
            }
            let unwanted = self.folders.binary_search_by_key(&self.last_unwanted, |folder| folder.2);
            while unwanted.is_ok_and(|depth| self.folders.len() > depth) {
                self.folders.pop();
                self.item(&Item::End)?;
            }
            let Some((folder, path_len, _)) = self.folders.last_mut() else { return Ok(()) };
            self.path = as_path(&self.path.as_os_str().as_encoded_bytes()[..*path_len]).into();
            let Some(child) = folder.read().transpose().or_cannot("read", &self.path)? else {
                self.folders.pop();
                self.item(&Item::End)?;
                continue;
            };
            let name = child.file_name().to_bytes();
            if matches!(name, b"." | b"..") {
                continue;
            }
            self.path.push(as_path(name));
            match folder.fd().and_then(|folder| Opened::at(folder, as_path(name))) {
                // Removed since it was listed.
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno).or_cannot("read", &self.path),
                Ok(Some(opened)) if !opened.is_kernel_view() => self.entry(name, opened)?,
                Ok(_) => {
                    self.summary.skip(&self.path, source.path);
                    self.item(&Item::Skipped(name.to_vec().into()))?;
                }
            }
        }
    }

    /// Takes the receiver's word, and says whether the latest entry is unwanted or lies in a folder that is.
    fn heed(&mut self) -> bool {
        while let Some(number) = (self.unwanted)() {
            self.last_unwanted = number;
        }
        self.last_unwanted == self.summary.entries || self.folders.iter().any(|folder| folder.2 == self.last_unwanted)
    }

    fn entry(&mut self, name: &[u8], opened: Opened) -> Result<()> {
        self.summary.entries += 1;
        match opened {
            Opened::Symlink(stat, target) => self.item(&Item::Symlink(Entry::new(name, &stat), target.into())),
            Opened::File(stat, file) => {
                self.item(&Item::File(Entry::new(name, &stat)))?;
                self.contents(&file, &stat)?;
                self.item(&Item::End)
            }
            Opened::Folder(..) if self.folders.len() == MAX_DEPTH => too_deep(&self.path),
            Opened::Folder(stat, fd) => {
                self.folders.push((
                    Dir::new(fd).or_cannot("read", &self.path)?,
                    self.path.as_os_str().len(),
                    self.summary.entries,
                ));
                self.item(&Item::Folder(Entry::new(name, &stat)))
            }
        }
    }

    fn contents(&mut self, file: &File, stat: &Stat) -> Result<()> {
        let size = stat.st_size.unsigned_abs();
        // A file that grows is cut at the size that it had. Those in /proc claim to have none.
        let end = if size == 0 { u64::MAX } else { size };
        let may_have_holes = stat.st_blocks.unsigned_abs() < size / 512;
        let mut offset = 0;
        while offset < end {
            let (start, stop) = if may_have_holes { next_data(file, offset, end) } else { (offset, end) };
            if start > offset {
                self.item(&Item::Hole(start - offset))?;
            }
            offset = start;
            while offset < stop {
                let wanted = usize::try_from(stop - offset).unwrap_or(MAX_CHUNK).min(MAX_CHUNK);
                let len = match file.read_at(&mut self.chunk[HEADER_LEN..][..wanted], offset) {
                    Ok(0) => return Ok(()),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    outcome => outcome.or_cannot("read", &self.path)?,
                };
                self.chunk[..HEADER_LEN].copy_from_slice(&frame::header(Kind::Contents, len));
                self.output.write_all(&self.chunk[..HEADER_LEN + len]).map_err(Error::Stream)?;
                offset += len as u64;
                self.summary.bytes += len as u64;
                if len == MAX_CHUNK && self.heed() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn item(&mut self, item: &Item) -> Result<()> {
        frame::write_message(&mut self.output, item).map_err(Error::Stream)
    }
}

/// Where the next data between `offset` and `end` starts and stops. All is data if the file system cannot tell.
fn next_data(file: &File, offset: u64, end: u64) -> (u64, u64) {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(start) if start >= offset => {
            let stop = rustix::fs::seek(file, SeekFrom::Hole(start)).ok().filter(|&stop| stop > start);
            (start.min(end), stop.unwrap_or(end).min(end))
        }
        Err(Errno::NXIO) => (end, end),
        _ => (offset, end),
    }
}

impl Entry {
    pub fn new(name: &[u8], stat: &Stat) -> Self {
        let time = |seconds, nanoseconds| Time { seconds, nanoseconds: u32::try_from(nanoseconds).unwrap_or(0) };
        Self {
            name: name.to_vec().into(),
            mode: stat.st_mode & 0o7777,
            accessed: time(stat.st_atime, stat.st_atime_nsec),
            modified: time(stat.st_mtime, stat.st_mtime_nsec),
        }
    }
}
