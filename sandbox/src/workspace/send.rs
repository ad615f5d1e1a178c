//! Copies the host's folder into the guest as one tree, and hashes the very bytes that it sends.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use cinderbox_protocol::tree::{Entry, Item, MAX_CHUNK};
use cinderbox_protocol::{Request, frame};
use rustix::fs::{FileType, Stat};

use super::baseline::{Baseline, Hasher, Kind, Version};
use super::folder::{Folder, Node};
use super::rules::{Reach, Rules};
use super::{Allowance, GUEST_PATH, Workspace, failure, git, join};
use crate::agent::{Transport, copy};
use crate::base::{Error, Result, to_bytes};

const GIT: &[u8] = b".git";

impl Workspace {
    /// Replaces the guest's copy, which then belongs to `owner`.
    pub(super) fn send(&self, transport: Arc<dyn Transport>, owner: Option<&str>) -> Result<Baseline> {
        let request = Request::CopyOver { destination: to_bytes(GUEST_PATH), owner: owner.map(String::from) };
        let mut connection = copy::begin(&transport, request)?;
        let sent = self.write_tree(&mut connection, &|symptom| transport.explain(&symptom));
        if sent.is_ok() || connection.has_spoken() {
            copy::confirm(&mut connection).map_err(|error| match error.summary().contains("no space left") {
                true => error.with_remedy("list large files in .cinderboxignore, or give a larger --disk"),
                false => error,
            })?;
        }
        sent
    }

    pub(super) fn write_tree(&self, output: &mut dyn Write, explain: &dyn Fn(io::Error) -> Error) -> Result<Baseline> {
        let mut sender = Sender {
            output: BufWriter::with_capacity(4 * MAX_CHUNK, output),
            explain,
            chunk: Vec::with_capacity(MAX_CHUNK),
            rules: Rules::new(self)?,
            allowance: Allowance::new(self.room),
            baseline: Baseline::default(),
        };
        let sent = sender.root(&Folder::open(&self.root)?);
        // Dropped whole, the buffer would wait once more for a connection that has failed.
        drop(sender.output.into_parts());
        sent.map(|()| sender.baseline)
    }
}

struct Sender<'a> {
    output: BufWriter<&'a mut dyn Write>,
    explain: &'a dyn Fn(io::Error) -> Error,
    chunk: Vec<u8>,
    rules: Rules,
    allowance: Allowance,
    baseline: Baseline,
}

impl Sender<'_> {
    fn root(&mut self, root: &Folder) -> Result<()> {
        let stat = rustix::fs::fstat(&root.0).map_err(unreadable(b"."))?;
        self.item(&Item::Folder(describe(b"", &stat)))?;
        self.entries(root, b"")?;
        if let Some(stat) = root.stat(GIT).map_err(unreadable(GIT))?.filter(|_| self.rules.shares_history()) {
            self.history(root, stat)?;
        }
        self.item(&Item::End)?;
        self.output.flush().map_err(self.explain)
    }

    /// Sends `.git`, unless it only points elsewhere.
    fn history(&mut self, root: &Folder, stat: Stat) -> Result<()> {
        let (_, Node::Folder(folder)) = root.node(GIT, stat).map_err(unreadable(GIT))? else { return Ok(()) };
        let config = self.rules.repository.as_ref().map(git::Repository::plain_config).unwrap_or_default();
        self.item(&Item::Folder(describe(GIT, &stat)))?;
        self.entries(&folder, GIT)?;
        self.file(b".git/config", Entry { mode: 0o644, ..describe(b"config", &stat) }, config.as_bytes())?;
        self.item(&Item::End)
    }

    fn entries(&mut self, folder: &Folder, at: &[u8]) -> Result<()> {
        for name in folder.names().map_err(unreadable(at))? {
            let path = join(at, &name);
            let Some(stat) = folder.stat(&name).map_err(unreadable(&path))? else { continue };
            let in_git = path.strip_prefix(b".git/");
            let reach = match in_git {
                Some(inner) if git::is_shared(inner) => Reach::All,
                Some(_) => Reach::Nothing,
                None => self.rules.judge(&path, FileType::from_raw_mode(stat.st_mode).is_dir()),
            };
            if reach == Reach::Nothing {
                continue;
            }
            self.allowance.entry(&path)?;
            let (stat, node) = match folder.node(&name, stat) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                other => other.map_err(unreadable(&path))?,
            };
            let entry = describe(&name, &stat);
            let version = match node {
                Node::Special => continue,
                Node::Folder(inner) => {
                    self.item(&Item::Folder(entry))?;
                    self.rules.enter(&path, reach)?;
                    self.entries(&inner, &path)?;
                    self.rules.leave();
                    self.item(&Item::End)?;
                    continue;
                }
                Node::Symlink(target) => {
                    let version = Version::of_symlink(&target);
                    self.item(&Item::Symlink(entry, target.into())).map(|()| version)?
                }
                Node::File(file) => {
                    // A file that grows is cut at the size that it had.
                    let len = stat.st_size.unsigned_abs();
                    self.allowance.contents(&path, len)?;
                    self.file(&path, entry, file.take(len))?
                }
            };
            if in_git.is_none() {
                self.baseline.0.insert(path, version);
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &[u8], entry: Entry, mut contents: impl Read) -> Result<Version> {
        let (kind, mut hasher) = (Kind::of_file(entry.mode), Hasher::new());
        self.item(&Item::File(entry))?;
        loop {
            self.chunk.clear();
            let len = contents.by_ref().take(MAX_CHUNK as u64).read_to_end(&mut self.chunk);
            if len.map_err(unreadable(path))? == 0 {
                return self.item(&Item::End).map(|()| hasher.finish(kind));
            }
            hasher.update(&self.chunk);
            let header = frame::header(frame::Kind::Contents, self.chunk.len());
            self.output.write_all(&header).and_then(|()| self.output.write_all(&self.chunk)).map_err(self.explain)?;
        }
    }

    fn item(&mut self, item: &Item) -> Result<()> {
        frame::write_message(&mut self.output, item).map_err(self.explain)
    }
}

fn describe(name: &[u8], stat: &Stat) -> Entry {
    Entry { mode: stat.st_mode & 0o777, ..Entry::new(name, stat) }
}

fn unreadable<E: Into<io::Error>>(path: &[u8]) -> impl FnOnce(E) -> Error {
    move |error| failure("read", path)(error).with_remedy("make it readable, or list it in .cinderboxignore")
}
