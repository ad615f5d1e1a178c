//! Holds the copy that a snapshot has against the host's folder, before an update.

use std::collections::BTreeMap;

use cinderbox_protocol::tree::Entry;
use rustix::fs::FileType;

use super::baseline::Version;
use super::folder::Folder;
use super::rules::{Reach, Rules};
use super::stream::{Begun, Form, Stream};
use super::{Workspace, failure, split};
use crate::base::Result;

/// Each costs every later path a comparison.
const MAX_SELF_IGNORED: usize = 1024;

#[derive(Default)]
pub struct Survey {
    /// The files and symlinks that the host has too, changed or not.
    pub files: BTreeMap<Vec<u8>, GuestFile>,
    /// What the host lacks, or has as another type, and every `.git`. None lies in another.
    pub stale: Vec<Vec<u8>>,
    /// What is ignored, and stays as it is.
    pub kept: Vec<Vec<u8>>,
    /// The folders among those that only their own `.gitignore` ignores.
    pub self_ignored: Vec<Vec<u8>>,
}

pub struct GuestFile {
    pub version: Version,
    pub len: u64,
    pub entry: Entry,
}

/// Says whether a folder of the guest's ignores all that it holds.
type IgnoresItself<'a> = &'a dyn Fn(&[u8]) -> Result<bool>;

impl Workspace {
    pub(super) fn survey(&self, mut stream: Stream<'_>, ignores_itself: IgnoresItself<'_>) -> Result<Survey> {
        stream.enter_top()?;
        let mut surveyor = Surveyor { stream, rules: Rules::new(self)?, ignores_itself, survey: Survey::default() };
        surveyor.entries(Some(&Folder::open(&self.root)?), b"")?;
        Ok(surveyor.survey)
    }
}

struct Surveyor<'a, 'b> {
    stream: Stream<'a>,
    rules: Rules,
    ignores_itself: IgnoresItself<'b>,
    survey: Survey,
}

/// What the host will send at a path.
enum Coming {
    Nothing,
    File,
    Folder(Folder),
}

impl Surveyor<'_, '_> {
    /// `host` is the host's folder `at`, if that will be sent.
    fn entries(&mut self, host: Option<&Folder>, at: &[u8]) -> Result<()> {
        while let Some(Begun { path, form }) = self.stream.next_in(at)? {
            self.stream.allowance.entry(&path)?;
            let reach = self.rules.judge(&path, matches!(form, Form::Folder));
            let is_kept = match (self.coming(host, &path)?, &form) {
                (Coming::File, Form::File(entry, target)) => {
                    let mut len = 0;
                    let version = self.stream.contents(&path, entry, target.as_ref(), &mut |piece| {
                        len += piece.len() as u64;
                        Ok(())
                    })?;
                    self.survey.files.insert(path, GuestFile { version, len, entry: entry.clone() });
                    continue;
                }
                (Coming::Folder(inner), Form::Folder) => {
                    self.folder(Some(&inner), &path, reach)?;
                    continue;
                }
                (Coming::File | Coming::Folder(_), _) => false,
                _ if split(&path).1 == b".git" => false,
                _ if reach == Reach::Nothing => true,
                (Coming::Nothing, Form::Special) => true,
                (Coming::Nothing, Form::File(..)) => false,
                _ if self.survey.self_ignored.len() < MAX_SELF_IGNORED && (self.ignores_itself)(&path)? => {
                    self.survey.self_ignored.push(path.clone());
                    true
                }
                (Coming::Nothing, Form::Folder) => {
                    self.vanished_folder(path, reach)?;
                    continue;
                }
            };
            self.stream.discard(&form)?;
            if is_kept { &mut self.survey.kept } else { &mut self.survey.stale }.push(path);
        }
        Ok(())
    }

    fn folder(&mut self, host: Option<&Folder>, path: &[u8], reach: Reach) -> Result<()> {
        self.rules.enter(path, reach)?;
        self.entries(host, path)?;
        self.rules.leave();
        Ok(())
    }

    /// As with git, it stays if something in it is ignored.
    fn vanished_folder(&mut self, path: Vec<u8>, reach: Reach) -> Result<()> {
        let (stale, kept) = (self.survey.stale.len(), self.survey.kept.len());
        self.folder(None, &path, reach)?;
        if self.survey.kept.len() == kept {
            self.survey.stale.truncate(stale);
            self.survey.stale.push(path);
        }
        Ok(())
    }

    fn coming(&mut self, host: Option<&Folder>, path: &[u8]) -> Result<Coming> {
        let (Some(host), name) = (host, split(path).1) else { return Ok(Coming::Nothing) };
        let Some(stat) = host.stat(name).map_err(failure("read", path))? else { return Ok(Coming::Nothing) };
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            kind if self.rules.judge(path, kind.is_dir()) == Reach::Nothing => Coming::Nothing,
            FileType::Directory => Coming::Folder(host.descend(name, false).map_err(failure("read", path))?),
            FileType::RegularFile | FileType::Symlink => Coming::File,
            _ => Coming::Nothing,
        })
    }
}
