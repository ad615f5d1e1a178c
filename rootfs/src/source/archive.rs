//! Finds the files of a tar archive that holds an image, and tells such an archive from a root file system.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::config::absolute;
use super::stream::{CHUNK, Section, Stream};
use super::{MAX_PACKED, Work, cannot_read, cannot_store, damaged, invalid};
use crate::{Error, ErrorKind, Result};

/// An archive of an image may hold a few other files. With more than these it is a root, and is read no further.
const MAX_STRAYS: u64 = 64;
const MAX_STRAY_BYTES: u64 = 16 << 20;
const MAX_HEADER_BYTES: usize = 32 << 20;

/// An uncompressed archive. The part of a stream that has been looked at is kept in a file.
pub struct Archive<'a> {
    file: Arc<File>,
    len: u64,
    rest: Option<Stream<'a>>,
    members: HashMap<String, Member>,
    has_strays: bool,
}

enum Member {
    File { start: u64, len: u64 },
    Link(String),
}

impl<'a> Archive<'a> {
    pub fn in_file(Section { file, len, .. }: Section) -> Self {
        Self { file, len, rest: None, members: HashMap::new(), has_strays: false }
    }

    pub fn in_stream(stream: Stream<'a>, work: &Work) -> Result<Self> {
        Ok(Self {
            file: Arc::new(work.scratch_file()?),
            len: 0,
            rest: Some(stream),
            members: HashMap::new(),
            has_strays: false,
        })
    }

    /// Notes where its files are, unless it turns out to be a root.
    pub fn scan(&mut self) -> Result<()> {
        let mut tar = tar::Archive::new(Scanner { archive: self, at: 0, budget: MAX_HEADER_BYTES, failure: None });
        let (mut members, mut entries, mut strays, mut stray_bytes) = (HashMap::new(), 0, 0, 0u64);
        let scanned = tar.entries_with_seek().and_then(|all| {
            for entry in all {
                let entry = entry?;
                entries += 1;
                let path = absolute(&String::from_utf8_lossy(&entry.path_bytes()));
                if !belongs_to_image(&path) {
                    (strays, stray_bytes) = (strays + 1, stray_bytes.saturating_add(entry.size()));
                    if strays > MAX_STRAYS || stray_bytes > MAX_STRAY_BYTES {
                        members.clear();
                        break;
                    }
                    continue;
                }
                if entry.raw_file_position().saturating_add(entry.size()) > MAX_PACKED {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
                let member = match entry.header().entry_type() {
                    tar::EntryType::Regular => Member::File { start: entry.raw_file_position(), len: entry.size() },
                    tar::EntryType::Link => Member::Link(absolute(&target)),
                    tar::EntryType::Symlink => Member::Link(absolute(&format!("{path}/../{target}"))),
                    _ => continue,
                };
                members.insert(path, member);
            }
            Ok(())
        });
        if let Some(failure) = tar.into_inner().failure {
            return Err(failure);
        }
        (self.members, self.has_strays) = (members, strays > 0);
        match scanned {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(too_large()),
            _ if entries == 0 => Err(invalid(
                "it is empty, or no tar archive",
                "give an OCI layout or archive, the output of `docker save`, a root tarball or a folder",
            )),
            scanned => scanned.map_err(|error| cannot_read("the archive", &error)),
        }
    }

    pub fn member(&self, name: &str) -> Option<Section> {
        let mut path = &absolute(name);
        // `docker save` stores a repeated layer as a link to the first.
        for _ in 0..8 {
            match self.members.get(path)? {
                &Member::File { start, len } => return Some(Section { file: self.file.clone(), start, len }),
                Member::Link(target) => path = target,
            }
        }
        None
    }

    /// Whether it has files named after digests, and nothing that an archive of an image would not have.
    pub fn has_only_blobs(&self) -> bool {
        !self.has_strays && self.members.keys().any(|path| path.split('/').any(is_hash))
    }

    /// All of it, from the start.
    pub fn into_stream(self) -> Stream<'a> {
        let seen = Section { file: self.file, start: 0, len: self.len };
        Box::new(seen.chain(self.rest.unwrap_or_else(|| Box::new(io::empty()))))
    }

    fn keep_until(&mut self, end: u64) -> Result<()> {
        let mut buffer = Vec::new();
        while let Some(rest) = self.rest.as_mut().filter(|_| self.len < end) {
            buffer.clear();
            let read = rest.take(CHUNK as u64).read_to_end(&mut buffer);
            if read.map_err(|error| cannot_read("the archive", &error))? < CHUNK {
                self.rest = None;
            }
            self.file.write_all_at(&buffer, self.len).map_err(|error| cannot_store(&error))?;
            self.len += buffer.len() as u64;
        }
        Ok(())
    }
}

fn belongs_to_image(path: &str) -> bool {
    let top = path.split('/').nth(1).unwrap_or_default();
    is_hash(top) || ["", "blobs", "oci-layout", "index.json", "manifest.json", "repositories"].contains(&top)
}

fn is_hash(name: &str) -> bool {
    name.trim_start_matches("sha256:").bytes().take_while(u8::is_ascii_hexdigit).count() >= 64
}

fn too_large() -> Error {
    let message = format!("the archive is over {} GiB, or lists too many files", MAX_PACKED >> 30);
    Error::new(ErrorKind::Limit, message, "save one image to it, and a smaller one")
}

/// Reads headers and skips contents. The tar reader holds a long name in memory whole, hence the budget.
struct Scanner<'b, 'a> {
    archive: &'b mut Archive<'a>,
    at: u64,
    budget: usize,
    failure: Option<Error>,
}

impl Scanner<'_, '_> {
    fn reach(&mut self, end: u64) -> Result<()> {
        if self.budget == 0 || end > MAX_PACKED {
            return Err(too_large());
        }
        self.archive.keep_until(end)?;
        if self.at > self.archive.len { Err(damaged("the archive is cut short")) } else { Ok(()) }
    }
}

impl Read for Scanner<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Err(failure) = self.reach(self.at.saturating_add(buffer.len() as u64)) {
            self.failure = Some(failure);
            return Err(io::ErrorKind::Other.into());
        }
        let len = self.archive.file.read_at(buffer, self.at)?;
        (self.at, self.budget) = (self.at + len as u64, self.budget.saturating_sub(len));
        Ok(len)
    }
}

impl Seek for Scanner<'_, '_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.at = self.at.saturating_add_signed(step);
        Ok(self.at)
    }
}
