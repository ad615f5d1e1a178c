//! What a server keeps under `server/` in the store, so that the next one finds its sandboxes and snapshots.
//!
//! Later versions read these files. Add only fields that have a default; any other change needs a new `VERSION`.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cinderbox_sandbox::{Error, ErrorKind, Result, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ceiling::Network;
use crate::log;

const VERSION: u64 = 1;

/// A sandbox that a client owns. Whether it runs or is paused is not stored: the store shows that.
/// Times are in milliseconds since 1970.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub token: String,
    pub template: String,
    pub machine: Machine,
    pub defaults: Defaults,
    pub metadata: BTreeMap<String, String>,
    /// As it was asked for, so that it can be narrowed to a later ceiling.
    pub network: Network,
    #[serde(default, skip_serializing_if = "Ingress::is_default")]
    pub ingress: Ingress,
    /// When a client got it, or its first ancestor if it is a fork. The first release did not note this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_at: Option<i64>,
    /// When a client got it, or last resumed it.
    pub started_at: i64,
    /// When it times out, or when it was paused.
    pub end_at: i64,
    pub auto_pause: bool,
    pub auto_resume: bool,
    /// The pause at its timeout keeps only its disk.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub auto_pause_drops_memory: bool,
    /// It is paused, and resumes with a boot. If it still has its memory, the resume drops that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_only: bool,
    /// It was paused, and no client has asked for it since. If it runs all the same, its timeout pauses it again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_paused: bool,
    /// How many seconds it may stay paused.
    pub retention: Option<u32>,
    /// The snapshot that stands for it while it is paused, if its supervisor was too old to stop it.
    pub pause_snapshot: String,
    /// The client's key for the request that made it, and that request's digest.
    pub idempotency: Option<(String, String)>,
}

impl Record {
    pub fn created_at(&self) -> i64 {
        self.created_at.unwrap_or(self.started_at)
    }

    pub fn pauses_at_timeout(&self) -> bool {
        self.auto_pause || self.was_paused
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
}

/// How its ports are reached. By default they need the token: the first release promised that none was public.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ingress {
    pub is_public: bool,
    /// The host that its servers see, with `${PORT}` for the port.
    pub host_mask: Option<String>,
    /// Those whose servers speak TLS.
    pub https_ports: Vec<u16>,
}

impl Ingress {
    pub fn masked_host(&self, port: u16) -> Option<String> {
        self.host_mask.as_ref().map(|mask| mask.replace("${PORT}", &port.to_string()))
    }

    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// What commands get unless they say otherwise.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

/// A snapshot that a client owns. The file has the snapshot's name in the store.
#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotRecord {
    /// What the client calls it.
    pub name: Option<String>,
    pub sandbox: String,
    pub created_at: i64,
    pub defaults: Defaults,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    record: T,
}

pub struct Records {
    pub folder: PathBuf,
    /// A sandbox that no client owns yet has the record `null`.
    pub sandboxes: Shelf,
    pub snapshots: Shelf,
    _lock: File,
}

pub struct Shelf(PathBuf);

impl Records {
    /// Fails if another server has the store.
    pub fn open(store: &Store) -> Result<Self> {
        let folder = store.root().join("server");
        let (sandboxes, snapshots) = (Shelf::open(folder.join("sandboxes"))?, Shelf::open(folder.join("snapshots"))?);
        let path = folder.join("lock");
        let lock = create(&path).map_err(failed("create", &path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { folder, sandboxes, snapshots, _lock: lock }),
            Err(fs::TryLockError::Error(error)) => Err(failed("lock", &path)(error)),
            Err(fs::TryLockError::WouldBlock) => {
                let message = format!("another server is using {}", store.root().display());
                Err(Error::new(ErrorKind::Exists, message, "stop it, or give this one another CINDERBOX_HOME"))
            }
        }
    }
}

