//! Reads a folder of the host as a layer. Everything is opened from its parent, so no link leads out of the folder.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{self, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::entry::{Entry, Kind, Status, Xattrs};
use crate::error::quoted;
use crate::{Error, ErrorKind, Result, tree};

/// Mounted in a chroot, these show the running host, so only their mount points are kept.
const KERNEL_FILE_SYSTEMS: [fs::FsWord; 2] = [fs::PROC_SUPER_MAGIC, 0x6265_6572];

type Identity = (u64, u64);
type Add<'a> = dyn FnMut(&Entry, &mut dyn Read) -> Result<()> + 'a;

/// Passes on all that is in `root`, in the order of names, except sockets and the file `output`.
pub fn walk(root: &Path, output: Identity, add: &mut Add) -> Result<()> {
    let mut walk = Walk { root, output, add, first_names: HashMap::new() };
    let folder = fs::open(root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    walk.folder(&folder.map_err(|errno| walk.cannot_read(b"", errno))?.into(), b"")
}

struct Walk<'a, 'b> {
    root: &'a Path,
    output: Identity,
    add: &'a mut Add<'b>,
    /// Of the files with several names.
    first_names: HashMap<Identity, Vec<u8>>,
}

impl Walk<'_, '_> {
    fn folder(&mut self, folder: &File, path: &[u8]) -> Result<()> {
        let metadata = folder.metadata().map_err(|error| self.cannot_read(path, error))?;
        self.emit(path, Kind::Folder, &metadata, Some(folder))?;
        for name in names(folder).map_err(|errno| self.cannot_read(path, errno))? {
            let child = if path.is_empty() { name.to_bytes().to_vec() } else { [path, b"/", name.to_bytes()].concat() };
            self.child(folder, &name, &child)?;
        }
        Ok(())
    }

    fn child(&mut self, parent: &File, name: &CStr, path: &[u8]) -> Result<()> {
        let open = |flags| {
            let file = File::from(fs::openat(parent, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
            file.metadata().map(|metadata| (file, metadata))
        };
        // Opening a device or a FIFO in earnest could block, or set something off.
        let (handle, metadata) = open(OFlags::PATH).map_err(|error| self.cannot_read(path, error))?;
        let (identity, file_type) = ((metadata.dev(), metadata.ino()), FileType::from_raw_mode(metadata.mode()));
        if identity == self.output {
            return Ok(());
        }
        if let Some(first) = self.first_names.get(&identity) {
            return self.emit(path, Kind::HardLink { target: first.clone() }, &metadata, None);
        }
        let (major, minor) = (fs::major(metadata.rdev()), fs::minor(metadata.rdev()));
        let kind = match file_type {
            FileType::RegularFile => Kind::File { size: metadata.len() },
            FileType::Directory => Kind::Folder,
            FileType::Symlink => {
                let target = fs::readlinkat(&handle, c"", Vec::new()).map_err(|errno| self.cannot_read(path, errno))?;
                Kind::Symlink { target: target.into_bytes() }
            }
            FileType::CharacterDevice => Kind::CharacterDevice { major, minor },
            FileType::BlockDevice => Kind::BlockDevice { major, minor },
            FileType::Fifo => Kind::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(()),
        };
        drop(handle);
        if metadata.nlink() > 1 && !metadata.is_dir() && !tree::is_whiteout(&[name.to_bytes()]) {
            self.first_names.insert(identity, path.to_vec());
        }
        if !metadata.is_file() && !metadata.is_dir() {
            return self.emit(path, kind, &metadata, None);
        }
        let (file, opened) = open(OFlags::NONBLOCK | OFlags::NOCTTY).map_err(|error| self.cannot_read(path, error))?;
        if (opened.dev(), opened.ino()) != identity {
            return Err(changed().at(path));
        }
        if metadata.is_dir() { self.folder(&file, path) } else { self.emit(path, kind, &metadata, Some(&file)) }
    }

    fn emit(&mut self, path: &[u8], kind: Kind, metadata: &Metadata, file: Option<&File>) -> Result<()> {
        let xattrs = match file {
            Some(file) => xattrs(|list| fs::flistxattr(file, list), |name, value| fs::fgetxattr(file, name, value)),
            None => {
                let full = self.root.join(OsStr::from_bytes(path));
                xattrs(|list| fs::llistxattr(&full, list), |name, value| fs::lgetxattr(&full, name, value))
            }
        };
        let xattrs = xattrs.map_err(|errno| self.cannot_read(path, errno))?;
        let status = Status {
            permissions: u16::try_from(metadata.mode() & 0o7777).expect("it has 12 bits"),
            uid: metadata.uid(),
            gid: metadata.gid(),
            seconds: metadata.mtime(),
            nanoseconds: u32::try_from(metadata.mtime_nsec()).unwrap_or(0),
        };
        (self.add)(&Entry { path: path.to_vec(), kind, status, xattrs }, &mut Contents(file))
            .map_err(|error| error.at(path))
    }

    fn cannot_read(&self, path: &[u8], error: impl Into<io::Error>) -> Error {
        let full = self.root.join(OsStr::from_bytes(path));
        Error::io(format_args!("read {}", quoted(full.as_os_str().as_bytes())), &error.into())
    }
}

/// Nobody reads past the size that the file had, so meeting its end means that it shrank.
struct Contents<'a>(Option<&'a File>);

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.map_or(Ok(0), |mut file| file.read(buffer))? {
            0 => Err(changed().into()),
            count => Ok(count),
        }
    }
}

fn changed() -> Error {
    Error::new(ErrorKind::Host, "it changed while it was read", "stop whatever writes to the folder, and try again")
}

fn names(folder: &File) -> rustix::io::Result<Vec<CString>> {
    if KERNEL_FILE_SYSTEMS.contains(&fs::fstatfs(folder)?.f_type) {
        return Ok(Vec::new());
    }
    let all = Dir::read_from(folder)?.map(|item| item.map(|item| item.file_name().to_owned()));
    let mut names = all.collect::<rustix::io::Result<Vec<_>>>()?;
    names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
    names.sort_unstable();
    Ok(names)
}

fn xattrs(
    list: impl Fn(&mut [u8]) -> rustix::io::Result<usize>,
    get: impl Fn(&[u8], &mut [u8]) -> rustix::io::Result<usize>,
) -> rustix::io::Result<Xattrs> {
    // Linux allows no longer list and no larger value.
    let fetch = |call: &dyn Fn(&mut [u8]) -> rustix::io::Result<usize>| {
        let mut bytes = vec![0; 256];
        let mut len = call(&mut bytes);
        if len == Err(Errno::RANGE) {
            bytes.resize(64 << 10, 0);
            len = call(&mut bytes);
        }
        bytes.truncate(len?);
        Ok(bytes)
    };
    let names = match fetch(&list) {
        Err(Errno::NOTSUP) => Vec::new(),
        outcome => outcome?,
    };
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.map(|name| Ok((name.to_vec(), fetch(&|value| get(name, value))?))).collect()
}
