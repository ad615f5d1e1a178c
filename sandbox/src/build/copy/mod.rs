//! Makes the layer of a COPY, an ADD or a WORKDIR, on the host. No path in an image ever names a file of the host's.

pub mod owner;
pub mod sources;

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};

use cinderbox_rootfs::{Entry, Kind, read_entries, split_path};

use self::sources::Match;
use super::archive;
use super::plan::{Copy, Source};
use super::tree::{self, Item, Tree, join, new_entry, resolve, shown, split_last};
use crate::base::{Error, Result};

/// Writes the layer that `copy` adds to `image`.
pub fn write(layer: &mut dyn Write, copy: &Copy, from: &mut dyn Tree, image: &mut dyn Tree) -> Result<()> {
    let destination = resolve(image, copy.destination.as_bytes())?;
    let mut copier = Copier::new(layer, image, copy.owner.as_deref(), copy.permissions)?;
    let matches = copy.sources.iter().map(|source| matches(from, source)).collect::<Result<Vec<_>>>()?;
    let count = copy
        .sources
        .iter()
        .zip(&matches)
        .map(|(source, found)| found.len() + usize::from(matches!(source, Source::Inline { .. })));
    let is_folder = copy.destination.ends_with('/') || count.sum::<usize>() > 1 || copier.is_folder(&destination)?;
    let place_of = |name: &[u8]| if is_folder { join(&destination, name) } else { destination.clone() };
    for (source, found) in copy.sources.iter().zip(matches) {
        if let Source::Inline { name, contents } = source {
            let entry = new_entry(place_of(name.as_bytes()), Kind::File { size: contents.len() as u64 }, 0o644, (0, 0));
            copier.add(entry, &mut contents.as_bytes())?;
        }
        for Match { name, path } in found {
            let kind = tree::kind(from, &path)?;
            if kind == Some(Kind::Folder) {
                copier.make_folder(&destination)?;
                copier.add_tree(from, &path, &destination, false)?;
                continue;
            }
            if copy.unpacks
                && matches!(kind, Some(Kind::File { .. }))
                && let Some(mut tar) = archive::open(from.open(&path)?)
            {
                let unpacked = copier.unpack(&mut tar, &destination);
                unpacked.map_err(|error| error.prefixed(format_args!("cannot unpack {}", shown(&path))))?;
                continue;
            }
            copier.add_tree(from, &path, &place_of(&name), true)?;
        }
    }
    Ok(())
}

/// Those of a source that is not written out in the Dockerfile.
pub fn matches(from: &mut dyn Tree, source: &Source) -> Result<Vec<Match>> {
    match source {
        Source::Path(path) => sources::matches(from, path),
        Source::Inline { .. } => Ok(Vec::new()),
    }
}

pub struct Copier<'a> {
    layer: &'a mut dyn Write,
    /// As it is before the layer.
    image: &'a mut dyn Tree,
    owner: Option<(u32, u32)>,
    permissions: Option<u16>,
    /// Those that the layer has.
    folders: HashSet<Vec<u8>>,
}

impl<'a> Copier<'a> {
    pub fn new(
        layer: &'a mut dyn Write,
        image: &'a mut dyn Tree,
        owner: Option<&str>,
        permissions: Option<u16>,
    ) -> Result<Self> {
        let owner = owner.map(|owner| owner::look_up(image, owner)).transpose()?;
        Ok(Self { layer, image, owner, permissions, folders: HashSet::new() })
    }

    /// Adds what `path` lacks. Folders that are there keep their status.
    pub fn make_folder(&mut self, path: &[u8]) -> Result<()> {
        if self.folders.contains(path) {
            return Ok(());
        }
        let mut folder = Vec::new();
        for name in split_path(&resolve(self.image, path)?)? {
            folder = join(&folder, name);
            if self.is_folder(&folder)? {
                continue;
            } else if self.image.item(&folder)?.is_some() {
                return Err(Error::invalid(
                    format!("/{} is not a folder", shown(&folder)),
                    "choose another destination",
                ));
            }
            self.folders.insert(folder.clone());
            tree::write(
                self.layer,
                new_entry(folder.clone(), Kind::Folder, 0o755, self.owner.unwrap_or_default()),
                &mut io::empty(),
            )?;
        }
        Ok(())
    }

    /// Copies what is below `source`, and if `with_top` that itself too.
    pub fn add_tree(&mut self, from: &mut dyn Tree, source: &[u8], destination: &[u8], with_top: bool) -> Result<()> {
        let mut first_names = HashMap::new();
        tree::walk(from, source, &mut |below, Item { mut entry, identity }, contents| {
            entry.path = join(destination, below);
            if entry.kind != Kind::Folder
                && let first = first_names.entry(identity).or_insert_with(|| entry.path.clone())
                && *first != entry.path
            {
                entry.kind = Kind::HardLink { target: first.clone() };
            }
            if with_top || !below.is_empty() { self.add(entry, contents) } else { Ok(()) }
        })
    }

    fn unpack(&mut self, tar: &mut dyn Read, destination: &[u8]) -> Result<()> {
        self.make_folder(destination)?;
        read_entries(tar, |mut entry, contents| {
            tree::move_into(destination, &mut entry)?;
            if entry.path == destination { Ok(()) } else { self.add(entry, contents) }
        })
    }

    pub fn add(&mut self, mut entry: Entry, contents: &mut dyn Read) -> Result<()> {
        let (parent, name) = split_last(&entry.path);
        self.make_folder(parent)?;
        let place = join(&resolve(self.image, parent)?, name);
        match (&entry.kind, tree::kind(self.image, &place)?) {
            // Copying a `bin` must not replace the link from there to `usr/bin`.
            (Kind::Folder, Some(Kind::Symlink { .. })) if self.leads_to_folder(&place) => return Ok(()),
            (Kind::Folder, _) => drop(self.folders.insert(entry.path.clone())),
            (Kind::Symlink { .. }, _) | (_, None) => {}
            (_, Some(Kind::Folder)) => {
                let message = format!("a file cannot replace the folder /{}", shown(&place));
                return Err(Error::invalid(
                    message,
                    "remove the folder in an earlier step, or choose another destination",
                ));
            }
            _ => {}
        }
        (entry.status.uid, entry.status.gid) = self.owner.unwrap_or((entry.status.uid, entry.status.gid));
        entry.status.permissions = self.permissions.unwrap_or(entry.status.permissions);
        tree::write(self.layer, entry, contents)
    }

    /// How many the layer has, with those that its paths imply.
    pub fn folder_count(&self) -> usize {
        self.folders.len()
    }

    pub fn is_folder(&mut self, path: &[u8]) -> Result<bool> {
        Ok(self.folders.contains(path) || tree::kind(self.image, path)? == Some(Kind::Folder))
    }

    fn leads_to_folder(&mut self, link: &[u8]) -> bool {
        resolve(self.image, link).and_then(|path| self.is_folder(&path)).unwrap_or(false)
    }
}
