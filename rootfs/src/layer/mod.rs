//! Reads a tar stream in the V7, ustar, GNU or PAX format, with a bound on all that it holds.
//!
//! The `tar` crate does not serve here: it buffers headers of any size, splits PAX records at the newlines inside
//! binary attributes, and knows no PAX sparse files.

mod header;
mod pax;
mod sparse;

use std::io::{self, BufReader, Read};

use self::header::{Header, RECORD};
use self::pax::Extensions;
use self::sparse::Layout;
use crate::entry::{Entry, Kind};
use crate::limits::{Budget, MAX_HEADERS, exceeded};
use crate::{Error, Limits, Result};

/// Passes on each entry of an uncompressed tar stream, with its contents.
pub fn read_entries<E: From<Error>>(
    tar: &mut dyn Read,
    mut visit: impl FnMut(Entry, &mut dyn Read) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let (mut reader, mut budget) = (Reader::new(tar), Budget::new(Limits::default()));
    while let Some(entry) = reader.next_entry(&mut budget)? {
        budget.spend_file(0)?;
        budget.spend_bytes(reader.contents.size)?;
        visit(entry, &mut reader)?;
    }
    Ok(())
}

/// Reading from it gives the contents of the latest entry.
pub struct Reader<'a> {
    stream: BufReader<&'a mut dyn Read>,
    contents: Layout,
    /// How many bytes of the stream the latest entry has left, before its padding.
    unread: u64,
    padding: u64,
    header_bytes: u64,
}

impl<'a> Reader<'a> {
    pub fn new(stream: &'a mut dyn Read) -> Self {
        let stream = BufReader::with_capacity(64 << 10, stream);
        Self { stream, contents: Layout::default(), unread: 0, padding: 0, header_bytes: 0 }
    }

    pub fn next_entry(&mut self, budget: &mut Budget) -> Result<Option<Entry>> {
        if self.skip(self.unread)? < self.unread {
            return Err(cut_short());
        }
        // Some writers, umoci among them, stop right after the last file's contents.
        self.skip(self.padding)?;
        (self.contents, self.unread, self.padding, self.header_bytes) = (Layout::default(), 0, 0, 0);
        let mut extensions = Extensions::default();
        let mut awaits_entry = false;
        let header = loop {
            let Some(header) = self.header()? else { return if awaits_entry { Err(cut_short()) } else { Ok(None) } };
            match header.type_flag() {
                b'x' | b'X' => extensions.add_records(&self.extension(&header)?)?,
                b'L' => extensions.path = Some(header::text(&self.extension(&header)?).to_vec()),
                b'K' => extensions.target = Some(header::text(&self.extension(&header)?).to_vec()),
                // Global records and volume labels, which container runtimes do not apply either.
                b'g' | b'V' => drop(self.extension(&header)?),
                _ => break header,
            }
            awaits_entry |= !matches!(header.type_flag(), b'g' | b'V');
        };
        let path = extensions.sparse.name.take().or(extensions.path.take()).unwrap_or_else(|| header.path());
        let described = self.kind(&header, &path, &mut extensions).and_then(|kind| {
            budget.spend_bytes(self.header_bytes)?;
            Ok((kind, extensions.status(&header)?))
        });
        let (kind, status) = described.map_err(|error| error.at(&path))?;
        Ok(Some(Entry { path, kind, status, xattrs: extensions.xattrs }))
    }

    fn kind(&mut self, header: &Header, path: &[u8], extensions: &mut Extensions) -> Result<Kind> {
        let mut target = || extensions.target.take().unwrap_or_else(|| header.target().to_vec());
        Ok(match header.type_flag() {
            0 if path.ends_with(b"/") => Kind::Folder,
            0 | b'0' | b'7' | b'S' => {
                let stored = extensions.size.map_or_else(|| header.size(), Ok)?;
                (self.unread, self.padding) = (stored, stored.wrapping_neg() % RECORD as u64);
                self.contents = self.layout(header, &extensions.sparse)?;
                Kind::File { size: self.contents.size }
            }
            b'1' => Kind::HardLink { target: target() },
            b'2' => Kind::Symlink { target: target() },
            b'3' => header.device().map(|(major, minor)| Kind::CharacterDevice { major, minor })?,
            b'4' => header.device().map(|(major, minor)| Kind::BlockDevice { major, minor })?,
            b'5' => Kind::Folder,
            b'6' => Kind::Fifo,
            other => return Err(Error::malformed(format!("it has the unknown type '{}'", other.escape_ascii()))),
        })
    }

    /// Nothing at the archive's end, which is the stream's end or up to two records of zeros.
    fn header(&mut self) -> Result<Option<Header>> {
        let is_blank = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        let bytes = self.read_up_to(RECORD)?;
        if !is_blank(&bytes) {
            return Header::new(bytes.try_into().map_err(|_| cut_short())?).map(Some);
        }
        match is_blank(&self.read_up_to(RECORD)?) {
            true => Ok(None),
            false => Err(Error::malformed("a layer has a blank header in its middle")),
        }
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let len = header.size()?;
        self.header_bytes += RECORD as u64;
        let mut bytes = self.header_records(len.div_ceil(RECORD as u64))?;
        bytes.truncate(usize::try_from(len).expect("that much was read"));
        Ok(bytes)
    }

    fn header_records(&mut self, count: u64) -> Result<Vec<u8>> {
        let len = count.saturating_mul(RECORD as u64);
        self.header_bytes = self.header_bytes.saturating_add(len);
        if self.header_bytes > MAX_HEADERS {
            return Err(exceeded(format!("an entry has more than {} MiB of headers", MAX_HEADERS >> 20)));
        }
        let bytes = self.read_up_to(usize::try_from(len).expect("it is within the limit"))?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(cut_short()) }
    }

    fn read_up_to(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        (&mut self.stream).take(len as u64).read_to_end(&mut bytes).map_err(cannot_read)?;
        Ok(bytes)
    }

    fn skip(&mut self, len: u64) -> Result<u64> {
        io::copy(&mut (&mut self.stream).take(len), &mut io::sink()).map_err(cannot_read)
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (is_hole, run) = self.contents.run();
        let len = usize::try_from(run).map_or(buffer.len(), |run| run.min(buffer.len()));
        let mut count = len;
        if is_hole {
            buffer[..len].fill(0);
        } else if len > 0 {
            count = self.stream.read(&mut buffer[..len])?;
            if count == 0 {
                return Err(cut_short().into());
            }
            self.unread -= count as u64;
        }
        self.contents.position += count as u64;
        Ok(count)
    }
}

fn cut_short() -> Error {
    Error::malformed("a layer ends in the middle of an entry")
}

fn cannot_read(error: io::Error) -> Error {
    Error::io("read a layer", &error)
}
