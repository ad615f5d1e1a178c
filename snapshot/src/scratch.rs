//! A scratch file that outlives its monitor: a bit for each block that it holds, and then the blocks at their places.

use std::fs::File;
use std::io::{self, Read};

use crate::changes::runs;
use crate::{Contents, Layer, LayerId, PAGE, Piece, Result, Shape, Space, Table, byte_len};

/// The pages that the bits take, for a disk of `size` bytes.
pub fn map_pages(size: u64) -> u64 {
    (size / PAGE).div_ceil(8 * PAGE)
}

/// The disk of `base` with each of `files` laid over it in turn, and no memory. Their writer is not trusted.
pub fn overlay(shape: Shape, base: &Contents, files: Vec<File>) -> Result<Contents> {
    let originals = base.files().map(File::try_clone).collect::<io::Result<Vec<_>>>()?;
    let mut layers: Vec<_> = base.layers().into_iter().zip(originals).collect();
    let (mut disk, first) = (base.table(Space::Disk).clone(), map_pages(shape.disk));
    for file in files {
        let id = (0..).map(LayerId).find(|id| layers.iter().all(|(layer, _)| layer.id != *id)).expect("one is free");
        let (pages, mut map) = (file.metadata()?.len() / PAGE, Vec::with_capacity(byte_len(first)));
        (&file).take(first * PAGE).read_to_end(&mut map)?;
        // A loss of power can leave a bit without its block.
        let blocks = 0..shape.pages(Space::Disk).min(pages.saturating_sub(first));
        let is_held = |block: u64| {
            usize::try_from(block / 8).is_ok_and(|at| map.get(at).is_some_and(|byte| byte >> (block % 8) & 1 == 1))
        };
        let held = runs(blocks.map(is_held)).map(|pages| Piece { source: Some((id, first + pages.start)), pages });
        disk = disk.with(&held.collect::<Vec<_>>());
        layers.push((Layer { id, pages, crc32: 0 }, file));
    }
    Contents::new(shape, layers, Table::default(), disk)
}
