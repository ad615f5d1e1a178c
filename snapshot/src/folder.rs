//! A snapshot's folder: opening, verifying and filling one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::contents::CHUNK_PAGES;
use crate::{Contents, Error, Layer, Manifest, Mount, PAGE, Result, byte_len};

pub const STATE_FILE: &str = "state";
pub const IMAGE_FILE: &str = "image";

/// An open snapshot. It stays whole even if its folder is removed.
#[derive(Debug)]
pub struct Snapshot {
    pub manifest: Manifest,
    pub contents: Contents,
    pub image: File,
    /// In the order of the guest's mounts.
    pub mounts: Vec<File>,
}

impl Snapshot {
    /// Checks the state in full, and the length of every other file.
    pub fn open(folder: &Path) -> Result<Self> {
        let manifest = read_manifest(folder)?;
        let image = open_sized(folder, IMAGE_FILE, manifest.guest.image.len)?;
        let mut layers = Vec::new();
        for layer in &manifest.layers {
            layers.push((*layer, open_sized(folder, &layer.id.file_name(), layer.pages * PAGE)?));
        }
        let contents = Contents::new(manifest.shape, layers, manifest.memory.clone(), manifest.disk.clone())?;
        let mut mounts = Vec::new();
        for (index, mount) in manifest.guest.mounts().iter().enumerate() {
            mounts.push(open_sized(folder, &Mount::file_name(index), mount.len)?);
        }
        Ok(Self { manifest, contents, image, mounts })
    }

    /// Reads every layer, the mounts and the image, and compares them with their checksums.
    pub fn verify(&self) -> Result<()> {
        self.contents.verify()?;
        for (index, (mount, file)) in self.manifest.guest.mounts().iter().zip(&self.mounts).enumerate() {
            if checksum(file)? != mount.crc32 {
                return Err(Error::Altered(format!("its {}", Mount::file_name(index))));
            }
        }
        match checksum(&self.image)? == self.manifest.guest.image.crc32 {
            true => Ok(()),
            false => Err(Error::Altered("its image".into())),
        }
    }
}

impl Manifest {
    /// The files that this snapshot shares with others.
    pub fn shared_files(&self) -> impl Iterator<Item = String> + '_ {
        let mounts = (0..self.guest.mounts().len()).map(Mount::file_name);
        self.layers.iter().map(|layer| layer.id.file_name()).chain([IMAGE_FILE.to_owned()]).chain(mounts)
    }

    /// Removes the layers in `folder` that this snapshot does not use.
    pub fn remove_unused_layers(&self, folder: &Path) -> io::Result<()> {
        remove_layers(folder, &self.layers)
    }

    /// Completes `folder`, which holds the shared files already. Syncing and naming it are the caller's part.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        // The machine's state comes from a monitor, which could make it too long to read back.
        let bytes = self.to_bytes();
        Self::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        let mut state = File::options().write(true).create_new(true).mode(0o400).open(folder.join(STATE_FILE))?;
        state.write_all(&bytes)
    }
}

/// Removes the layers in `folder`, but for those that are `kept`.
pub fn remove_layers(folder: &Path, kept: &[Layer]) -> io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.starts_with(crate::layer::PREFIX) && kept.iter().all(|layer| layer.id.file_name() != name) {
            std::fs::remove_file(folder.join(name))?;
        }
    }
    Ok(())
}

pub fn read_manifest(folder: &Path) -> Result<Manifest> {
    let file = File::open(folder.join(STATE_FILE))?;
    let mut bytes = Vec::with_capacity(byte_len(8));
    file.take(Manifest::MAX_LEN as u64 + 1).read_to_end(&mut bytes)?;
    Manifest::from_bytes(&bytes)
}

/// The CRC-32 of a whole file.
pub fn checksum(file: &File) -> io::Result<u32> {
    let (mut crc, mut buffer, mut at) = (crc32fast::Hasher::new(), vec![0; byte_len(CHUNK_PAGES)], 0);
    loop {
        match file.read_at(&mut buffer, at)? {
            0 => return Ok(crc.finalize()),
            len => {
                crc.update(&buffer[..len]);
                at += len as u64;
            }
        }
    }
}

fn open_sized(folder: &Path, name: &str, expected: u64) -> Result<File> {
    let path = folder.join(name);
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Error::Truncated(format!("its {name} is missing")));
        }
        other => other?,
    };
    match file.metadata()?.len() {
        len if len < expected => Err(Error::Truncated(format!("its {name} has {len} of {expected} bytes"))),
        len if len > expected => Err(Error::Altered(format!("its {name}"))),
        _ => Ok(file),
    }
}
