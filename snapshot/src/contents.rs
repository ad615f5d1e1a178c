//! Memory and disk as tables over open layers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::{Error, Layer, LayerId, LayerWriter, PAGE, Piece, Result, Shape, Table, ZERO_PAGE, byte_len, checksum};

/// Pages moved at a time. It bounds every buffer in this crate.
pub(crate) const CHUNK_PAGES: u64 = 64;

/// One of the two things that a snapshot stores as pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    Memory,
    Disk,
}

/// A machine's memory and scratch disk at one instant. The default is all zeros.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    layers: Vec<(Layer, Arc<File>)>,
    memory: Table,
    disk: Table,
}

impl Contents {
    /// Checks that both tables stay inside `shape` and their layers.
    pub fn new(shape: Shape, layers: Vec<(Layer, File)>, memory: Table, disk: Table) -> Result<Self> {
        let layers = layers.into_iter().map(|(layer, file)| (layer, Arc::new(file))).collect();
        let contents = Self { layers, memory, disk };
        let layers = contents.layers();
        for space in [Space::Memory, Space::Disk] {
            contents.table(space).check(shape.pages(space), &layers)?;
        }
        Ok(contents)
    }

    pub fn table(&self, space: Space) -> &Table {
        match space {
            Space::Memory => &self.memory,
            Space::Disk => &self.disk,
        }
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.layers.iter().map(|(layer, _)| *layer).collect()
    }

    /// The layers' files, in the order of [`layers`](Self::layers).
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.layers.iter().map(|(_, file)| &**file)
    }

    /// The file of a layer that one of the tables names.
    pub fn file(&self, id: LayerId) -> &File {
        let (_, file) = self.layers.iter().find(|(layer, _)| layer.id == id).expect("the tables were checked");
        file
    }

    /// The disk alone. The layers still hold the memory, until these contents are [flattened](Self::flatten).
    pub fn without_memory(&self) -> Self {
        Self { memory: Table::default(), ..self.clone() }
    }

    /// Reads every layer, and compares it with its checksum.
    pub fn verify(&self) -> Result<()> {
        for (layer, file) in &self.layers {
            if checksum(file)? != layer.crc32 {
                return Err(Error::Altered(format!("its {}", layer.id.file_name())));
            }
        }
        Ok(())
    }

    /// Adds the layers that `before` has and `after` has not, only to [`verify`](Self::verify) them later.
    pub fn keep_dropped(&mut self, before: &Self, after: &Self) {
        let is_dropped = |layer: &Layer| after.layers.iter().all(|(kept, _)| kept.id != layer.id);
        self.layers.extend(before.layers.iter().filter(|(layer, _)| is_dropped(layer)).cloned());
    }

    /// Fills `bytes`, which are whole pages, from page `start` on.
    pub fn read(&self, space: Space, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        for piece in self.table(space).pieces(start..start + bytes.len() as u64 / PAGE) {
            let part = &mut bytes[byte_len(piece.pages.start - start)..byte_len(piece.pages.end - start)];
            match piece.source {
                Some((layer, offset)) => self.file(layer).read_exact_at(part, offset * PAGE)?,
                None => part.fill(0),
            }
        }
        Ok(())
    }

    /// Appends `pages` to `writer`, and tells where they now are.
    pub(crate) fn copy(&self, space: Space, pages: Range<u64>, writer: &mut LayerWriter) -> io::Result<Piece> {
        let source = Some(writer.position());
        let mut buffer = vec![0; byte_len(CHUNK_PAGES.min(pages.end - pages.start))];
        // Memory gets no holes: on tmpfs, touching a mapped one takes space, and fails if there is none.
        let sparse = space == Space::Disk;
        for piece in self.table(space).pieces(pages.clone()) {
            if sparse && piece.source.is_none() {
                writer.append_zeros(piece.page_count())?;
                continue;
            }
            for chunk in chunks(piece.pages) {
                let bytes = &mut buffer[..byte_len(chunk.end - chunk.start)];
                self.read(space, chunk.start, bytes)?;
                // The holes that an earlier compaction left stay holes.
                match sparse && bytes.chunks_exact(ZERO_PAGE.len()).all(|page| page == ZERO_PAGE) {
                    true => writer.append_zeros(chunk.end - chunk.start)?,
                    false => writer.append(bytes)?,
                }
            }
        }
        Ok(Piece { pages, source })
    }

    /// These contents with changes to memory and disk, whose data is in `writer`. Layers left unused are dropped.
    pub(crate) fn with(&self, [memory, disk]: &[Vec<Piece>; 2], writer: LayerWriter) -> io::Result<Self> {
        let (memory, disk) = (self.memory.with(memory), self.disk.with(disk));
        let mut layers = self.layers.clone();
        layers.extend(writer.finish()?.map(|(layer, file)| (layer, Arc::new(file))));
        layers.retain(|(layer, _)| memory.extents().iter().chain(disk.extents()).any(|used| used.layer == layer.id));
        Ok(Self { layers, memory, disk })
    }
}

/// `pages` in parts of at most [`CHUNK_PAGES`].
pub(crate) fn chunks(pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (0..(pages.end - pages.start).div_ceil(CHUNK_PAGES)).map(move |index| {
        let start = pages.start + index * CHUNK_PAGES;
        start..pages.end.min(start + CHUNK_PAGES)
    })
}
