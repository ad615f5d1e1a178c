//! The programs that are embedded in the library, and their copies in the store.
//!
//! The monitor is apart so that it holds no code for registries, TLS or HTTP, and so that its addresses can be random
//! at little cost. The relay is apart so that it can be jailed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::MemfdFlags;

use super::{Store, entries};
use crate::base::{Context, Result};
use crate::store::staging::Staging;

const FOLDER: &str = "programs";

#[expect(missing_debug_implementations, reason = "it would print a whole program")]
pub struct Embedded {
    pub name: &'static str,
    pub hash: &'static str,
    pub bytes: &'static [u8],
}

pub static MONITOR: Embedded = Embedded {
    name: "cinderbox-monitor",
    hash: env!("CINDERBOX_MONITOR_HASH"),
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/monitor")),
};

pub static RELAY: Embedded = Embedded {
    name: "cinderbox-relay",
    hash: env!("CINDERBOX_RELAY_HASH"),
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/relay")),
};

/// The agent, as PID 1.
pub static INITRAMFS: Embedded = Embedded {
    name: "initramfs",
    hash: env!("CINDERBOX_INITRAMFS_HASH"),
    bytes: include_bytes!(concat!(env!("OUT_DIR"), "/initramfs")),
};

/// The agent's program, which is a part of the initramfs.
pub fn agent() -> &'static [u8] {
    let number = |text: &str| text.parse::<usize>().expect("build.rs wrote a number");
    &INITRAMFS.bytes[number(env!("CINDERBOX_AGENT_START"))..][..number(env!("CINDERBOX_AGENT_LEN"))]
}

impl Embedded {
    /// The path of the store's copy, which is written if it is missing.
    pub fn stored(&self, store: &Store) -> Result<PathBuf> {
        let path = self.path(store);
        if !path.metadata().is_ok_and(|copy| copy.len() == self.bytes.len() as u64) {
            let staging = Staging::new(store)?;
            let draft = staging.path().join(self.name);
            let file = File::options().write(true).create_new(true).mode(0o500).open(&draft);
            file.and_then(|mut file| file.write_all(self.bytes).and_then(|()| file.sync_all())).on("write", &draft)?;
            store.folder(FOLDER)?;
            fs::rename(&draft, &path).on("create", &path)?;
        }
        Ok(path)
    }

    pub fn in_memory(&self) -> io::Result<File> {
        // With vm.memfd_noexec=1 it could not be started otherwise. Linux before 6.3 does not know the flag.
        let create = |flags| rustix::fs::memfd_create(self.name, MemfdFlags::CLOEXEC | flags);
        let mut file = File::from(create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()))?);
        file.write_all(self.bytes).map(|()| file)
    }

    pub fn open(&self, store: &Store) -> Result<File> {
        match self.stored(store).map(File::open) {
            Ok(Ok(file)) => Ok(file),
            _ => self.in_memory().to("prepare the guest's agent"),
        }
    }

    fn path(&self, store: &Store) -> PathBuf {
        store.root().join(format!("{FOLDER}/{}-{}", self.name, self.hash))
    }
}

/// Removes the store's copies that differ from this program's own, so that their next use writes them again.
pub fn remove_damaged(store: &Store) {
    for program in [&MONITOR, &RELAY, &INITRAMFS] {
        let path = program.path(store);
        if fs::read(&path).is_ok_and(|copy| copy != program.bytes) {
            let _ = fs::remove_file(path);
        }
    }
}

/// Removes the copies that other builds wrote over a week ago, and returns how many there were.
pub fn remove_old(store: &Store) -> Result<usize> {
    let is_old = |path: &PathBuf| {
        let written = path.metadata().and_then(|copy| copy.modified());
        written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(7 * 86_400)))
    };
    let ours = [&MONITOR, &RELAY, &INITRAMFS].map(|program| program.path(store));
    let old = entries(&store.root().join(FOLDER))?.into_iter().filter(|path| !ours.contains(path) && is_old(path));
    Ok(old.filter(|path| fs::remove_file(path).is_ok()).count())
}
