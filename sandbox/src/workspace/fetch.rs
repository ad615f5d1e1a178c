//! Reads the guest's tree, which may be hostile, and keeps the files that differ from the baseline.
//!
//! Their contents go into one file that has no name, so nothing that the guest names is created here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::tree::{self, Entry, Item, MAX_CHUNK, MAX_DEPTH};
use cinderbox_protocol::{Failure, Request, frame};
use rustix::net::SendFlags;

use super::baseline::{Baseline, Hasher, Kind, Version};
use super::rules::{Reach, Rules};
use super::{Allowance, GUEST_PATH, TIMEOUTS, Workspace, git, join};
use crate::agent::{Transport, copy};
use crate::base::{Context, Error, ErrorKind, Result, to_bytes};

/// The whole tree, with its ignored files and each of its hard links, may be this many times the size of the disk.
const DISKS: u64 = 4;
/// No frame is free, so the limit also ends an endless stream.
const FRAME_COST: u64 = 128;
/// After this much of an ignored file or folder, the agent is asked to leave out the rest.
const WORTH_DECLINING: u64 = 64 << 10;
/// Each costs a command in the guest.
const MAX_REPOSITORIES: usize = 1024;
const MAX_NAME: usize = 255;
const MAX_TARGET: usize = 4095;

/// How the guest's copy differs from the baseline.
pub struct Fetched {
    /// `None` for a file that is gone.
    pub files: BTreeMap<Vec<u8>, Option<Blob>>,
    /// All that the guest has, changed or not.
    pub present: BTreeSet<Vec<u8>>,
    /// The folders that have a `.git` in the guest.
    pub repositories: BTreeSet<Vec<u8>>,
    pub uses_sha256: bool,
    spool: File,
}

/// A file's contents or a symlink's target, in the spool.
#[derive(Clone, Copy)]
pub struct Blob {
    pub version: Version,
    pub mode: u32,
    pub len: u64,
    offset: u64,
}

impl Fetched {
    pub fn read(&self, blob: &Blob) -> impl Read {
        Spooled(&self.spool, blob.offset).take(blob.len)
    }

    pub fn has_all_repositories(&self) -> Result<()> {
        if self.repositories.len() <= MAX_REPOSITORIES {
            return Ok(());
        }
        let message = format!("the workspace has more than {MAX_REPOSITORIES} repositories");
        Err(Error::new(ErrorKind::Limit, message, "list some of them in .cinderboxignore"))
    }

    pub fn lfs_pointer(&self, blob: &Blob) -> Option<[u8; 32]> {
        git::lfs_pointer(self.read(blob), blob.len)
    }
}

struct Spooled<'a>(&'a File, u64);

impl Read for Spooled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|len| self.1 += *len as u64)
    }
}

impl Workspace {
    pub fn fetch(&self, transport: Arc<dyn Transport>, baseline: &Baseline) -> Result<Fetched> {
        let mut connection = copy::begin(&transport, Request::CopyOut { source: to_bytes(GUEST_PATH) })?;
        let socket = Arc::clone(&connection.socket().socket);
        // The agent may cut the entry with this number short. It is told only if that takes no waiting.
        let decline = |number| {
            let mut message = Vec::new();
            frame::encode(&Item::Unwanted(number), &mut message);
            let _ = rustix::net::send(&socket, &message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        };
        let time = transport.timeout().saturating_mul(TIMEOUTS);
        self.read_tree(&mut connection, &decline, &|symptom| transport.explain(&symptom), baseline, time)
    }

    pub(super) fn read_tree(
        &self,
        input: &mut dyn Read,
        decline: &dyn Fn(u64),
        explain: &dyn Fn(io::Error) -> Error,
        baseline: &Baseline,
        time: Duration,
    ) -> Result<Fetched> {
        let (rules, spool) = (Rules::new(self)?, self.store.scratch_file()?);
        let uses_sha256 = rules.repository.as_ref().is_some_and(|repository| repository.uses_sha256());
        let mut reader = Reader {
            input,
            decline,
            begun: 0,
            explain,
            payload: Vec::new(),
            deadline: Instant::now().checked_add(time),
            stream_left: self.room.saturating_mul(DISKS),
            allowance: Allowance::new(self.room),
            rules,
            baseline,
            files_seen: BTreeSet::new(),
            fetched: Fetched {
                files: BTreeMap::new(),
                present: BTreeSet::new(),
                repositories: BTreeSet::new(),
                uses_sha256,
                spool,
            },
            spooled: 0,
        };
        let Some(Item::Folder(_)) = reader.frame()? else {
            return Err(Error::invalid(format!("in the sandbox, {GUEST_PATH} is no longer a folder"), "put it back"));
        };
        reader.entries(b"")?;
        let gone = baseline.0.keys().filter(|path| !reader.files_seen.contains(path.as_slice()));
        reader.fetched.files.extend(gone.map(|path| (path.clone(), None)));
        Ok(reader.fetched)
    }
}

struct Reader<'a> {
    input: &'a mut dyn Read,
    decline: &'a dyn Fn(u64),
    /// How many files, folders and symlinks have begun.
    begun: u64,
    explain: &'a dyn Fn(io::Error) -> Error,
    payload: Vec<u8>,
    deadline: Option<Instant>,
    stream_left: u64,
    allowance: Allowance,
    rules: Rules,
    baseline: &'a Baseline,
    /// Those of the baseline.
    files_seen: BTreeSet<&'a [u8]>,
    fetched: Fetched,
    spooled: u64,
}

