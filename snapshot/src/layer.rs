//! Layers: files of pages that are written once, and then shared by every snapshot that uses them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use minicbor::{Decode, Encode};

use crate::{HUGE_PAGES, PAGE, ZERO_PAGE};

pub(crate) const PREFIX: &str = "layer-";
const BATCH: usize = 64 << 10;
/// What a layer reserves at a time, in bytes.
const STRIDE: u64 = HUGE_PAGES * PAGE;

/// Makes room in a file for a range of bytes that lies past its end, and reads as zeros until it is written.
pub type Reserve = fn(&File, Range<u64>) -> io::Result<()>;

/// A random number that names a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct LayerId(#[n(0)] pub u64);

impl LayerId {
    /// The layer's file in a snapshot's folder.
    pub fn file_name(self) -> String {
        format!("{PREFIX}{:016x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Layer {
    #[n(0)]
    pub id: LayerId,
    #[n(1)]
    pub pages: u64,
    #[n(2)]
    pub crc32: u32,
}

/// Appends pages to a new layer. Dropping it unfinished removes the file.
#[derive(Debug)]
pub struct LayerWriter {
    id: LayerId,
    file: File,
    path: Option<PathBuf>,
    pages: u64,
    /// The last pages so far. Changes are scattered, and a write for each would lengthen the guest's pause.
    unwritten: Vec<u8>,
    crc: crc32fast::Hasher,
    /// Where the next reservation would begin, and how to make it.
    reserve: Option<(u64, Reserve)>,
}

impl LayerWriter {
    pub fn create(folder: &Path, id: LayerId) -> io::Result<Self> {
        let path = folder.join(id.file_name());
        let file = File::options().read(true).write(true).create_new(true).mode(0o400).open(&path)?;
        let crc = crc32fast::Hasher::new();
        Ok(Self { id, file, path: Some(path), pages: 0, unwritten: Vec::new(), crc, reserve: None })
    }

    /// Calls `reserve` ahead of the writes, until it fails. A small layer would not repay that, and gets no call.
    pub fn reserving(mut self, reserve: Reserve) -> Self {
        self.reserve = Some((2 * STRIDE, reserve));
        self
    }

    /// Where the next page will go.
    pub fn position(&self) -> (LayerId, u64) {
        (self.id, self.pages)
    }

    /// Appends whole pages.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        while let Some((at, reserve)) = self.reserve.filter(|(at, _)| *at < self.pages * PAGE + bytes.len() as u64) {
            self.reserve = reserve(&self.file, at..at + STRIDE).ok().map(|()| (at + STRIDE, reserve));
        }
        if self.unwritten.len() + bytes.len() > BATCH {
            self.flush()?;
        }
        match bytes.len() < BATCH / 2 {
            true => self.unwritten.extend_from_slice(bytes),
            false => self.flush().and_then(|()| self.file.write_all_at(bytes, self.pages * PAGE))?,
        }
        self.crc.update(bytes);
        self.pages += bytes.len() as u64 / PAGE;
        Ok(())
    }

    /// Appends zeros, as a hole.
    pub fn append_zeros(&mut self, pages: u64) -> io::Result<()> {
        // Reserving would fill it.
        self.reserve = None;
        self.flush()?;
        (0..pages).for_each(|_| self.crc.update(&ZERO_PAGE));
        self.pages += pages;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.unwritten, self.pages * PAGE - self.unwritten.len() as u64)?;
        self.unwritten.clear();
        Ok(())
    }

    /// Closes the only writable descriptor and opens the layer for reading. An empty layer is removed instead.
    pub fn finish(mut self) -> io::Result<Option<(Layer, File)>> {
        self.flush()?;
        let Some(path) = self.path.as_ref().filter(|_| self.pages > 0) else { return Ok(None) };
        self.file.set_len(self.pages * PAGE)?;
        let reader = File::open(path)?;
        self.path = None;
        Ok(Some((Layer { id: self.id, pages: self.pages, crc32: self.crc.clone().finalize() }, reader)))
    }
}

impl Drop for LayerWriter {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
    }
}
