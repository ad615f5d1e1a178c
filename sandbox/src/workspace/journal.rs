//! The writes of an apply that is under way. If it is killed, they tell its own writes from the user's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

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
pub struct Intent {
    #[n(0)]
    pub path: ByteVec,
    /// The host's file so far.
    #[n(1)]
    pub old: Option<Version>,
    /// What it becomes. `None` removes it.
    #[n(2)]
    pub written: Option<Version>,
    /// The guest's file, which differs from that after a merge.
    #[n(3)]
    pub base: Option<Version>,
    /// It is recorded again with this, once all is done but renaming the draft.
    #[n(4)]
    pub is_ready: bool,
}

pub struct Journal {
    file: File,
}

impl Journal {
    pub fn begin(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        Ok(Self { file: File::create(&path).on("create", &path)? })
    }

    pub fn record(&mut self, intent: &Intent) -> io::Result<()> {
        self.file.write_all(&minicbor::to_vec(intent).expect("a Vec accepts every write"))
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
        if let Some(last) = intents.pop() {
            let (had_draft, found) = (remove_drafts(&host, &last.path).unwrap_or(true), version_at(&host, &last.path));
            // The user may have edited the file since.
            let has_happened = found == last.written || last.is_ready && !had_draft && found != last.old;
            intents.retain(|intent| intent.path != last.path);
            intents.extend(has_happened.then_some(last));
        }
        intents.iter().for_each(|intent| baseline.note(&intent.path, intent.base));
        Ok(())
    }
}

/// A file has a temporary name for a moment, beside its own. Returns whether there was one.
fn remove_drafts(host: &Folder, path: &[u8]) -> io::Result<bool> {
    let parent = host.descend(split(path).0, false)?;
    let drafts: Vec<_> = parent.names()?.into_iter().filter(|name| TemporaryName::is_one(name)).collect();
    for name in &drafts {
        rustix::fs::unlinkat(&parent.0, name.as_slice(), AtFlags::empty())?;
    }
    Ok(!drafts.is_empty())
}

fn version_at(folder: &Folder, path: &[u8]) -> Option<Version> {
    let Found::Node(stat, node) = folder.find(path).ok()? else { return None };
    let (kind, contents) = node.contents(&stat)?;
    Version::of(kind, contents).ok()
}

#[cfg(test)]
mod tests {
    use super::super::baseline::Kind;
    use super::*;

    #[test]
    fn the_last_write_counts_if_it_happened_whatever_the_user_did_since() {
        let version = |text: &str| Version::of(Kind::File, text.as_bytes()).ok();
        for (is_ready, has_draft, found, counts) in [
            (false, true, "old", false),
            (false, false, "edited", false),
            (true, true, "edited", false),
            (true, false, "old", false),
            (true, false, "new", true),
            (true, false, "edited", true),
        ] {
            let [folder, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
            let mut journal = Journal::begin(folder.path()).unwrap();
            let (old, written) = (version("old"), version("new"));
            for is_ready in [false, is_ready] {
                journal.record(&Intent { path: b"a".to_vec().into(), old, written, base: written, is_ready }).unwrap();
            }
            fs::write(root.path().join("a"), found).unwrap();
            if has_draft {
                fs::write(root.path().join(".cinderbox-0123456789abcdef"), "new").unwrap();
            }
            let mut baseline = Baseline::default();
            Journal::replay(folder.path(), root.path(), &mut baseline).unwrap();
            assert_eq!(baseline.0.len(), usize::from(counts), "{is_ready} {has_draft} {found}");
            assert_eq!(fs::read_dir(&root).unwrap().count(), 1);
        }
    }
}
