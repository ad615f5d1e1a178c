//! The contents of one file, as a stream. Each `io::Error` holds an [`Error`](crate::Error).

use std::io::{self, Cursor, Read, Write};

use cinderbox_protocol::frame::{self, Kind};

use super::{FileInfo, expect_info};
use crate::Result;
use crate::exchange::{Exchange, Frame};

const CHUNK: usize = 64 << 10;

/// A file that is being read. The guest may make it endless, so [`take`](Read::take) what you collect.
pub struct FileReader {
    exchange: Exchange,
    piece: Cursor<Vec<u8>>,
    has_ended: bool,
}

/// New contents for a file, which is created or changed only by [`finish`](Self::finish).
pub struct FileWriter(pub(super) Exchange);

impl FileReader {
    pub(super) fn new(exchange: Exchange) -> Self {
        Self { exchange, piece: Cursor::default(), has_ended: false }
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.has_ended && self.piece.position() == self.piece.get_ref().len() as u64 {
            self.exchange.renew();
            match self.exchange.frame().map_err(io::Error::other)? {
                Frame::Raw(Kind::Contents, bytes) => {
                    (self.has_ended, self.piece) = (bytes.is_empty(), Cursor::new(bytes));
                }
                other => return Err(io::Error::other(self.exchange.out_of_turn(&other))),
            }
        }
        self.piece.read(buffer)
    }
}

impl FileWriter {
    /// Waits until the guest has stored all of it.
    pub fn finish(mut self) -> Result<FileInfo> {
        self.send(&[])?;
        expect_info(&mut self.0)
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        // The agent speaks early only of a failure.
        match self.0.try_frame()? {
            Some(frame) => Err(self.0.out_of_turn(&frame)),
            None => self.0.send(&[&frame::header(Kind::Contents, bytes.len()), bytes].concat()),
        }
    }
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(CHUNK)];
        // An empty frame would end the file.
        if !bytes.is_empty() {
            self.send(bytes).map_err(io::Error::other)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
