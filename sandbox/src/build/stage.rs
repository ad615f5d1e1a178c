//! The files of a stage: an image and some layers. They are put together only when a step needs them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Seek;
use std::rc::Rc;

use cinderbox_rootfs::Builder;
use cinderbox_snapshot::{IMAGE_FILE, Image, Snapshot};

use super::cache::{Key, Layer};
use crate::base::{Context, Error, Result, one_line};
use crate::store::image::{self, Assembly};
use crate::store::{Store, snapshots};
use crate::types::Options;

/// The stored images that a build uses. Each is opened once, so the build does not mind if its name moves on.
#[derive(Default)]
pub struct Bases(HashMap<String, Rc<Base>>);

struct Base {
    file: File,
    info: Image,
    /// No other image has had this.
    identity: String,
}

impl Bases {
    /// It pulls an image that the store lacks.
    pub fn settings(&mut self, store: &Store, name: &str, options: &Options) -> Result<Image> {
        self.open(store, name, options).map(|base| base.info.clone())
    }

    pub fn stage(&mut self, store: &Store, name: &str, options: &Options) -> Result<StageFiles> {
        let base = self.open(store, name, options)?;
        Ok(StageFiles { key: Key::of(&[&base.identity]), base: Some(base), ..StageFiles::empty() })
    }

    fn open(&mut self, store: &Store, name: &str, options: &Options) -> Result<Rc<Base>> {
        if !self.0.contains_key(name) {
            let folder = image::find_or_pull(store, &options.clone().image(name))?;
            if folder.join(image::TRIGGERS_FILE).exists() {
                let message = format!("the image {} has ONBUILD lines, which are not supported", one_line(name));
                return Err(Error::invalid(message, "start from its base image, and write those lines out"));
            }
            let (path, info) = (folder.join(IMAGE_FILE), image::info(&folder)?);
            let origin =
                image::digest(&folder).unwrap_or_else(|| folder.file_name().unwrap_or_default().display().to_string());
            let identity = format!("{origin} {} {}", info.len, info.crc32);
            self.0.insert(name.into(), Rc::new(Base { file: File::open(&path).on("open", &path)?, info, identity }));
        }
        Ok(Rc::clone(&self.0[name]))
    }
}

pub struct StageFiles {
    /// It stands for exactly these files.
    pub key: Key,
    base: Option<Rc<Base>>,
    layers: Vec<Rc<Layer>>,
    /// With the number of layers that it has.
    assembled: Option<(Assembly, usize)>,
}

impl StageFiles {
    pub fn empty() -> Self {
        Self { key: Key::of(&[]), base: None, layers: Vec::new(), assembled: None }
    }

    /// The image that the snapshot `name` has booted from, and its settings.
    pub fn under_snapshot(store: &Store, name: &str) -> Result<(Self, Image)> {
        let Snapshot { image: file, manifest, .. } = snapshots::open(store, name)?.1;
        let info = manifest.guest.image;
        let identity = format!("{} {} {}", info.name, info.len, info.crc32);
        let key = Key::of(&[&identity]);
        Ok((Self { key, base: Some(Rc::new(Base { file, info: info.clone(), identity })), ..Self::empty() }, info))
    }

    /// The length of all its layers.
    pub fn added_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.record.len).sum()
    }

    /// For a stage that begins where this one ends.
    pub fn branch(&self) -> Self {
        Self { key: self.key.clone(), base: self.base.clone(), layers: self.layers.clone(), assembled: None }
    }

    pub fn push(&mut self, layer: Layer) {
        self.key = Key::of(&[&self.key.digest(), &layer.record.id]);
        self.layers.push(layer.into());
    }

    /// Applies a new layer before it is [pushed](Self::push), so that one which no image can hold is never cached.
    pub fn try_out(&mut self, store: &Store, layer: &File) -> Result<()> {
        add_layer(&mut self.assembly(store)?.builder, layer)?;
        self.assembled.iter_mut().for_each(|(_, count)| *count += 1);
        Ok(())
    }

    pub fn assembly(&mut self, store: &Store) -> Result<&mut Assembly> {
        let assembly = self.take_assembly(store)?;
        Ok(&mut self.assembled.insert((assembly, self.layers.len())).0)
    }

    pub fn take_assembly(&mut self, store: &Store) -> Result<Assembly> {
        let (mut assembly, count) = match self.assembled.take() {
            Some(assembled) => assembled,
            None => (Assembly::new(store, self.base.as_ref().map(|base| (&base.file, &base.info)))?, 0),
        };
        self.layers[count..].iter().try_for_each(|layer| add_layer(&mut assembly.builder, &layer.file))?;
        Ok(assembly)
    }
}

pub fn add_layer(builder: &mut Builder, mut layer: &File) -> Result<()> {
    layer.rewind().to("read a layer")?;
    Ok(builder.add_layer(&mut layer)?)
}
