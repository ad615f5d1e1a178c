//! The stored images that a start attaches to its guest.

use std::fs::File;
use std::path::{Path, PathBuf};

use cinderbox_snapshot::{self as stored, IMAGE_FILE, Manifest};

use super::{Store, image};
use crate::base::{Context, Error, ErrorKind, Result, one_line};
use crate::types::Mount;

/// An image that the guest has yet to mount.
#[derive(Debug)]
pub struct Attachment {
    pub mount: stored::Mount,
    /// Open for reading only, so that not even a monitor that was taken over can change it.
    pub file: File,
    /// Where that file is on the host.
    pub source: PathBuf,
}

impl Attachment {
    pub fn open(mount: stored::Mount, source: PathBuf) -> Result<Self> {
        Ok(Self { file: File::open(&source).on("open", &source)?, mount, source })
    }
}

/// Opens the images that are `wanted`, for a guest that has the mounts in `earlier`. One that it has is left out.
pub fn attach(store: &Store, wanted: &[Mount], earlier: &[stored::Mount]) -> Result<Vec<Attachment>> {
    let mut attachments: Vec<Attachment> = Vec::new();
    for mount in wanted {
        let attachment = open(store, mount)?;
        let new = &attachment.mount;
        if earlier.contains(new) {
            continue;
        }
        let mut others = earlier.iter().chain(attachments.iter().map(|other| &other.mount));
        if let Some(other) = others.find(|other| overlap(&other.path, &new.path)) {
            let problem = format!("it overlaps the mount {}", Mount::describe(other));
            return Err(mount.refusal(problem, "give each mount a folder of its own, and none inside another"));
        }
        if earlier.len() + attachments.len() == usize::from(stored::Mount::MAX) {
            let problem = format!("a sandbox can have at most {} mounts, its snapshot's included", stored::Mount::MAX);
            return Err(mount.refusal(problem, "put several folders into one image"));
        }
        attachments.push(attachment);
    }
    Ok(attachments)
}

/// Like [`attach`], for the snapshot `name`.
pub fn attach_to(store: &Store, wanted: &[Mount], name: &str, manifest: &Manifest) -> Result<Vec<Attachment>> {
    let has_slots = manifest.format() > 1 && manifest.guest.protocol >= cinderbox_protocol::MOUNT_VERSION;
    if !wanted.is_empty() && !has_slots {
        let message = format!("the snapshot {name} is too old for --mount: a guest of format 1 has no room for disks");
        return Err(Error::invalid(message, "leave out --mount, or start from the image and save the snapshot anew"));
    }
    attach(store, wanted, manifest.guest.mounts())
}

/// Whether one of the paths is the other, or lies inside it.
pub fn overlap(one: &str, other: &str) -> bool {
    Path::new(one).starts_with(other) || Path::new(other).starts_with(one)
}

fn open(store: &Store, mount: &Mount) -> Result<Attachment> {
    let path = mount.checked_path()?;
    let folder = image::find(store, &mount.image).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            error.prefixed(format_args!("cannot mount {}", one_line(&mount.to_string()))).with_remedy(
                "store it first: `cinderbox image import DIR NAME` takes a folder, and `cinderbox image pull` an image",
            )
        }
        _ => error,
    })?;
    let stored::Image { name, len, crc32, .. } = image::info(&folder)?;
    let attachment =
        Attachment::open(stored::Mount { image: name, len, crc32, path, digest: None }, folder.join(IMAGE_FILE))?;
    if attachment.file.metadata().on("inspect", &attachment.source)?.len() != len {
        let name = &attachment.mount.image;
        return Err(Error::new(ErrorKind::Host, format!("the image {name} is damaged"), image::remedy(name)));
    }
    Ok(attachment)
}
