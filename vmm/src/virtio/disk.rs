//! What lies behind a block device, and its simpler kind: the read-only image.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::buffers::Buffers;

/// Callers stay inside the disk's size.
pub trait Disk {
    const WRITABLE: bool;
    fn size(&self) -> u64;
    fn read(&self, offset: u64, data: Buffers<'_>) -> io::Result<()>;
    fn write(&mut self, offset: u64, data: Buffers<'_>) -> io::Result<()>;

    /// The guest no longer needs these bytes.
    fn discard(&mut self, _bytes: Range<u64>) {}
}

pub struct Image {
    file: File,
    size: u64,
}

impl Image {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: rustix::fs::seek(&file, rustix::fs::SeekFrom::End(0))?, file })
    }
}

impl Disk for Image {
    const WRITABLE: bool = false;

    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, offset: u64, data: Buffers<'_>) -> io::Result<()> {
        data.read_from(&self.file, offset)
    }

    fn write(&mut self, _: u64, _: Buffers<'_>) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}
