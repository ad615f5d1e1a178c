//! Readers: parts of files, decompression, and reading ahead on another thread.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread;

use flate2::bufread::GzDecoder;

use super::{cannot_read, invalid};
use crate::{Error, ErrorKind, Result};

pub const CHUNK: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 16;

pub type Stream<'a> = Box<dyn Read + Send + 'a>;

/// A range of a file. Its clones read independently.
#[derive(Clone)]
pub struct Section {
    pub file: Arc<File>,
    pub start: u64,
    pub len: u64,
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(usize::try_from(self.len).unwrap_or(usize::MAX));
        let len = self.file.read_at(&mut buffer[..wanted], self.start)?;
        (self.start, self.len) = (self.start + len as u64, self.len - len as u64);
        Ok(len)
    }
}

/// Tells its listener how many bytes each read gave.
pub struct Counted<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(u64)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|len| (self.1)(*len as u64))
    }
}

/// `input` without its compression, and whether it had any. Media types and file names are often wrong about that.
pub fn decompress<'a>(what: &str, mut input: impl Read + Send + 'a) -> Result<(Stream<'a>, bool)> {
    let mut head = Vec::new();
    input.by_ref().take(10).read_to_end(&mut head).map_err(|error| cannot_read(what, &error))?;
    let whole = Cursor::new(head.clone()).chain(input);
    let unsupported = |tool: &str| {
        let remedy = format!("use gzip or zstd, or pipe it in: {tool} -dc FILE | cinderbox image import - NAME");
        Err(invalid(format!("{what} is compressed with {tool}"), remedy))
    };
    match head[..] {
        [0x1f, 0x8b, ..] => Ok((Box::new(Gzip(Some(GzDecoder::new(BufReader::with_capacity(CHUNK, whole))))), true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Ok((Box::new(zstd::Decoder::new(whole).map_err(|error| cannot_read(what, &error))?), true))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => unsupported("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => unsupported("bzip2"),
        _ => Ok((Box::new(whole), false)),
    }
}

/// Any number of gzip members. Zeros may follow them, as bsdtar writes to a pipe.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let len = member.read(buffer)?;
            if len > 0 || buffer.is_empty() {
                return Ok(len);
            }
            let goes_on = member.get_mut().fill_buf()?.first().is_some_and(|byte| *byte != 0);
            self.0 = self.0.take().filter(|_| goes_on).map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// Calls `consume` with the bytes of `input`, which another thread reads meanwhile.
pub fn read_ahead<T>(mut input: Stream<'_>, consume: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
    let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
    let (spent, spares) = mpsc::channel::<Vec<u8>>();
    thread::scope(|scope| {
        spawn(scope, "decompress", move || {
            loop {
                let mut chunk = spares.try_recv().unwrap_or_default();
                chunk.resize(CHUNK, 0);
                match input.read(&mut chunk) {
                    Ok(0) => return,
                    Ok(len) if sender.send(Ok((chunk, len))).is_ok() => {}
                    Ok(_) => return,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return drop(sender.send(Err(error))),
                }
            }
        })?;
        consume(&mut Received { chunks, spent, chunk: Vec::new(), unread: 0..0 })
    })
}

struct Received {
    chunks: mpsc::Receiver<io::Result<(Vec<u8>, usize)>>,
    spent: mpsc::Sender<Vec<u8>>,
    chunk: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let Ok(next) = self.chunks.recv() else { return Ok(0) };
            let (chunk, len) = next?;
            let _ = self.spent.send(std::mem::replace(&mut self.chunk, chunk));
            self.unread = 0..len;
        }
        (&self.chunk[self.unread.clone()]).read(buffer).inspect(|len| self.unread.start += len)
    }
}

pub fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<thread::ScopedJoinHandle<'scope, T>> {
    thread::Builder::new().name(name.into()).spawn_scoped(scope, work).map_err(|error| {
        Error::new(ErrorKind::Host, format!("cannot start a thread: {error}"), "raise the limit on processes")
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn plain(packed: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        read_ahead(decompress("it", packed).unwrap().0, |input| Ok(input.read_to_end(&mut bytes).unwrap())).unwrap();
        bytes
    }

    #[test]
    fn every_member_and_frame_is_read_and_padding_is_not() {
        let gzip = |bytes: &[u8]| {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
        };
        assert_eq!(plain(&[gzip(b"a"), gzip(b""), gzip(b"b"), vec![0; 100]].concat()), b"ab");
        let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
        let skippable = b"\x50\x2a\x4d\x18\x01\0\0\0x".to_vec();
        assert_eq!(plain(&[skippable.clone(), zstd(b"a"), zstd(b"b"), skippable].concat()), b"ab");
        assert_eq!(plain(b"BZh is a name"), b"BZh is a name");
    }
}
