//! The file system service, but for [watching](super::watch).

use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use chrono::{DateTime, SecondsFormat};
use cinderbox_sandbox::{ErrorKind, FileInfo, FileKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Caller;
use super::metadata::Metadata;
use crate::http::{Failure, Result};

/// The end of the year 9999, after which the SDKs cannot read a time.
const MAX_SECONDS: u64 = 253_402_300_799;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct At {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub struct Move {
    source: String,
    destination: String,
}

#[derive(Serialize)]
pub struct Listing {
    entries: Vec<EntryInfo>,
}

/// A type of its own, since a long listing would take many times the memory as a `Value`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EntryInfo {
    name: String,
    r#type: &'static str,
    path: String,
    /// Protobuf's JSON has 64-bit numbers as text.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

pub async fn stat(caller: Caller, At { path, .. }: At) -> Result<Value> {
    let files = caller.files();
    caller.state().calls.run(move || files.info(path)).await.map(one)
}

pub async fn list(caller: Caller, At { path, depth }: At) -> Result<Listing> {
    let files = caller.files();
    let entries = move || Ok(files.list(path, depth)?.into_iter().map(EntryInfo::from).collect());
    Ok(Listing { entries: caller.state().calls.run(entries).await? })
}

pub async fn make_folder(caller: Caller, At { path, .. }: At) -> Result<Value> {
    let files = caller.files();
    caller.state().calls.run(move || files.create_dir(path)).await.map(one)
}

pub async fn rename(caller: Caller, Move { source, destination }: Move) -> Result<Value> {
    let files = caller.files();
    caller.state().calls.run(move || files.rename(source, destination)).await.map(one)
}

/// To remove what is not there is no error.
pub async fn remove(caller: Caller, At { path, .. }: At) -> Result<Value> {
    if path.is_empty() {
        return Err(Failure::invalid("the path to remove is empty; the home folder is ~"));
    }
    let files = caller.files();
    let remove = move || match files.remove(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(json!({})),
    };
    caller.state().calls.run(remove).await
}

fn one(info: FileInfo) -> Value {
    json!({ "entry": EntryInfo::from(info) })
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

impl From<FileInfo> for EntryInfo {
    fn from(info: FileInfo) -> Self {
        let target = info.resolved_target.or_else(|| Some(absolute_target(&info.path, &info.link_target?)));
        let is_symlink = target.is_some();
        // The SDKs leave an entry of any other type out of their listings.
        let (kind, letter) = match info.kind {
            FileKind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
            FileKind::Other if is_symlink => ("FILE_TYPE_SYMLINK", 'L'),
            FileKind::File | FileKind::Other => ("FILE_TYPE_FILE", '-'),
        };
        Self {
            name: name_of(&info.path),
            r#type: kind,
            path: info.path.to_string_lossy().into(),
            size: info.size.min(i64::MAX.cast_unsigned()).to_string(),
            mode: info.mode & 0o777,
            permissions: permissions(if is_symlink { 'L' } else { letter }, info.mode),
            owner: info.owner,
            group: info.group,
            modified_time: timestamp(info.modified),
            symlink_target: target.map(|target| target.to_string_lossy().into()),
            is_symlink,
            metadata: info.metadata,
        }
    }
}

/// For a symlink that leads nowhere, or that an old agent describes.
fn absolute_target(link: &Path, target: &Path) -> PathBuf {
    let mut absolute = PathBuf::new();
    for component in link.parent().unwrap_or(link).join(target).components() {
        match component {
            Component::ParentDir => drop(absolute.pop()),
            other => absolute.push(other),
        }
    }
    absolute
}

fn permissions(kind: char, mode: u32) -> String {
    let rights = "rwxrwxrwx".char_indices().map(|(at, right)| if mode & (0o400 >> at) == 0 { '-' } else { right });
    [kind].into_iter().chain(rights).collect()
}

fn timestamp(time: SystemTime) -> String {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let time = DateTime::from_timestamp(since.as_secs().min(MAX_SECONDS).cast_signed(), since.subsec_nanos());
    time.unwrap_or_default().to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn permissions_read_as_in_a_listing() {
        assert_eq!([permissions('d', 0o1755), permissions('-', 0o640)], ["drwxr-xr-x", "-rw-r-----"]);
    }

    #[test]
    fn any_time_of_the_guests_is_one_that_the_sdks_can_read() {
        let epoch = SystemTime::UNIX_EPOCH;
        assert_eq!(timestamp(epoch + Duration::from_millis(86_400_250)), "1970-01-02T00:00:00.250Z");
        assert_eq!(timestamp(epoch + Duration::from_secs(1 << 60)), "9999-12-31T23:59:59Z");
        assert_eq!(timestamp(epoch - Duration::from_secs(1 << 60)), "1970-01-01T00:00:00Z");
    }
}
