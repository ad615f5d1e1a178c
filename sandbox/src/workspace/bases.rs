//! The text files of a named sandbox's baseline, kept for merging. Without one, a conflict just stays a conflict.
//!
//! The first copy and each apply write one file of records: a SHA-256, a length in four little-endian bytes, and the
//! text. Those files never change, so forks share them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::baseline::{Kind, Version};
use super::patch::MAX_TEXT;
use crate::base::{Context, Result, random_name};
use crate::store::entries;

const PREFIX: &str = "workspace-base-";
/// For one file of records.
const MAX_SIZE: usize = 256 << 20;

pub struct BaseWriter {
    path: PathBuf,
    /// Created with the first record.
    file: Option<BufWriter<File>>,
    size: usize,
}

impl BaseWriter {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(format!("{PREFIX}{}", random_name())), file: None, size: 0 }
    }

    pub fn add(&mut self, version: Version, text: &[u8]) -> Result<()> {
        let Ok(len) = u32::try_from(text.len()) else { return Ok(()) };
        if version.kind == Kind::Symlink
            || u64::from(len) > MAX_TEXT
            || text.contains(&0)
            || self.size + text.len() > MAX_SIZE
        {
            return Ok(());
        }
        self.size += text.len();
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(BufWriter::new(File::create_new(&self.path).on("create", &self.path)?)),
        };
        [&version.hash[..], &len.to_le_bytes(), text]
            .iter()
            .try_for_each(|part| file.write_all(part))
            .on("write", &self.path)
    }

    pub fn finish(self) -> Result<()> {
        self.file.map_or(Ok(()), |mut file| file.flush()).on("write", &self.path)
    }
}

pub struct Bases {
    files: Vec<PathBuf>,
    /// By hash: the file, the offset and the length.
    places: HashMap<[u8; 32], (usize, u64, u32)>,
}

impl Bases {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut bases = Self { files: files_in(folder)?, places: HashMap::new() };
        for index in 0..bases.files.len() {
            // It ends with an error, in the middle of a record if its writer was killed.
            let _ = bases.list(index);
        }
        Ok(bases)
    }

    pub fn text(&self, version: Version) -> Option<Vec<u8>> {
        let &(index, offset, len) = self.places.get(&version.hash).filter(|place| u64::from(place.2) <= MAX_TEXT)?;
        let mut text = vec![0; len as usize];
        File::open(&self.files[index]).and_then(|file| file.read_exact_at(&mut text, offset)).ok()?;
        (Version::of(version.kind, text.as_slice()).ok()? == version).then_some(text)
    }

    fn list(&mut self, index: usize) -> io::Result<()> {
        let file = File::open(&self.files[index])?;
        let (size, mut file, mut end) = (file.metadata()?.len(), BufReader::new(file), 0);
        loop {
            let (mut hash, mut len) = ([0; 32], [0; 4]);
            file.read_exact(&mut hash).and_then(|()| file.read_exact(&mut len))?;
            let (len, start) = (u32::from_le_bytes(len), end + 36);
            end = start + u64::from(len);
            if end <= size {
                self.places.insert(hash, (index, start, len));
            }
            file.seek_relative(len.into())?;
        }
    }
}

pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_ours = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()));
    Ok(entries(folder)?.into_iter().filter(is_ours).collect())
}
