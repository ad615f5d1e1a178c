//! Adds the host's CA to what the guest's TLS clients trust, and takes it out again.
//!
//! The guest's files are the user's, and may be read-only or anything else. One that cannot be changed is skipped.

mod java;
mod scrub;
mod system;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use cinderbox_protocol::{Bytes, Start, TRUST_BUNDLE, TRUST_VARIABLES};

pub use self::system::may_create;

pub const MAX_FILE: u64 = 2 << 20;

#[derive(Default)]
pub struct Trust {
    ca: Option<Certificate>,
    /// The bundles that variables have named. Each has a copy with the CA, which is named after its place here.
    copied: Vec<PathBuf>,
    java_homes: Vec<PathBuf>,
}

pub struct Certificate {
    pem: Vec<u8>,
    der: Vec<u8>,
}

impl Trust {
    /// A template for starts with secrets has the CA already, so most starts change nothing.
    pub fn set(&mut self, ca_pem: Option<&[u8]>) -> io::Result<()> {
        let ca_pem = ca_pem.filter(|pem| !pem.is_empty());
        if self.ca.as_ref().map(|ca| &*ca.pem) == ca_pem { Ok(()) } else { self.replace(ca_pem) }
    }

    /// `start` with variables that keep the bundles which the image or the user has named, and add the CA to them.
    pub fn amend(&mut self, start: &Start) -> Option<Start> {
        let ca = self.ca.as_ref()?;
        let own_path = |name: &str| {
            let values = start.env.iter().rev().filter_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            values.map(|value| Path::new(OsStr::from_bytes(value))).find(|path| *path != Path::new(TRUST_BUNDLE))
        };
        if let Some(home) = own_path("JAVA_HOME")
            && !self.java_homes.iter().any(|known| known == home)
            && system::keystores_of(home).any(|keystore| keystore.exists())
        {
            system::keystores_of(home).for_each(|keystore| edit(&keystore, |old| java::add(old, &ca.der)));
            self.java_homes.push(home.into());
        }
        let mut amended = None;
        for name in TRUST_VARIABLES {
            let Some(path) = own_path(name).filter(|path| path.is_absolute()) else { continue };
            let Ok(bundle) = read(path) else { continue };
            let path = match ca.added_to(&bundle) {
                Some(extended) => copy(&mut self.copied, path, &extended).unwrap_or(TRUST_BUNDLE.into()),
                None => path.into(),
            };
            let entry: Bytes = [name.as_bytes(), b"=", path.as_os_str().as_bytes()].concat().into();
            amended.get_or_insert_with(|| start.clone()).env.push(entry);
        }
        amended
    }

    #[cold]
    fn replace(&mut self, ca_pem: Option<&[u8]>) -> io::Result<()> {
        // A saved process still has the copies' names in its environment.
        let copies = || (0..self.copied.len()).map(copy_path);
        let keystores =
            || system::keystores().chain(self.java_homes.iter().flat_map(|home| system::keystores_of(home)));
        if let Some(ca) = self.ca.take() {
            system::remove(&ca);
            copies().for_each(|copy| edit(&copy, |old| ca.removed_from(old)));
            keystores().for_each(|keystore| edit(&keystore, |old| java::remove(old, &ca.der)));
        }
        let Some(pem) = ca_pem else { return Ok(()) };
        let ca = self.ca.insert(Certificate::new(pem)?);
        copies().for_each(|copy| edit(&copy, |old| ca.added_to(old)));
        keystores().for_each(|keystore| edit(&keystore, |old| java::add(old, &ca.der)));
        system::add(ca)
    }
}

impl Certificate {
    pub fn new(pem: &[u8]) -> io::Result<Self> {
        let lines = pem.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"-"));
        let der = BASE64_STANDARD.decode(lines.collect::<Vec<_>>().concat()).map_err(io::Error::other)?;
        Ok(Self { pem: pem.into(), der })
    }

    /// None if `bundle` has it already.
    fn added_to(&self, bundle: &[u8]) -> Option<Vec<u8>> {
        let line_end: &[u8] = if bundle.last().is_some_and(|last| *last != b'\n') { b"\n" } else { b"" };
        find(bundle, &self.pem).is_none().then(|| [bundle, line_end, &self.pem].concat())
    }

    /// None if `bundle` lacks it.
    fn removed_from(&self, bundle: &[u8]) -> Option<Vec<u8>> {
        let at = find(bundle, &self.pem)?;
        let rest = [&bundle[..at], &bundle[at + self.pem.len()..]].concat();
        self.removed_from(&rest).or(Some(rest))
    }
}

fn copy_path(index: usize) -> PathBuf {
    format!("/dev/cinderbox-ca-{index}.pem").into()
}

/// Whoever cannot read the original cannot read the copy.
fn copy(copied: &mut Vec<PathBuf>, original: &Path, contents: &[u8]) -> io::Result<PathBuf> {
    let index = copied.iter().position(|known| known == original).unwrap_or_else(|| {
        copied.push(original.into());
        copied.len() - 1
    });
    let (path, facts) = (copy_path(index), original.metadata()?);
    // An earlier command may be reading it.
    let draft = path.with_extension("new");
    create(&draft, contents, facts.mode() & 0o444)?;
    std::os::unix::fs::chown(&draft, Some(facts.uid()), Some(facts.gid()))?;
    fs::rename(draft, &path).map(|()| path)
}

fn find(text: &[u8], part: &[u8]) -> Option<usize> {
    text.windows(part.len()).position(|window| window[0] == part[0] && window == part)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would wait for ever.
    let facts = path.metadata()?;
    if !facts.is_file() || facts.len() > MAX_FILE {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE).read_to_end(&mut bytes).map(|_| bytes)
}

/// Replaces whatever has that name.
fn create(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    let _ = fs::remove_file(path);
    let written = File::options().write(true).create_new(true).mode(mode).open(path)?.write_all_at(contents, 0);
    written.inspect_err(|_| _ = fs::remove_file(path))
}

/// Changes a file in place, so that its links and its owner stay. It grows first, so a full disk leaves it as it was.
fn edit(path: &Path, change: impl FnOnce(&[u8]) -> Option<Vec<u8>>) {
    let Ok(old) = read(path) else { return };
    let Some(new) = change(&old) else { return };
    let Ok(file) = File::options().write(true).open(path) else { return };
    let (overwritten, added) = new.split_at(old.len().min(new.len()));
    let same = old.iter().zip(overwritten).take_while(|(old, new)| old == new).count();
    let written =
        file.write_all_at(added, old.len() as u64).and_then(|()| file.write_all_at(&overwritten[same..], same as u64));
    let _ = file.set_len(if written.is_ok() { new.len() } else { old.len() } as u64);
}
