//! Turns a client's tar file into the layer of a COPY step. It is only ever read as a stream, and never unpacked.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;

use cinderbox_rootfs::source::Digest;
use cinderbox_rootfs::{Entry, Kind, read_entries, split_path};
use flate2::bufread::MultiGzDecoder;

use crate::base::{Context, Error, Result, format_size};
use crate::build::copy::Copier;
use crate::build::dockerfile::state::absolute;
use crate::build::tree::{Tree, join, resolve, split_last};

/// Each is held in memory until the build ends.
const MAX_ENTRIES: u64 = 500_000;
/// One entry's path can imply hundreds.
const MAX_FOLDERS: usize = 100_000;

pub struct Upload {
    file: File,
    /// For its files, with their holes and headers.
    max_bytes: u64,
    /// How many entries it had when it was last read.
    count: u64,
}

/// Where the files go, and as whose.
pub struct Target<'a> {
    /// What a relative destination starts at.
    pub folder: &'a str,
    pub destination: &'a str,
    pub owner: Option<&'a str>,
    pub permissions: Option<u16>,
}

impl Upload {
    pub fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::invalid("its files are no longer on the server", "build again, which uploads them"))
            }
            opened => Ok(Self { file: opened.to("open its files")?, max_bytes, count: 0 }),
        }
    }

    /// Covers all that [`write`](Self::write) takes from it, except the times. The client's own hash proves nothing.
    pub fn digest(&mut self) -> Result<String> {
        let (mut hasher, mut buffer) = (ring::digest::Context::new(&ring::digest::SHA256), vec![0; 256 << 10]);
        self.read(|Entry { path, kind, status, .. }, contents| {
            hasher.update(format!("\"{}\" {kind:?} {}\n", path.escape_ascii(), status.permissions).as_bytes());
            loop {
                match contents.read(&mut buffer).map_err(unreadable)? {
                    0 => return Ok(()),
                    len => hasher.update(&buffer[..len]),
                }
            }
        })?;
        Ok(Digest::of(hasher.finish().as_ref()).to_string())
    }

    /// The entries have their paths in the client's folder. Each loses what it shares with `source`, so a folder
    /// stands for its contents, and what a wildcard has matched keeps its path from that wildcard on.
    pub fn write(&mut self, layer: &mut dyn Write, image: &mut dyn Tree, source: &str, target: &Target) -> Result<()> {
        let destination = resolve(image, absolute(target.folder, target.destination).as_bytes())?;
        let mut copier = Copier::new(layer, image, target.owner, target.permissions)?;
        let is_folder =
            matches!(target.destination.rsplit('/').next(), Some("" | "." | "..")) || copier.is_folder(&destination)?;
        let source = with_plain_slashes(source);
        let source = split_path(source.as_bytes())?;
        // As in a Dockerfile, `*.jar` can stand for one file. A bare star stands for the contents of a folder.
        let is_one_match =
            self.count == 1 && !is_folder && source.last().is_some_and(|name| !matches!(*name, b"*" | b"**"));
        let place_of = |path: &[u8], kind: &Kind| -> Result<Vec<u8>> {
            let names = split_path(path)?;
            let shared = names.iter().zip(&source).take_while(|(name, written)| name == written).count();
            Ok(match names[shared..].join(&b'/') {
                below if below.is_empty() && is_folder && *kind != Kind::Folder => {
                    join(&destination, split_last(&names.join(&b'/')).1)
                }
                _ if is_one_match && names.len() == shared + 1 && *kind != Kind::Folder => destination.clone(),
                below => join(&destination, &below),
            })
        };
        self.read(|mut entry, contents| {
            if copier.folder_count() > MAX_FOLDERS {
                return Err(Error::invalid(format!("it has over {MAX_FOLDERS} folders"), "copy less in one step"));
            }
            entry.path = place_of(&entry.path, &entry.kind)?;
            if entry.kind == Kind::Folder && entry.path == destination {
                return copier.make_folder(&destination);
            }
            if let Kind::HardLink { target } = &entry.kind {
                entry.kind = Kind::HardLink { target: place_of(target, &entry.kind)? };
            }
            (entry.status.uid, entry.status.gid, entry.xattrs) = Default::default();
            copier.add(entry, contents)
        })
    }

    fn read(&mut self, mut visit: impl FnMut(Entry, &mut dyn Read) -> Result<()>) -> Result<()> {
        self.file.rewind().to("read its files")?;
        let mut stored = BufReader::with_capacity(64 << 10, &self.file);
        let is_gzip = stored.fill_buf().to("read its files")?.starts_with(&[0x1f, 0x8b]);
        let plain: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(stored)) } else { Box::new(stored) };
        let too_large = || {
            let message = format!("it has over {MAX_ENTRIES} files, or over {} of them", format_size(self.max_bytes));
            Error::invalid(message, "copy less, or list what to leave out in .dockerignore")
        };
        let (mut tar, mut count, mut bytes) = (plain.take(self.max_bytes), 0, 0_u64);
        let read = read_entries(&mut tar, |entry, contents| {
            if let Kind::File { size } = entry.kind {
                bytes = bytes.saturating_add(size);
            }
            count += 1;
            if count > MAX_ENTRIES || bytes > self.max_bytes { Err(too_large()) } else { visit(entry, contents) }
        });
        self.count = count;
        match read {
            _ if tar.limit() == 0 => Err(too_large()),
            Ok(()) if count == 0 => Err(unreadable("it has no files")),
            other => other,
        }
        .map_err(|error| error.prefixed("cannot copy the upload"))
    }
}

/// A backslash keeps a wildcard from being one, and is otherwise Windows' slash.
fn with_plain_slashes(source: &str) -> String {
    let (mut plain, mut rest) = (String::new(), source.chars().peekable());
    while let Some(character) = rest.next() {
        plain.push(if character == '\\' {
            rest.next_if(|next| "[]{}()".contains(*next)).unwrap_or('/')
        } else {
            character
        });
    }
    plain
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid(cause, "upload a whole tar file, plain or with gzip")
}
