//! Files and symlinks that get their name only when they are whole.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::rand::GetRandomFlags;

/// A file that is being written. It has no name where the file system allows that, so that nothing is left of it
/// even if the process is killed.
pub struct Draft<'a> {
    pub file: File,
    folder: BorrowedFd<'a>,
    name: Option<TemporaryName<'a>>,
}

impl<'a> Draft<'a> {
    pub fn create(folder: BorrowedFd<'a>) -> io::Result<Self> {
        Self::with_mode(folder, Mode::RUSR | Mode::WUSR)
    }

    /// The umask applies to `mode`.
    pub fn with_mode(folder: BorrowedFd<'a>, mode: Mode) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        if let Ok(fd) = rustix::fs::openat(folder, c".", flags | OFlags::TMPFILE, mode) {
            return Ok(Self { file: fd.into(), folder, name: None });
        }
        let flags = flags | OFlags::CREATE | OFlags::EXCL;
        let (name, fd) = TemporaryName::create(folder, |name| rustix::fs::openat(folder, name, flags, mode))?;
        Ok(Self { file: fd.into(), folder, name: Some(name) })
    }

    /// Replaces whatever has that name.
    pub fn publish(mut self, name: &[u8]) -> io::Result<()> {
        if let Some(temporary) = self.name.take() {
            // This may be a network file system, which reports a full disk late.
            self.file.sync_data()?;
            return temporary.rename(name);
        }
        match self.link(name) {
            Err(Errno::EXIST) => TemporaryName::create(self.folder, |name| self.link(name.as_bytes()))?.0.rename(name),
            outcome => Ok(outcome?),
        }
    }

    fn link(&self, name: &[u8]) -> rustix::io::Result<()> {
        match rustix::fs::linkat(&self.file, c"", self.folder, name, AtFlags::EMPTY_PATH) {
            // Before Linux 6.10, only root may do that.
            Err(Errno::NOENT) => {
                let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                rustix::fs::linkat(CWD, path, self.folder, name, AtFlags::SYMLINK_FOLLOW)
            }
            outcome => outcome,
        }
    }
}

/// Removed when dropped, unless it was renamed.
pub struct TemporaryName<'a> {
    folder: BorrowedFd<'a>,
    pub name: String,
}

impl<'a> TemporaryName<'a> {
    /// `make` creates the entry, and must fail if it exists.
    pub fn create<T>(
        folder: BorrowedFd<'a>,
        make: impl FnOnce(&str) -> rustix::io::Result<T>,
    ) -> io::Result<(Self, T)> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, GetRandomFlags::empty())?;
        let name = format!(".cinderbox-{:016x}", u64::from_le_bytes(random));
        let made = make(&name)?;
        Ok((Self { folder, name }, made))
    }

    /// Whether `name` has the form that [`create`](Self::create) gives.
    pub fn is_one(name: &[u8]) -> bool {
        name.strip_prefix(b".cinderbox-").is_some_and(|hex| hex.len() == 16 && hex.iter().all(u8::is_ascii_hexdigit))
    }

    pub fn rename(mut self, to: &[u8]) -> io::Result<()> {
        rustix::fs::renameat(self.folder, &self.name, self.folder, to)?;
        self.name.clear();
        Ok(())
    }
}

impl Drop for TemporaryName<'_> {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            let _ = rustix::fs::unlinkat(self.folder, &self.name, AtFlags::empty());
        }
    }
}
