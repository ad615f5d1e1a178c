//! Builds the guest kernel and the default image, from recipes that are embedded in the library.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use cinderbox_rootfs::Builder;
use cinderbox_rootfs::source::{Imported, Reference, Remote, Work};
use cinderbox_snapshot::{IMAGE_FILE, Image};

use super::{Store, embedded, image, installed, staging};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::image::ImageOptions;
use crate::store::staging::Staging;
use crate::types::{DEFAULT_IMAGE, SET_USER};

/// A script, and the files that it expects beside it.
pub type Recipe = &'static [(&'static str, &'static str)];

const KERNEL: Recipe = &[
    ("build", include_str!("../../../kernel-config/build")),
    ("guest.config", include_str!("../../../kernel-config/guest.config")),
    ("page_reporting.c", include_str!("../../../kernel-config/page_reporting.c")),
];
const IMAGE: Recipe = &[("build-default", include_str!("../../../rootfs/build-default"))];
/// Beside the default image: what it was made from, and its stamp.
pub const ORIGIN_FILE: &str = "origin";
/// With this status, a recipe prints the packages that it lacks.
const LACKS_TOOLS: i32 = 69;
const REFERENCE_VARIABLE: &str = "CINDERBOX_DEFAULT_IMAGE";
/// Debian 12 too, and with most of the programs of the recipe's image.
const PUBLIC_IMAGE: &str = "python:3.12-bookworm";

/// What shows that the default image is as it was installed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// Its [`stamp`], which is all that a start can afford.
    Stamp,
    Checksum,
}

impl Store {
    /// Puts the guest kernel and the default image into the store, and builds them first unless they are in the
    /// user's cache or came with the program. The builds take minutes, and write their progress to standard error.
    ///
    /// The image comes from a registry instead if Debian's tools are missing, or `CINDERBOX_DEFAULT_IMAGE` names one.
    /// `options` are for that pull.
    pub fn setup(&self, options: &ImageOptions) -> Result<()> {
        staging::sweep(self);
        embedded::remove_damaged(self);
        let package = installed::folder(self);
        match &package {
            Some(package) => installed::take_kernel(self, package)?,
            None => self.install_kernel(&built("the guest kernel", &self.follow(KERNEL)?)?)?,
        }
        match env::var_os(REFERENCE_VARIABLE).filter(|reference| !reference.is_empty()) {
            Some(reference) => self.pull_default_image(&reference.to_string_lossy(), REFERENCE_VARIABLE, options),
            None if let Some(package) = &package => installed::take_image(self, package, Proof::Checksum, options),
            None => self.build_default_image(IMAGE, PUBLIC_IMAGE, options),
        }
    }

    pub(crate) fn write_out(&self, recipe: Recipe) -> Result<Staging> {
        let staging = Staging::new(self)?;
        for (name, text) in recipe {
            fs::write(staging.path().join(name), text).on("write to", &staging.path())?;
        }
        Ok(staging)
    }

    fn follow(&self, recipe: Recipe) -> Result<Output> {
        let staging = self.write_out(recipe)?;
        Command::new("bash").arg(staging.path().join(recipe[0].0)).stderr(Stdio::inherit()).output().to("start bash")
    }

