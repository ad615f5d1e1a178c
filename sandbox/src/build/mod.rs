//! Image builds. [`dockerfile`] makes a [`plan`], and the [`engine`] carries that out, without knowing its origin.
//! [`steps`] drives the same engine for a server's clients.
//!
//! Each step yields a layer, which the [`cache`] keeps. The host makes those of a [`copy`] itself. A [`run`] boots
//! the layers so far, and asks the guest what has changed.

mod archive;
mod cache;
mod cancellation;
mod context;
mod copy;
mod dockerfile;
mod engine;
mod holes;
mod log;
mod options;
mod patterns;
mod plan;
mod run;
mod run_mounts;
mod stage;
pub mod steps;
#[cfg(test)]
mod tests;
mod tree;

use std::path::{Path, PathBuf};

pub use self::cache::remove_all as remove_cache;
use self::context::Context;
use self::engine::Engine;
pub use self::options::BuildOptions;
use self::patterns::Ignore;
use self::stage::Bases;
use crate::base::{Error, ErrorKind, Result, text_file};
use crate::store::image::{self, ImageInfo};
use crate::store::{Store, installed, staging};

impl Store {
    /// Builds the Dockerfile in the folder `context`, and stores the result in place of any image called `name`.
    ///
    /// Each RUN line gets a sandbox of its own. Steps are cached until [`collect_garbage`](Self::collect_garbage).
    pub fn build_image(&self, context: impl AsRef<Path>, name: &str, options: &BuildOptions) -> Result<ImageInfo> {
        let (folder, name) = (context.as_ref(), image::own_name(name)?);
        let machine = options.checked_machine()?;
        let context = Context::open(folder, self)?;
        let file = options.dockerfile.clone().map_or_else(|| find_dockerfile(folder), Ok)?;
        let context = context.ignoring(read_ignore(folder, &file)?);
        let request = dockerfile::Request {
            name: &file.file_name().unwrap_or_default().to_string_lossy(),
            text: &read_text(&file)?,
            build_args: &options.build_args,
            target: options.target.as_deref(),
        };
        installed::adopt(self, &machine)?;
        let mut bases = Bases::default();
        let (plan, warnings) = dockerfile::plan(&request, &mut |name| bases.settings(self, name, &machine))?;
        machine.warn(&warnings);
        // An interrupted build may have left gigabytes.
        staging::sweep(self);
        Engine::new(self, options, &machine, context, bases).build(&plan, &name)?;
        self.image(&name)
    }
}

fn find_dockerfile(folder: &Path) -> Result<PathBuf> {
    let mut usual = ["Dockerfile", "Containerfile", "dockerfile"].into_iter().map(|name| folder.join(name));
    usual.find(|path| path.exists()).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format!("there is no Dockerfile in {}", folder.display()), "name one with -f")
    })
}

fn read_ignore(folder: &Path, dockerfile: &Path) -> Result<Ignore> {
    let usual = [
        dockerfile.with_added_extension("dockerignore"),
        folder.join(".dockerignore"),
        folder.join(".containerignore"),
    ];
    match usual.iter().find(|path| path.exists()) {
        Some(path) => Ignore::parse(&path.file_name().unwrap_or_default().to_string_lossy(), &read_text(path)?),
        None => Ok(Ignore::default()),
    }
}

/// A comment may be in any encoding. Anywhere else, replacing a byte would change what is built.
fn read_text(path: &Path) -> Result<String> {
    let bytes = text_file::read(path)?;
    let is_broken = |line: &[u8]| str::from_utf8(line).is_err() && !line.trim_ascii_start().starts_with(b"#");
    match bytes.split(|byte| *byte == b'\n').position(is_broken) {
        Some(index) => Err(Error::invalid(
            format!("{}:{}: this line is not UTF-8", path.display(), index + 1),
            "save the file as UTF-8",
        )),
        None => Ok(String::from_utf8_lossy(&bytes).into_owned()),
    }
}
