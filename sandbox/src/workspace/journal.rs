//! The writes of an apply that is under way. If it is killed, they tell its own writes from the user's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cinderbox_protocol::tree::TemporaryName;
use minicbor::bytes::ByteVec;
use minicbor::{Decode, Decoder, Encode};
use rustix::fs::AtFlags;

use super::baseline::{Baseline, Version};
use super::folder::{Folder, Found};
use super::split;
use crate::base::{Context, Result};
use crate::store::ignore_missing;

const FILE: &str = "workspace-journal";

/// It is recorded before its write, and after all earlier writes are done.
#[derive(Encode, Decode)]
struct Intent {
    #[n(0)]
    path: ByteVec,
    /// What the host's file becomes. `None` removes it.
    #[n(1)]
    written: Option<Version>,
    /// The guest's file, which differs from that after a merge.
    #[n(2)]
    base: Option<Version>,
}

pub struct Journal {
    path: PathBuf,
    file: File,
}

impl Journal {
    pub fn begin(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        Ok(Self { file: File::create(&path).on("create", &path)?, path })
    }

    pub fn intend(&mut self, path: &[u8], written: Option<Version>, base: Option<Version>) -> Result<()> {
        let intent = Intent { path: path.to_vec().into(), written, base };
        self.file.write_all(&minicbor::to_vec(intent).expect("a Vec accepts every write")).on("write", &self.path)
    }

    /// Call it once the baseline has all of it.
    pub fn remove(folder: &Path) -> Result<()> {
        ignore_missing(fs::remove_file(folder.join(FILE))).on("remove", &folder.join(FILE))
    }

    pub fn exists(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    /// Notes in `baseline` what a killed apply has written to `root`.
    pub fn replay(folder: &Path, root: &Path, baseline: &mut Baseline) -> Result<()> {
        let bytes = fs::read(folder.join(FILE)).on("read", &folder.join(FILE))?;
        let mut decoder = Decoder::new(&bytes);
        let mut intents: Vec<Intent> = std::iter::from_fn(|| decoder.decode().ok()).collect();
        let host = Folder::open(root)?;
        host.lock();
        if let Some(last) = intents.last() {
            let _ = remove_drafts(&host, &last.path);
        }
        // Only the file itself can tell whether the last write happened.
        intents.pop_if(|last| version_at(&host, &last.path) != last.written);
        intents.iter().for_each(|intent| baseline.note(&intent.path, intent.base));
        Ok(())
    }
}

/// A file has a temporary name for a moment, beside its own.
fn remove_drafts(host: &Folder, path: &[u8]) -> io::Result<()> {
    let parent = host.descend(split(path).0, false)?;
    for name in parent.names()?.iter().filter(|name| TemporaryName::is_one(name)) {
        rustix::fs::unlinkat(&parent.0, name.as_slice(), AtFlags::empty())?;
    }
    Ok(())
}

fn version_at(folder: &Folder, path: &[u8]) -> Option<Version> {
    let Found::Node(stat, node) = folder.find(path).ok()? else { return None };
    let (kind, contents) = node.contents(&stat)?;
    Version::of(kind, contents).ok()
}
