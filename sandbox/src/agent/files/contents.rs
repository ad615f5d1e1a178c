//! The contents of one file, as a stream. Each `io::Error` holds an [`Error`](crate::Error).

use std::io::{self, Read, Write};

use cinderbox_protocol::frame::{self, Kind};

use super::{FileInfo, expect_info};
use crate::agent::{Connection, Frame};
use crate::base::Result;

const CHUNK: usize = 64 << 10;

/// A file that is being read. The guest may make it endless, so [`take`](Read::take) what you collect.
#[derive(Debug)]
pub struct FileReader {
    connection: Connection,
    /// How much is left of the connection's payload.
    left: usize,
    /// How much to pass over before the next byte that counts.
    to_skip: u64,
    has_ended: bool,
}

/// New contents for a file, which is created or changed only by [`finish`](Self::finish).
#[derive(Debug)]
pub struct FileWriter(pub(super) Connection);

impl FileReader {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, left: 0, to_skip: 0, has_ended: false }
    }

    pub(super) fn skipping(self, to_skip: u64) -> Self {
        Self { to_skip, ..self }
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended && self.left == 0 {
            self.connection.renew_deadline();
            match self.connection.frame().map_err(io::Error::other)? {
                Frame::Bytes(Kind::Contents) => self.left = self.connection.payload().len(),
                other => return Err(io::Error::other(self.connection.error_for(other))),
            }
            self.has_ended = self.left == 0;
            let skipped = usize::try_from(self.to_skip).unwrap_or(usize::MAX).min(self.left);
            self.left -= skipped;
            self.to_skip -= skipped as u64;
        }
        let payload = self.connection.payload();
        let len = (&payload[payload.len() - self.left..]).read(buffer)?;
        self.left -= len;
        Ok(len)
    }
}

impl FileWriter {
    /// Waits until the guest has stored all of it.
    pub fn finish(mut self) -> Result<FileInfo> {
        self.send(&[])?;
        expect_info(&mut self.0)
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let connection = &mut self.0;
        let Err(symptom) = connection.write_all(&[&frame::header(Kind::Contents, bytes.len()), bytes].concat()) else {
            return Ok(());
        };
        if !connection.has_spoken() {
            return Err(connection.explain(&symptom));
        }
        let frame = connection.frame()?;
        Err(connection.error_for(frame))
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
