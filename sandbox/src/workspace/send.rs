//! Copies the host's folder into the guest as one tree, and hashes the very bytes that it sends.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use cinderbox_protocol::tree::{Entry, Item, MAX_CHUNK, Time};
use cinderbox_protocol::{Request, frame};
use rustix::fs::{FileType, Stat};

use super::baseline::{Baseline, Hasher, Kind, Version};
use super::bases::BaseWriter;
use super::folder::{Folder, Node};
use super::git::{Export, GitEnvironment, Repository, Selection};
use super::patch::MAX_TEXT;
use super::rules::{History, Reach, Rules};
use super::survey::GuestFile;
use super::{Allowance, GUEST_PATH, Workspace, as_path, failure, join, show, split};
use crate::agent::{Transport, copy};
use crate::base::{Context, Error, Result, now, to_bytes};

const GIT: &[u8] = b".git";

/// What the guest had before an update.
#[derive(Clone, Copy)]
pub struct Earlier<'a> {
    pub files: &'a BTreeMap<Vec<u8>, GuestFile>,
    /// They stay where they are, so only those that differ are sent.
    pub stays: bool,
}

impl Workspace {
    /// Replaces the guest's copy, unless that is to stay. What is sent belongs to `owner`. `bases` gets the text files.
    pub(super) fn send(
        &self,
        transport: Arc<dyn Transport>,
        owner: Option<&str>,
        git: &GitEnvironment,
        bases: Option<BaseWriter>,
        earlier: Option<Earlier<'_>>,
    ) -> Result<Sent> {
        let (destination, owner) = (to_bytes(GUEST_PATH), owner.map(String::from));
        let request = match earlier {
            Some(Earlier { stays: true, .. }) => Request::CopyIn { destination, name: None, owner },
            _ => Request::CopyOver { destination, owner },
        };
        let mut connection = copy::begin(&transport, request)?;
        let sent = self.write_tree(&mut connection, &|symptom| transport.explain(&symptom), git, bases, earlier);
        if sent.is_ok() || connection.has_spoken() {
            copy::confirm(&mut connection).map_err(|error| match error.summary().contains("no space left") {
                true => error.with_remedy("list large files in .cinderboxignore, or give a larger --disk"),
                false => error,
            })?;
        }
        sent
    }

    pub(super) fn write_tree(
        &self,
        output: &mut dyn Write,
        explain: &dyn Fn(io::Error) -> Error,
        git: &GitEnvironment,
        bases: Option<BaseWriter>,
        earlier: Option<Earlier<'_>>,
    ) -> Result<Sent> {
        let mut sender = Sender {
            workspace: self,
            git,
            output: BufWriter::with_capacity(4 * MAX_CHUNK, output),
            explain,
            chunk: Vec::with_capacity(MAX_CHUNK),
            rules: Rules::new(self)?,
            allowance: Allowance::new(self.room),
            history_bytes: 0,
            bases,
            earlier,
            sent: Sent::default(),
        };
        let outcome = sender.root(&Folder::open(&self.root)?);
        // Dropped whole, the buffer would wait once more for a connection that has failed.
        drop(sender.output.into_parts());
        outcome?;
        sender.bases.map_or(Ok(()), BaseWriter::finish).map(|()| sender.sent)
    }
}

#[derive(Default)]
pub struct Sent {
    pub baseline: Baseline,
    /// What the user should know, each as one line that is safe to print.
    pub warnings: Vec<String>,
}

struct Sender<'a> {
    workspace: &'a Workspace,
    git: &'a GitEnvironment,
    output: BufWriter<&'a mut dyn Write>,
    explain: &'a dyn Fn(io::Error) -> Error,
    chunk: Vec<u8>,
    rules: Rules,
    allowance: Allowance,
    /// How much of that the repositories have taken.
    history_bytes: u64,
    bases: Option<BaseWriter>,
    earlier: Option<Earlier<'a>>,
    sent: Sent,
}