impl Shelf {
    /// Creates the folder if it is missing.
    pub fn open(path: PathBuf) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(failed("create", &path))?;
        Ok(Self(path))
    }

    /// A record that is not `durable` survives the server, but perhaps not the host. Nor does a running sandbox.
    pub fn put(&self, name: &str, record: &impl Serialize, durable: bool) -> Result<()> {
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, record }).expect("records have only text keys");
        write(&self.0.join(name), &bytes, durable)
    }

    /// A record that stays is removed by the next server, which finds nothing behind it.
    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.0.join(name));
    }

    /// A damaged record is logged and left alone, and so is what it stands for.
    pub fn load<T: DeserializeOwned>(&self) -> Result<Vec<(String, T)>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.0).map_err(failed("list", &self.0))? {
            let entry = entry.map_err(failed("list", &self.0))?;
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let bytes = fs::read(&path).map_err(failed("read", &path))?;
            // A crash leaves drafts, and a loss of power empty files.
            if name.starts_with('.') || bytes.is_empty() {
                // A sandbox that has lost its record is like one that never had an owner, and goes.
                match serde_json::from_value(Value::Null) {
                    Ok(unowned) if !name.starts_with('.') => records.push((name, unowned)),
                    _ => self.remove(&name),
                }
                continue;
            }
            let stored = serde_json::from_slice::<Versioned<Value>>(&bytes);
            if stored.as_ref().is_ok_and(|stored| stored.version > VERSION) {
                let message = format!("{} is from a later version of cinderbox", path.display());
                return Err(Error::new(ErrorKind::Invalid, message, "upgrade cinderbox"));
            }
            match stored.and_then(|stored| serde_json::from_value(stored.record)) {
                Ok(record) => records.push((name, record)),
                Err(_) => log::warning("damaged_record", json!({ "path": path.to_string_lossy() })),
            }
        }
        Ok(records)
    }
}

/// Replaces the file at once. Only its owner can read it.
pub fn write(path: &Path, bytes: &[u8], durable: bool) -> Result<()> {
    let draft = path.with_file_name(format!(".{}", path.file_name().unwrap_or_default().display()));
    let sync = |file: File| if durable { file.sync_all() } else { Ok(()) };
    let attempt = || {
        let mut file = create(&draft)?;
        file.write_all(bytes)?;
        sync(file)?;
        fs::rename(&draft, path)?;
        path.parent().filter(|_| durable).map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    attempt().map_err(failed("write", path))
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn failed(action: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::io(format_args!("{action} {}", path.display()), &error)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that `recorded` is what a server writes for `record`, and that loading it loses nothing.
    /// Never change a recorded file: add one beside it.
    #[track_caller]
    fn check<T: Serialize + DeserializeOwned>(recorded: &str, record: T) {
        let folder = tempfile::tempdir().unwrap();
        let (shelf, file) = (Shelf(folder.path().into()), folder.path().join("name"));
        shelf.put("name", &record, false).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), recorded.trim_end());
        assert_eq!(json!(shelf.load::<T>().unwrap()), json!([["name", record]]));
    }

    fn defaults() -> Defaults {
        Defaults { env: [("A".into(), "b".into())].into(), user: Some("ann".into()), workdir: Some("/app".into()) }
    }

    #[test]
    fn a_sandbox_is_as_recorded() {
        let record = Record {
            token: "token".into(),
            template: "base".into(),
            machine: Machine { cpus: 2, memory: 1 << 29, disk: 1 << 32 },
            defaults: defaults(),
            metadata: [("key".into(), "value".into())].into(),
            network: Network {
                internet: Some(false),
                allow_out: vec!["a.test".into()],
                deny_out: vec!["0.0.0.0/0".into()],
            },
            ingress: Ingress::default(),
            created_at: None,
            started_at: 1000,
            end_at: 2000,
            auto_pause: true,
            auto_resume: false,
            auto_pause_drops_memory: false,
            is_disk_only: false,
            was_paused: false,
            retention: Some(60),
            pause_snapshot: "paused-1".into(),
            idempotency: Some(("key".into(), "digest".into())),
        };
        check(include_str!("recorded/sandbox.json"), Some(record.clone()));
        let ingress = Ingress { is_public: true, host_mask: Some("a.test:${PORT}".into()), https_ports: vec![443] };
        check(include_str!("recorded/public.json"), Some(Record { ingress, ..record.clone() }));
        let disk_only = Record { auto_pause_drops_memory: true, is_disk_only: true, ..record.clone() };
        check(include_str!("recorded/disk-only.json"), Some(disk_only));
        check(include_str!("recorded/paused.json"), Some(Record { created_at: Some(500), was_paused: true, ..record }));
        check(include_str!("recorded/unclaimed.json"), None::<Record>);
    }

    #[test]
    fn a_template_is_as_recorded() {
        let recorded = include_str!("recorded/template.json");
        check(recorded, serde_json::from_str::<Versioned<crate::fleet::templates::Template>>(recorded).unwrap().record);
    }

    #[test]
    fn a_snapshot_is_as_recorded() {
        let record =
            SnapshotRecord { name: Some("mine".into()), sandbox: "i1".into(), created_at: 3000, defaults: defaults() };
        check(include_str!("recorded/snapshot.json"), record);
    }
}
