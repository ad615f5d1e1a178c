//! The mounts of a RUN line. Their contents go into a hidden folder of the image that its guest boots, and no further.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use cinderbox_protocol::layer::{HIDDEN, WHITEOUT};
use cinderbox_rootfs::{Builder, Kind, read_entries};

use super::cache::{self, Key};
use super::copy::{Copier, sources};
use super::engine::Inputs;
use super::holes::Holes;
use super::plan::{FileStatus, Run, RunMount};
use super::stage::add_layer;
use super::tree::{self, join, new_entry, resolve, split_last};
use crate::base::{Context, Error, Result, one_line};
use crate::store::Store;
use crate::store::image::Assembly;
use crate::types::{Options, Secret};

#[derive(Default)]
pub struct Mounts {
    /// For the agent's command that mounts them.
    pub arguments: Vec<OsString>,
    /// For secrets.
    pub variables: Vec<(OsString, OsString)>,
    /// The hidden folders to keep for later builds.
    pub caches: Vec<(String, Key)>,
}

impl Mounts {
    /// Makes `image` ready to boot, with the mounts' contents, their mount points and the working folder.
    pub fn prepare(
        store: &Store,
        run: &Run,
        machine: &Options,
        inputs: &mut Inputs,
        image: &mut Assembly,
    ) -> Result<Self> {
        let mut mounts = Self::default();
        image.preview(|builder| {
            builder.make_folder(run.workdir.as_deref().unwrap_or_default().as_bytes())?;
            for (index, mount) in run.mounts.iter().enumerate() {
                let layer = Holes::buffered(store.scratch_file()?);
                let mut contents = Contents { name: index.to_string(), layer, builder };
                mounts.add(mount, &mut contents, store, machine, inputs)?;
                contents.layer.flush().to("write a mount's files")?;
                add_layer(contents.builder, &contents.layer.get_ref().0)?;
            }
            Ok(())
        })?;
        // One inside another would otherwise be hidden.
        mounts.arguments.as_chunks_mut().0.sort_by(|[.., one]: &[_; 3], [.., other]| one.cmp(other));
        Ok(mounts)
    }

    fn add(
        &mut self,
        mount: &RunMount,
        contents: &mut Contents,
        store: &Store,
        machine: &Options,
        inputs: &mut Inputs,
    ) -> Result<()> {
        let (target, is_folder, is_writable) = match mount {
            RunMount::Tmpfs { target, size } => {
                contents.add_mount_point(target, true)?;
                self.arguments.extend([
                    "tmpfs".into(),
                    size.map(|size| format!("size={size}")).unwrap_or_default().into(),
                    target.into(),
                ]);
                return Ok(());
            }
            RunMount::Bind { from, source, target, is_writable } => {
                let (from, place) = (inputs.tree(from)?, contents.place());
                let source = sources::exactly(from, source.as_bytes())?;
                Copier::new(&mut contents.layer, contents.builder, None, None)?
                    .add_tree(from, &source, &place, true)?;
                (target, tree::kind(from, &source)? == Some(Kind::Folder), *is_writable)
            }
            RunMount::Cache { id, target, is_writable, status } => {
                let key = cache_key(id, *status);
                contents.add(Kind::Folder, *status, "")?;
                if let Some(kept) = cache::find(store, &key) {
                    contents.add_kept(kept.file)?;
                }
                self.caches.extend(is_writable.then(|| (contents.name.clone(), key)));
                (target, true, *is_writable)
            }
            RunMount::Secret { id, target, variable, is_required, status } => {
                let Some(placeholder) = placeholder(machine, id, *is_required)? else { return Ok(()) };
                self.variables.extend(variable.iter().map(|name| (name.into(), placeholder.clone().into())));
                let Some(target) = target else { return Ok(()) };
                contents.add(Kind::File { size: placeholder.len() as u64 }, *status, &placeholder)?;
                (target, false, false)
            }
            RunMount::Script { target, contents: text } => {
                contents.add(
                    Kind::File { size: text.len() as u64 },
                    FileStatus { permissions: 0o755, uid: 0, gid: 0 },
                    text,
                )?;
                (target, false, false)
            }
        };
        self.arguments.extend([if is_writable { "rw" } else { "ro" }, &contents.name, target].map(OsString::from));
        contents.add_mount_point(target, is_folder)
    }
}

pub fn cache_key(id: &str, status: FileStatus) -> Key {
    Key::of(&["cache mount", id, &format!("{status:?}")])
}

/// That of the granted secret whose variable is `id`, in either case and with dashes for underscores.
fn placeholder(machine: &Options, id: &str, is_required: bool) -> Result<Option<String>> {
    let secrets = Secret::with_one_prefix_each(&machine.grants.secrets);
    let similar = || secrets.iter().find(|secret| secret.variable().eq_ignore_ascii_case(&id.replace('-', "_")));
    match secrets.iter().find(|secret| secret.variable() == id).or_else(similar) {
        None if is_required => {
            let id = one_line(id);
            Err(Error::invalid(format!("the secret {id} is not granted"), format!("add --secret {id}@HOST")))
        }
        found => Ok(found.map(|secret| secret.placeholder())),
    }
}

/// The layer that holds one mount's files.
struct Contents<'a> {
    name: String,
    layer: BufWriter<Holes>,
    builder: &'a mut Builder,
}

impl Contents<'_> {
    fn place(&self) -> Vec<u8> {
        join(HIDDEN.as_bytes(), self.name.as_bytes())
    }

    fn add(&mut self, kind: Kind, FileStatus { permissions, uid, gid }: FileStatus, text: &str) -> Result<()> {
        let entry = new_entry(self.place(), kind, permissions, (uid, gid));
        tree::write(&mut self.layer, entry, &mut text.as_bytes())
    }

    /// A guest wrote `kept`. Whatever it names outside its folder, by a link, reaches only this step's guest.
    fn add_kept(&mut self, mut kept: File) -> Result<()> {
        let place = self.place();
        kept.rewind().to("read a cache mount")?;
        let added = read_entries(&mut kept, |mut entry, contents| {
            // It stands for a socket.
            if split_last(&entry.path).1.starts_with(WHITEOUT) {
                return Ok(());
            }
            tree::move_into(&place, &mut entry)?;
            tree::write(&mut self.layer, entry, contents)
        });
        added.map_err(|error| error.with_remedy("empty the build cache with `cinderbox gc`"))
    }

    /// If the guest made it, it would count as a change.
    fn add_mount_point(&mut self, target: &str, is_folder: bool) -> Result<()> {
        let path = resolve(self.builder, target.as_bytes())?;
        if self.builder.entry(&path).is_some() {
            return Ok(());
        }
        let kind = if is_folder { Kind::Folder } else { Kind::File { size: 0 } };
        tree::write(&mut self.layer, new_entry(path, kind, 0o755, (0, 0)), &mut io::empty())
    }
}