impl Sender<'_> {
    fn root(&mut self, root: &Folder) -> Result<()> {
        let stat = rustix::fs::fstat(&root.0).map_err(unreadable(b"."))?;
        self.item(&Item::Folder(describe(b"", &stat)))?;
        self.entries(root, b"", &stat)?;
        self.item(&Item::End)?;
        self.output.flush().map_err(self.explain)
    }

    /// Sends what is in `folder`, and then its repository if it has one.
    fn entries(&mut self, folder: &Folder, at: &[u8], about: &Stat) -> Result<()> {
        let names = folder.names().map_err(unreadable(at))?;
        for name in &names {
            let path = join(at, name);
            let Some(stat) = folder.stat(name).map_err(unreadable(&path))? else { continue };
            let reach = self.rules.judge(&path, FileType::from_raw_mode(stat.st_mode).is_dir());
            if reach == Reach::Nothing {
                continue;
            }
            let (stat, node) = self.open(folder, name, stat, &path)?;
            let entry = describe(name, &stat);
            let version = match node {
                Node::Special => continue,
                Node::Folder(inner) => {
                    self.item(&Item::Folder(entry))?;
                    self.rules.enter(&path, reach)?;
                    self.entries(&inner, &path, &stat)?;
                    self.rules.leave();
                    self.item(&Item::End)?;
                    continue;
                }
                Node::Symlink(target) => {
                    let version = Version::of_symlink(&target);
                    if let Some(entry) = self.to_send(&path, entry, Some(version)) {
                        self.item(&Item::Symlink(entry, target.into()))?;
                    }
                    version
                }
                Node::File(file) => self.working_file(&path, entry, file, stat.st_size.unsigned_abs())?,
            };
            self.sent.baseline.0.insert(path, version);
        }
        match self.export(at, names.iter().any(|name| name == GIT)) {
            Ok(export) => export.map_or(Ok(()), |export| self.repository(export, &join(at, GIT), about)),
            Err(reason) => {
                let place = if at.is_empty() { "the sandbox".into() } else { format!("the sandbox's {}", show(at)) };
                self.sent.warnings.push(format!("git will not work in {place}: {reason}"));
                Ok(())
            }
        }
    }

    /// A file that grows is cut at the `len` that it had.
    fn working_file(&mut self, path: &[u8], entry: Entry, mut file: File, len: u64) -> Result<Version> {
        let (mut version, mut text) = (None, Vec::new());
        if self.earlier.and_then(|earlier| earlier.files.get(path)).is_some_and(|old| old.len == len) {
            let mut contents = (&file).take(len);
            if self.bases.is_some() {
                contents.by_ref().take(MAX_TEXT + 1).read_to_end(&mut text).map_err(unreadable(path))?;
            }
            version = Some(
                Version::of(Kind::of_file(entry.mode), text.as_slice().chain(contents)).map_err(unreadable(path))?,
            );
            file.rewind().map_err(unreadable(path))?;
        }
        match (self.to_send(path, entry.clone(), version), version) {
            (None, Some(version)) => self.bases.as_mut().map_or(Ok(()), |it| it.add(version, &text)).map(|()| version),
            (dated, _) => self.file(path, dated.unwrap_or(entry), file.take(len), true),
        }
    }

    /// `entry` with the times that it is to have, unless the guest has that very file. `version` is the host's, if the
    /// guest's could be the same.
    fn to_send(&self, path: &[u8], entry: Entry, version: Option<Version>) -> Option<Entry> {
        let Some(earlier) = self.earlier else { return Some(entry) };
        let same = earlier.files.get(path).zip(version).filter(|(old, new)| old.version.hash == new.hash);
        match same {
            Some((old, new)) if earlier.stays && old.version == new && old.entry.mode == entry.mode => None,
            Some((old, _)) => Some(Entry { accessed: old.entry.accessed, modified: old.entry.modified, ..entry }),
            // With the host's time, it could seem older than what was built from the snapshot's file.
            None => {
                let now = now();
                Some(Entry {
                    modified: Time { seconds: now.as_secs().cast_signed(), nanoseconds: now.subsec_nanos() },
                    ..entry
                })
            }
        }
    }

    /// Counts an entry and opens it. One that has just vanished is special, so that it is skipped.
    fn open(&mut self, folder: &Folder, name: &[u8], stat: Stat, path: &[u8]) -> Result<(Stat, Node)> {
        self.allowance.entry(path)?;
        let (stat, node) = match folder.node(name, stat) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => (stat, Node::Special),
            other => other.map_err(unreadable(path))?,
        };
        if matches!(node, Node::File(_)) {
            self.allowance.contents(path, stat.st_size.unsigned_abs())?;
        }
        Ok((stat, node))
    }

    /// What the folder `at` gets as its `.git`. The error is why it gets none, although it should.
    fn export(&self, at: &[u8], has_git: bool) -> std::result::Result<Option<Export>, String> {
        let Workspace { store, root, room, .. } = self.workspace;
        let folder = root.join(as_path(at));
        let repository = match self.rules.history(at) {
            History::Of(repository) => repository,
            History::None if has_git && Repository::at(&folder).is_none() => {
                return Err("its .git leads nowhere".into());
            }
            History::None => return Ok(None),
            History::WouldReveal(path) => {
                let remedy = "add !.git to .cinderboxignore to send it all the same, or .git to end this warning";
                return Err(format!("its history would reveal {}, which is kept out; {remedy}", show(path)));
            }
        };
        if !repository.belongs_to_checkout() {
            let named = show(repository.common.as_os_str().as_bytes());
            return Err(format!(
                "its .git names {named}, which does not point back to it; if both are yours, run `git worktree repair`, or set core.worktree there"
            ));
        }
        // The top one goes last. Those inside must leave room for it, and for the files that follow them.
        let left = room.saturating_sub(self.allowance.bytes);
        let room = if at.is_empty() { left } else { left.min((room / 3).saturating_sub(self.history_bytes)) };
        Export::new(store, self.git, repository, &folder, root, room).map_err(|error| error.summary())
    }

    fn repository(&mut self, export: Export, at: &[u8], about: &Stat) -> Result<()> {
        let entry = |name: &[u8], mode| Entry { mode, ..describe(name, about) };
        self.item(&Item::Folder(entry(GIT, 0o755)))?;
        let before = self.allowance.bytes;
        for (source, selection) in &export.folders {
            let folder = File::open(source).on("open", source)?;
            self.selected(&Folder(folder.into()), b"", selection, at)?;
        }
        self.history_bytes += self.allowance.bytes - before;
        // git knows a repository by these two, even if they are empty.
        for name in ["objects", "refs"] {
            self.item(&Item::Folder(entry(name.as_bytes(), 0o755)))?;
            self.item(&Item::End)?;
        }
        for (path, contents) in &export.files {
            let (folder, name) = split(path.as_bytes());
            if !folder.is_empty() {
                self.item(&Item::Folder(entry(folder, 0o755)))?;
            }
            self.file(at, entry(name, 0o644), contents.as_slice(), false)?;
            if !folder.is_empty() {
                self.item(&Item::End)?;
            }
        }
        self.sent.warnings.extend(export.notices);
        self.item(&Item::End)
    }

    /// Sends the `selection` of a repository's folder, of which `folder` is the part `within`, to the `.git` `at`.
    fn selected(&mut self, folder: &Folder, within: &[u8], selection: &Selection, at: &[u8]) -> Result<()> {
        for name in folder.names().map_err(unreadable(&join(at, within)))? {
            let inner = join(within, &name);
            if !selection.has(as_path(&inner)) {
                continue;
            }
            let path = join(at, &inner);
            let Some(stat) = folder.stat(&name).map_err(unreadable(&path))? else { continue };
            match self.open(folder, &name, stat, &path)? {
                (stat, Node::Folder(inside)) => {
                    self.item(&Item::Folder(describe(&name, &stat)))?;
                    self.selected(&inside, &inner, selection, at)?;
                    self.item(&Item::End)?;
                }
                (stat, Node::File(file)) => {
                    self.file(&path, describe(&name, &stat), file.take(stat.st_size.unsigned_abs()), false)?;
                }
                (_, Node::Symlink(_)) => {
                    self.sent
                        .warnings
                        .push(format!("git may not work in the sandbox: {} is a symlink, and stays out", show(&path)));
                }
                (_, Node::Special) => {}
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &[u8], entry: Entry, mut contents: impl Read, may_be_merged: bool) -> Result<Version> {
        let (kind, mut hasher) = (Kind::of_file(entry.mode), Hasher::new());
        let mut text = (may_be_merged && self.bases.is_some()).then(Vec::new);
        self.item(&Item::File(entry))?;
        loop {
            self.chunk.clear();
            let len = contents.by_ref().take(MAX_CHUNK as u64).read_to_end(&mut self.chunk);
            if len.map_err(unreadable(path))? == 0 {
                let version = hasher.finish(kind);
                if let (Some(bases), Some(text)) = (&mut self.bases, text) {
                    bases.add(version, &text)?;
                }
                return self.item(&Item::End).map(|()| version);
            }
            hasher.update(&self.chunk);
            text.take_if(|text| text.len() as u64 > MAX_TEXT || self.chunk.contains(&0));
            if let Some(text) = &mut text {
                text.extend(&self.chunk);
            }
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
