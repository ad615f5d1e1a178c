//! Writes a file in which long runs of zeros take no room. A layer would otherwise fill the holes of a sparse file.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

pub struct Holes(pub File);

impl Holes {
    pub fn buffered(file: File) -> BufWriter<Self> {
        BufWriter::with_capacity(256 << 10, Self(file))
    }
}

impl Write for Holes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.chunks(512).all(|chunk| *chunk == [0; 512][..chunk.len()]) {
            return self.0.write(bytes);
        }
        let end = self.0.stream_position()? + bytes.len() as u64;
        self.0.set_len(end)?;
        self.0.seek(io::SeekFrom::Start(end)).map(|_| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
