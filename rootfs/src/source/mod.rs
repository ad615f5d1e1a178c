//! Where images come from: registries, layouts, archives and folders.

mod archive;
pub mod artifact;
mod config;
mod digest;
mod import;
mod layer;
mod manifest;
mod pull;
mod reference;
pub mod registry;
mod saved;
mod stream;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

pub use config::{Config, MAX_SETTINGS, absolute};
pub use digest::Digest;
pub use import::{Imported, import_path, import_stream};
pub use manifest::Blob;
pub use pull::{Lookup, Remote};
pub use reference::Reference;

use crate::{Error, ErrorKind, Result};

/// The most that a manifest, an index or a configuration may have. Registries take manifests of up to 4 MiB.
const MAX_DOCUMENT: u64 = 16 << 20;
/// The most that is downloaded, or kept of a piped archive, for one image.
const MAX_PACKED: u64 = 128 << 30;

/// How far a conversion is, in bytes of the layers as they are stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub downloaded: u64,
    pub converted: u64,
    pub total: Option<u64>,
}

/// What one conversion needs from its caller.
pub struct Work<'a> {
    folder: &'a Path,
    listener: &'a (dyn Fn(Progress) + Sync),
    progress: Mutex<Progress>,
    files: AtomicU64,
}

impl<'a> Work<'a> {
    /// Downloads wait in `folder`, as files with no name.
    pub fn new(folder: &'a Path, listener: &'a (dyn Fn(Progress) + Sync)) -> Self {
        Self { folder, listener, progress: Mutex::default(), files: AtomicU64::new(0) }
    }

    fn advance(&self, change: impl FnOnce(&mut Progress)) {
        if let Ok(mut progress) = self.progress.lock() {
            change(&mut progress);
            (self.listener)(*progress);
        }
    }

    fn scratch_file(&self) -> Result<File> {
        let path = self.folder.join(format!("scratch-{}", self.files.fetch_add(1, Ordering::Relaxed)));
        let file = File::options().read(true).write(true).create_new(true).open(&path);
        file.and_then(|file| fs::remove_file(&path).map(|()| file)).map_err(|error| cannot_store(&error))
    }
}

fn invalid(message: impl Display, remedy: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message, remedy)
}

fn damaged(message: impl Display) -> Error {
    invalid(message, "get a whole copy of the image, or build it again")
}

fn cannot_store(error: &io::Error) -> Error {
    let remedy = "check that the store's disk has room, or set CINDERBOX_HOME to a folder on a larger one";
    Error::new(ErrorKind::Host, format!("cannot write to the store: {}", words(error)), remedy)
}

fn cannot_read(what: impl Display, error: &io::Error) -> Error {
    let message = format!("cannot read {what}: {}", words(error));
    match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::NotFound, _) => Error::new(ErrorKind::NotFound, message, "check the path"),
        (_, Some(_)) => Error::new(ErrorKind::Host, message, "check the path and its permissions"),
        (_, None) => damaged(message),
    }
}

fn words(error: &dyn std::error::Error) -> String {
    let text = error.to_string();
    match text.rsplit_once(" (os error ") {
        Some((words, _)) => quoted(&words.to_lowercase()),
        None => quoted(&text),
    }
}

/// Text from an image or a server as one short line, so that it cannot pose as a remedy.
fn quoted(text: &str) -> String {
    let mut line = String::new();
    for character in text.trim().chars().take(300) {
        if character.is_control() { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

fn parse<T: serde::de::DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| damaged(format!("its {what} is not valid: {}", words(&error))))
}