impl Reader<'_> {
    fn entries(&mut self, at: &[u8]) -> Result<()> {
        loop {
            let (entry, target, is_folder) = match self.frame()? {
                Some(Item::End) => return Ok(()),
                Some(Item::Skipped(_)) => continue,
                Some(Item::File(entry)) => (entry, None, false),
                Some(Item::Symlink(entry, target)) => (entry, Some(target), false),
                Some(Item::Folder(entry)) => (entry, None, true),
                _ => return Err(self.malformed("contents outside a file")),
            };
            if !tree::is_name(&entry.name) || entry.name.len() > MAX_NAME {
                return Err(self.malformed("a name that no file can have"));
            }
            let path = join(at, &entry.name);
            if *entry.name == b".git" && self.fetched.repositories.len() <= MAX_REPOSITORIES {
                self.fetched.repositories.insert(at.into());
            }
            // What went in comes back, even if it has been ignored since.
            let went_in =
                if is_folder { self.baseline.has_files_in(&path) } else { self.baseline.0.contains_key(&path) };
            let reach = self.rules.judge(&path, is_folder);
            if reach == Reach::Nothing && !went_in {
                if target.is_none() {
                    self.discard()?;
                }
                continue;
            }
            self.allowance.entry(&path)?;
            if !self.fetched.present.insert(path.clone()) {
                return Err(self.malformed("one name twice"));
            }
            if is_folder {
                self.rules.enter(&path, reach)?;
                self.entries(&path)?;
                self.rules.leave();
            } else {
                self.file(path, &entry, target.as_ref().map(|target| target.as_slice()))?;
            }
        }
    }

    fn file(&mut self, path: Vec<u8>, entry: &Entry, target: Option<&[u8]>) -> Result<()> {
        let (offset, mut hasher) = (self.spooled, Hasher::new());
        if let Some(target) = target {
            if !(1..=MAX_TARGET).contains(&target.len()) || target.contains(&0) {
                return Err(self.malformed("a target that no symlink can have"));
            }
            self.allowance.contents(&path, target.len() as u64)?;
            self.payload = target.into();
            self.spool(&mut hasher)?;
        } else {
            self.contents(&path, &mut hasher)?;
        }
        let version = hasher.finish(if target.is_some() { Kind::Symlink } else { Kind::of_file(entry.mode) });
        let before = self.baseline.0.get_key_value(&path);
        self.files_seen.extend(before.map(|(path, _)| path.as_slice()));
        let blob = Blob { version, mode: entry.mode & 0o777, offset, len: self.spooled - offset };
        // A checkout without Git LFS leaves a pointer to the very file that was there.
        let is_same = |before: &Version| *before == version || self.fetched.lfs_pointer(&blob) == Some(before.hash);
        if before.is_some_and(|(_, before)| is_same(before)) {
            self.spooled = offset;
        } else {
            self.fetched.files.insert(path, Some(blob));
        }
        Ok(())
    }

    fn contents(&mut self, path: &[u8], hasher: &mut Hasher) -> Result<()> {
        loop {
            match self.frame()? {
                None => {
                    self.allowance.contents(path, self.payload.len() as u64)?;
                    self.spool(hasher)?;
                }
                Some(Item::Hole(mut left)) => {
                    self.allowance.contents(path, left)?;
                    while left > 0 {
                        self.payload.clear();
                        self.payload.resize(usize::try_from(left).unwrap_or(MAX_CHUNK).min(MAX_CHUNK), 0);
                        left -= self.payload.len() as u64;
                        self.spool(hasher)?;
                    }
                }
                Some(Item::End) => return Ok(()),
                Some(_) => return Err(self.malformed("an entry inside a file")),
            }
        }
    }

    fn spool(&mut self, hasher: &mut Hasher) -> Result<()> {
        hasher.update(&self.payload);
        self.fetched.spool.write_all_at(&self.payload, self.spooled).to("store the workspace's changes")?;
        self.spooled += self.payload.len() as u64;
        Ok(())
    }

    /// Reads past the file or folder that has just begun.
    fn discard(&mut self) -> Result<()> {
        let (mut depth, mut number, far) = (1, Some(self.begun), self.stream_left.saturating_sub(WORTH_DECLINING));
        while depth > 0 {
            if let Some(number) = number.take_if(|_| self.stream_left < far) {
                (self.decline)(number);
            }
            match self.frame()? {
                Some(Item::File(_) | Item::Folder(_)) if depth > MAX_DEPTH => {
                    return Err(self.malformed("too deep a tree"));
                }
                Some(Item::File(_) | Item::Folder(_)) => depth += 1,
                Some(Item::End) => depth -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    /// `None` stands for contents, which are in `payload`.
    fn frame(&mut self) -> Result<Option<Item>> {
        let kind = frame::read(&mut self.input, MAX_CHUNK, &mut self.payload).map_err(self.explain)?;
        let excess = |what| {
            let message = format!("the sandbox's {GUEST_PATH} is too {what} to read");
            Error::new(ErrorKind::Limit, message, "remove build output and other large folders from it first")
        };
        let cost = FRAME_COST + self.payload.len() as u64;
        self.stream_left = self.stream_left.checked_sub(cost).ok_or_else(|| excess("large"))?;
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(excess("slow"));
        }
        match kind {
            frame::Kind::Contents => Ok(None),
            frame::Kind::Message => match frame::decode(&self.payload).map_err(self.explain)? {
                Item::Failed(message) => Err(copy::in_the_sandbox(Failure::Other, &message)),
                item => {
                    self.begun += u64::from(matches!(item, Item::File(_) | Item::Folder(_) | Item::Symlink(..)));
                    Ok(Some(item))
                }
            },
            _ => Err(self.malformed("a process's stream")),
        }
    }

    fn malformed(&self, what: &str) -> Error {
        (self.explain)(io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}")))
    }
}