    fn build_default_image(&self, recipe: Recipe, fallback: &str, options: &ImageOptions) -> Result<()> {
        let output = self.follow(recipe)?;
        if output.status.code() == Some(LACKS_TOOLS) {
            let packages = String::from_utf8_lossy(output.stdout.trim_ascii_end());
            return self.pull_default_image(fallback, &format!("building it needs Debian's {packages}"), options);
        }
        let tarball = &built("the default image", &output)?;
        let origin = format!("{} {:?} {}", tarball.display(), stamp(tarball), env!("CARGO_PKG_VERSION"));
        self.install_default_image(&origin, Proof::Checksum, options, |builder, _| {
            match builder.add_layer(&mut File::open(tarball).on("open", tarball)?).map_err(Error::from) {
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    Err(error.with_remedy(format!("remove {}, and run `cinderbox setup` again", tarball.display())))
                }
                outcome => outcome.map(|()| Imported::default()),
            }
        })
    }

    /// Asks the registry nothing if the image came from `reference` already.
    fn pull_default_image(&self, reference: &str, reason: &str, options: &ImageOptions) -> Result<()> {
        let pulled = image::outside_any_runtime(|| {
            let reference = Reference::parse(reference)?;
            self.install_default_image(&reference.to_string(), Proof::Checksum, options, |builder, work| {
                let _ = writeln!(io::stderr(), "Pulling {reference} as the default image...");
                let config = Remote::resolve(&reference, options.registry_settings())?.add_to(builder, work)?;
                builder.add_user("user", 1000)?;
                // With its user added, it is not what the registry's digest stands for.
                Ok(Imported { config, digest: None })
            })
        });
        pulled
            .map_err(|error| error.prefixed(format_args!("cannot pull {reference:?} as the default image ({reason})")))
    }

    /// Does nothing if the default image came from `origin`, and is whole by this `proof`.
    pub(crate) fn install_default_image(
        &self,
        origin: &str,
        proof: Proof,
        options: &ImageOptions,
        fill: impl FnOnce(&mut Builder, &Work) -> Result<Imported>,
    ) -> Result<()> {
        let record = |folder: &Path| format!("{origin}\n{:?}\n", stamp(&folder.join(IMAGE_FILE)));
        let is_current = |folder: PathBuf| {
            fs::read_to_string(folder.join(ORIGIN_FILE)).is_ok_and(|found| found == record(&folder))
                // The first release's lacks some settings.
                && image::info(&folder).is_ok_and(|info| info.entrypoint_len.is_some())
                && (proof == Proof::Stamp || image::is_whole(self, &folder))
        };
        if image::find(self, DEFAULT_IMAGE).is_ok_and(is_current) {
            return Ok(());
        }
        let (staging, mut info) = image::convert(self, options, fill)?;
        let folder = staging.path();
        fs::write(folder.join(ORIGIN_FILE), record(&folder)).on("write to", &folder)?;
        for (prefix, default) in [("LANG=", "LANG=C.UTF-8"), ("SHELL=", "SHELL=/bin/bash"), ("USER=", SET_USER)] {
            if !info.env.iter().any(|variable| variable.starts_with(prefix) || variable == default) {
                info.env.push(default.into());
            }
        }
        image::install(
            self,
            &staging,
            Image { name: DEFAULT_IMAGE.into(), command: vec!["bash".into()], entrypoint_len: Some(0), ..info },
        )
    }
}

/// The file that a recipe built.
fn built(what: &str, output: &Output) -> Result<PathBuf> {
    if !output.status.success() {
        let remedy = "mend what the lines above name, and run `cinderbox setup` again";
        return Err(Error::new(ErrorKind::Host, format!("cannot build {what}"), remedy));
    }
    Ok(OsStr::from_bytes(output.stdout.trim_ascii_end()).into())
}

pub fn copy_with_time(from: &Path, to: &Path) -> Result<()> {
    let modified = fs::metadata(from).and_then(|metadata| metadata.modified()).on("read", from)?;
    fs::copy(from, to).on("write", to)?;
    File::open(to).and_then(|copy| copy.set_modified(modified).and_then(|()| copy.sync_all())).on("write", to)
}

/// A file's length and time. Whole seconds, because not every file system keeps more.
pub fn stamp(path: &Path) -> Option<(u64, i64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.len(), metadata.mtime()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The real recipe runs with an empty cache and no program but `sha256sum`. The fallback is no reference, so that
    /// the pull ends before it reaches any host.
    #[test]
    fn without_debians_tools_the_image_comes_from_a_registry() {
        const BARE: &str = r#"cd "${0%/*}"; ln -s "$(type -P sha256sum)" .
            XDG_CACHE_HOME=$PWD PATH=$PWD exec "$BASH" build-default"#;
        const RECIPE: Recipe = &[("bare", BARE), IMAGE[0]];
        let folder = tempfile::tempdir().unwrap();
        let store = Store::at(folder.path()).unwrap();
        let error =
            store.build_default_image(RECIPE, "no reference", &ImageOptions::default()).unwrap_err().to_string();
        assert!(error.contains("cannot pull \"no reference\"") && error.contains("Debian's mmdebstrap"), "{error}");
    }
}
