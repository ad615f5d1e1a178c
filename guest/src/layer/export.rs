//! Writes the guest's files as a layer. Each has a `source` to read, and a `path` in the layer.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cinderbox_protocol::layer::{self, Header, OPAQUE, Type, WHITEOUT};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::Errno;

use crate::error::{Context, Error, Result};
use crate::trust::{Certificate, MAX_FILE};

/// More would not fit into an entry's headers.
const MAX_PARTS: usize = 20_000;

pub struct Export<'a> {
    output: &'a mut dyn Write,
    ca: Option<Certificate>,
    /// The folders that have been entered, unless they are written already.
    unwritten: Vec<Option<(PathBuf, PathBuf)>>,
    /// Of the files with several names.
    first_names: BTreeMap<(u64, u64), PathBuf>,
}

impl<'a> Export<'a> {
    pub fn new(output: &'a mut dyn Write, ca_pem: Option<&[u8]>) -> Result<Self> {
        let ca = ca_pem.map(Certificate::new).transpose().or_cannot("read the CA")?;
        Ok(Self { output, ca, unwritten: Vec::new(), first_names: BTreeMap::new() })
    }

    pub fn has_ca(&self) -> bool {
        self.ca.is_some()
    }

    /// A folder that is not `wanted` for itself is written only if something in it is. The root then is not either.
    pub fn enter(&mut self, source: &Path, path: &Path, is_wanted: bool) -> Result<()> {
        let is_root = path.as_os_str().is_empty();
        self.unwritten.push((is_wanted || !is_root).then(|| (source.into(), path.into())));
        if is_wanted { self.write_parents() } else { Ok(()) }
    }

    pub fn leave(&mut self) {
        self.unwritten.pop();
    }

    /// A file, or a folder and all in it.
    pub fn tree(&mut self, source: &Path, path: &Path) -> Result<()> {
        self.write_parents()?;
        if self.write(source, path)? == FileType::Directory {
            names(source, path)?.iter().try_for_each(|name| self.tree(&source.join(name), &path.join(name)))?;
        }
        Ok(())
    }

    pub fn hide(&mut self, path: &Path) -> Result<()> {
        self.write_parents()?;
        let name = [WHITEOUT, path.file_name().unwrap_or_default().as_bytes()].concat();
        self.marker(&path.with_file_name(OsStr::from_bytes(&name)))
    }

    pub fn hide_contents(&mut self, folder: &Path) -> Result<()> {
        self.marker(&folder.join(OsStr::from_bytes(OPAQUE)))
    }

    fn marker(&mut self, path: &Path) -> Result<()> {
        let header = Header { path: path.as_os_str().as_bytes(), ..Header::default() };
        layer::write(self.output, &header, &mut io::empty()).or_cannot("write the layer")
    }

    fn write_parents(&mut self) -> Result<()> {
        let parents: Vec<_> = self.unwritten.iter_mut().filter_map(Option::take).collect();
        parents.iter().try_for_each(|(source, path)| self.write(source, path).map(drop))
    }

    fn write(&mut self, source: &Path, path: &Path) -> Result<FileType> {
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT)) {
            return Err(Error::other(format!("an image cannot hold /{}, whose name marks a removal", path.display())));
        }
        let action = format_args!("keep /{}", path.display());
        let facts = source.symlink_metadata().or_cannot(action)?;
        let file_type = FileType::from_raw_mode(facts.mode());
        match file_type {
            // It may have taken the place of a file.
            FileType::Socket | FileType::Unknown => self.hide(path)?,
            _ => self.write_entry(source, path, &facts).or_cannot(action)?,
        }
        Ok(file_type)
    }

    fn write_entry(&mut self, source: &Path, path: &Path, facts: &Metadata) -> io::Result<()> {
        let first = (facts.nlink() > 1 && !facts.is_dir())
            .then(|| self.first_names.entry((facts.dev(), facts.ino())).or_insert_with(|| path.into()).clone());
        let target = if facts.is_symlink() { source.read_link()? } else { PathBuf::new() };
        let (major, minor) = (rustix::fs::major(facts.rdev()), rustix::fs::minor(facts.rdev()));
        let kind = match FileType::from_raw_mode(facts.mode()) {
            _ if let Some(first) = first.as_ref().filter(|first| *first != path) => {
                Type::HardLink(first.as_os_str().as_bytes())
            }
            FileType::Directory => Type::Folder,
            FileType::Symlink => Type::Symlink(target.as_os_str().as_bytes()),
            FileType::CharacterDevice => Type::CharacterDevice(major, minor),
            FileType::BlockDevice => Type::BlockDevice(major, minor),
            FileType::Fifo => Type::Fifo,
            _ => Type::File,
        };
        let header = Header {
            path: path.as_os_str().as_bytes(),
            kind,
            permissions: facts.mode() & 0o7777,
            uid: facts.uid(),
            gid: facts.gid(),
            seconds: facts.mtime(),
            xattrs: xattrs(source)?,
            ..Header::default()
        };
        match kind {
            Type::File => self.write_file(header, File::open(source)?, facts),
            _ => layer::write(self.output, &header, &mut io::empty()),
        }
    }

    fn write_file(&mut self, header: Header, mut file: File, facts: &Metadata) -> io::Result<()> {
        if let Some(ca) = self.ca.as_ref().filter(|_| facts.len() <= MAX_FILE) {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let bytes = ca.scrub(bytes)?;
            return layer::write(self.output, &Header { size: bytes.len() as u64, ..header }, &mut &bytes[..]);
        }
        let header = Header { size: facts.len(), ..header };
        let has_holes = facts.len() > facts.blocks() * 512 + (64 << 10);
        match if has_holes { parts(&file)? } else { None } {
            Some(parts) => {
                let mut contents = Parts { file, parts: parts.iter().rev().cloned().collect() };
                layer::write(self.output, &Header { parts: Some(&parts), ..header }, &mut contents)
            }
            None => file.rewind().and_then(|()| layer::write(self.output, &header, &mut file)),
        }
    }
}

pub fn names(source: &Path, path: &Path) -> Result<BTreeSet<OsString>> {
    let listing = fs::read_dir(source).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    listing.or_cannot(format_args!("list /{}", path.display()))
}

fn xattrs(source: &Path) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = vec![0; rustix::fs::llistxattr_query(source)?];
    if !names.is_empty() {
        let len = rustix::fs::llistxattr(source, &mut names[..])?;
        names.truncate(len);
    }
    let read = |name: &[u8]| {
        let mut value = vec![0; rustix::fs::lgetxattr_query(source, name)?];
        rustix::fs::lgetxattr(source, name, &mut value[..])?;
        Ok((name.to_vec(), value))
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}

/// What lies between the holes, unless that is too many parts.
fn parts(file: &File) -> io::Result<Option<Vec<Range<u64>>>> {
    let (mut parts, mut end) = (Vec::new(), 0);
    while parts.len() < MAX_PARTS {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(Some(parts)),
            other => other?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        parts.push(start..end);
    }
    Ok(None)
}

/// Reads a file's `parts`, from the last in the list to the first.
struct Parts {
    file: File,
    parts: Vec<Range<u64>>,
}

impl Read for Parts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.parts.pop_if(|part| part.is_empty());
        let Some(part) = self.parts.last_mut() else { return Ok(0) };
        self.file.seek(io::SeekFrom::Start(part.start))?;
        (&self.file).take(part.end - part.start).read(buffer).inspect(|len| part.start += *len as u64)
    }
}
