//! The folder that is being built, as Docker shows it: without what is ignored, and with root as every file's owner.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cinderbox_rootfs::{Entry, Kind, Status};
use rustix::fs::FileType;

use super::patterns::Ignore;
use super::tree::{Item, Tree, join};
use crate::base::{Context as _, Error, ErrorKind, Result, path_from_bytes};
use crate::store::Store;

/// A step's files are read once for its key and once for its layer. So this remembers what it has seen, and refuses
/// a file that is no longer that.
pub struct Context {
    root: PathBuf,
    ignore: Ignore,
    /// It may be inside, and it holds the CA's key and other sandboxes' memory.
    store: PathBuf,
    items: HashMap<Vec<u8>, Option<(Item, Version)>>,
    names: HashMap<Vec<u8>, Vec<Vec<u8>>>,
}

type Version = (u64, u64, i64, i64);

impl Context {
    pub fn open(folder: &Path, store: &Store) -> Result<Self> {
        let root = fs::canonicalize(folder).on("open the context", folder)?;
        if !root.is_dir() {
            let remedy = "name the folder to build, and its Dockerfile with -f";
            return Err(Error::invalid(format!("{} is not a folder", folder.display()), remedy));
        }
        let store = fs::canonicalize(store.folder("")?).on("open", store.root())?;
        Ok(Self { root, ignore: Ignore::default(), store, items: HashMap::new(), names: HashMap::new() })
    }

    /// It has no files, since those of the store are always left out.
    pub fn empty(store: &Store) -> Result<Self> {
        Self::open(&store.folder("")?, store)
    }

    pub fn ignoring(self, ignore: Ignore) -> Self {
        Self { ignore, ..self }
    }

    fn on_host(&self, path: &[u8]) -> PathBuf {
        self.root.join(path_from_bytes(path))
    }

    fn look_at(&mut self, path: &[u8]) -> Result<Option<(Item, Version)>> {
        let (full, is_excluded) = (self.on_host(path), !path.is_empty() && self.ignore.excludes(path));
        if full.starts_with(&self.store) || is_excluded && !self.ignore.may_spare_inside(path) {
            return Ok(None);
        }
        let facts = match full.symlink_metadata() {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            other => other.on("read", &full)?,
        };
        if is_excluded && !(facts.is_dir() && self.has_any_item(path)?) {
            return Ok(None);
        }
        let (major, minor) = (rustix::fs::major(facts.rdev()), rustix::fs::minor(facts.rdev()));
        let kind = match FileType::from_raw_mode(facts.mode()) {
            FileType::RegularFile => Kind::File { size: facts.len() },
            FileType::Directory => Kind::Folder,
            FileType::Symlink => {
                Kind::Symlink { target: full.read_link().on("read", &full)?.into_os_string().into_vec() }
            }
            FileType::CharacterDevice => Kind::CharacterDevice { major, minor },
            FileType::BlockDevice => Kind::BlockDevice { major, minor },
            FileType::Fifo => Kind::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(None),
        };
        let permissions = u16::try_from(facts.mode() & 0o7777).expect("it has 12 bits");
        let status = Status { permissions, seconds: facts.mtime(), ..Status::default() };
        let entry = Entry { path: path.into(), kind, status, xattrs: Default::default() };
        Ok(Some((Item { entry, identity: (facts.dev(), facts.ino()) }, version(&facts))))
    }

    fn has_any_item(&mut self, folder: &[u8]) -> Result<bool> {
        // An ignored folder, such as a database's, often belongs to someone else.
        for name in self.names(folder).unwrap_or_default() {
            if self.item(&join(folder, &name))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Tree for Context {
    fn item(&mut self, path: &[u8]) -> Result<Option<Item>> {
        if !self.items.contains_key(path) {
            let found = self.look_at(path)?;
            self.items.insert(path.into(), found);
        }
        Ok(self.items[path].as_ref().map(|(item, _)| item.clone()))
    }

    fn names(&mut self, folder: &[u8]) -> Result<Vec<Vec<u8>>> {
        if !self.names.contains_key(folder) {
            let full = self.on_host(folder);
            let listing =
                fs::read_dir(&full).and_then(|all| all.map(|entry| Ok(entry?.file_name().into_vec())).collect());
            let mut names: Vec<_> = listing.on("list", &full).map_err(or_ignore_it)?;
            names.sort_unstable();
            self.names.insert(folder.into(), names);
        }
        Ok(self.names[folder].clone())
    }

    fn open(&mut self, path: &[u8]) -> Result<Box<dyn Read + '_>> {
        let full = self.on_host(path);
        let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&full);
        let file = opened.on("read", &full).map_err(or_ignore_it)?;
        let seen = self.items.get(path).and_then(Option::as_ref).map(|(_, version)| *version);
        if seen != Some(version(&file.metadata().on("read", &full)?)) {
            let remedy = "build again when nothing writes to it, or list it in .dockerignore";
            return Err(Error::new(ErrorKind::Host, format!("{} changed during the build", full.display()), remedy));
        }
        Ok(Box::new(file))
    }

    fn remedy_for_missing(&self, path: &[u8]) -> &'static str {
        match self.ignore.excludes(path) {
            true => ".dockerignore leaves it out: remove its pattern there, or add an exception with !",
            false => "check the path, which starts at the context's folder and cannot leave it",
        }
    }
}

fn version(facts: &Metadata) -> Version {
    (facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec())
}

fn or_ignore_it(error: Error) -> Error {
    error.with_remedy("check its owner and permissions, or list it in .dockerignore")
}
