//! The build cache: `build-cache/KEY` holds one layer, and a record by which damage to that shows.
//!
//! Nothing is synced, since an entry that is not whole is only a miss.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use cinderbox_rootfs::source::Digest;
use cinderbox_snapshot::checksum;
use minicbor::{Decode, Encode};

use super::holes::Holes;
use crate::base::{Context, Result, random_name};
use crate::store::staging::{self, Staging, Swept};
use crate::store::{Store, entries, sealed};

const FOLDER: &str = "build-cache";
const LAYER_FILE: &str = "layer";
const RECORD_FILE: &str = "record";
const CLIENTS: &str = "client-";

/// The hash of all that a layer depends on.
#[derive(Clone, Debug)]
pub struct Key {
    digest: Digest,
    /// What the name of its entry begins with.
    prefix: &'static str,
}

/// It stays whole if its entry is removed.
pub struct Layer {
    pub file: File,
    pub record: Record,
}

#[derive(Encode, Decode)]
pub struct Record {
    /// A step need not give the same layer twice, so the later steps' keys have this.
    #[n(0)]
    pub id: String,
    #[n(1)]
    pub len: u64,
    #[n(2)]
    crc32: u32,
    /// If the step was denied a host, the grants that it had. With others, it may do something else.
    #[n(3)]
    pub denied_under: Option<String>,
}

/// A layer that is being written.
pub struct Draft {
    staging: Staging,
    pub output: BufWriter<Holes>,
}

impl Key {
    pub fn of(parts: &[&str]) -> Self {
        Self { digest: Digest::of(format!("{} {parts:?}", env!("CARGO_PKG_VERSION")).as_bytes()), prefix: "" }
    }

    /// A server's clients share no layer with its operator, and theirs have a cap.
    pub fn for_client(self) -> Self {
        Self { prefix: CLIENTS, ..self }
    }

    pub fn digest(&self) -> String {
        self.digest.to_string()
    }

    fn folder(&self, store: &Store) -> PathBuf {
        store.root().join(FOLDER).join(format!("{}{}", self.prefix, self.digest().replace(':', "-")))
    }
}

pub fn find(store: &Store, key: &Key) -> Option<Layer> {
    let folder = key.folder(store);
    let record: Record = sealed::decode(&fs::read(folder.join(RECORD_FILE)).ok()?).ok()?;
    let file = File::open(folder.join(LAYER_FILE)).ok()?;
    // For `trim_clients`.
    let _ = file.set_modified(SystemTime::now());
    (file.metadata().ok()?.len() == record.len && checksum(&file).ok()? == record.crc32)
        .then_some(Layer { file, record })
}

pub fn remove(store: &Store, key: &Key) {
    let _ = staging::discard(store, &key.folder(store));
}

impl Draft {
    pub fn new(store: &Store) -> Result<Self> {
        let staging = Staging::new(store)?;
        let path = staging.path().join(LAYER_FILE);
        let output = Holes::buffered(File::create_new(&path).on("create", &path)?);
        Ok(Self { staging, output })
    }

    /// The layer so far, to be read before it is kept.
    pub fn file(&mut self) -> Result<&File> {
        self.output.flush().on("write to", &self.staging.path())?;
        Ok(&self.output.get_ref().0)
    }

    /// Takes the place of any entry with that key.
    pub fn keep(mut self, store: &Store, key: &Key, denied_under: Option<String>) -> Result<Layer> {
        let folder = self.staging.path();
        let file = self.file()?.try_clone().on("open the layer in", &folder)?;
        let (len, crc32) = (file.metadata().on("inspect", &folder)?.len(), checksum(&file).on("read", &folder)?);
        let record = Record { id: random_name(), len, crc32, denied_under };
        fs::write(folder.join(RECORD_FILE), sealed::encode(&record)).on("write to", &folder)?;
        // If another build gets there first, this one goes on with its own layer.
        remove(store, key);
        let _ = staging::rename(&folder, &key.folder(store));
        Ok(Layer { file, record })
    }
}

/// Removes the layers of a server's clients that were used longest ago, until the rest fit in `limit` bytes.
pub fn trim_clients(store: &Store, limit: u64) -> Result<()> {
    let mut layers = entries(&store.root().join(FOLDER))?;
    layers
        .retain(|entry| entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(CLIENTS.as_bytes())));
    let mut layers: Vec<_> =
        layers.into_iter().filter_map(|entry| Some((entry.join(LAYER_FILE).metadata().ok()?, entry))).collect();
    layers.sort_by_key(|(facts, _)| Reverse((facts.mtime(), facts.mtime_nsec())));
    let mut total = 0;
    for (facts, entry) in layers {
        // The folder and the record take room too.
        total += facts.blocks() * 512 + (8 << 10);
        if total > limit {
            let _ = staging::discard(store, &entry);
        }
    }
    Ok(())
}

/// Builds that are under way have opened what they need.
pub fn remove_all(store: &Store) -> Result<Swept> {
    Ok(entries(&store.root().join(FOLDER))?.iter().map(|entry| staging::discard(store, entry)).collect())
}
