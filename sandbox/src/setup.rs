//! Builds the guest kernel and the default image, from recipes that travel inside the library.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cinderbox_snapshot::{IMAGE_FILE, Image};

use crate::error::Context;
use crate::staging::{self, Staging};
use crate::{Error, ErrorKind, Result, Store, image};

/// A script, and the files that it expects beside it.
type Recipe = &'static [(&'static str, &'static str)];

const KERNEL: Recipe = &[
    ("build", include_str!("../../kernel-config/build")),
    ("guest.config", include_str!("../../kernel-config/guest.config")),
];
const IMAGE: Recipe = &[("build-default", include_str!("../../rootfs/build-default"))];

impl Store {
    /// Puts the guest kernel and the default image into the store, and builds them first unless they are in the
    /// user's cache. The builds take minutes, and write their progress to standard error.
    pub fn setup(&self) -> Result<()> {
        staging::sweep(self)?;
        self.install_kernel(&self.build("the guest kernel", KERNEL)?)?;
        self.install_default_image(&self.build("the default image", IMAGE)?)
    }

    /// Returns the file that the recipe built.
    fn build(&self, what: &str, recipe: Recipe) -> Result<PathBuf> {
        let staging = Staging::new(self)?;
        for (name, text) in recipe {
            fs::write(staging.path().join(name), text).on("write to", &staging.path())?;
        }
        let mut bash = Command::new("bash");
        let output = bash.arg(staging.path().join(recipe[0].0)).stderr(Stdio::inherit()).output().to("start bash")?;
        if !output.status.success() {
            let remedy = "mend what the lines above name, and run `cinderbox setup` again";
            return Err(Error::new(ErrorKind::Host, format!("cannot build {what}"), remedy));
        }
        Ok(OsStr::from_bytes(output.stdout.trim_ascii_end()).into())
    }

    fn install_kernel(&self, built: &Path) -> Result<()> {
        if is_copy(built, &self.kernel()) {
            return Ok(());
        }
        let staging = Staging::new(self)?;
        let copy = staging.path().join("vmlinux");
        copy_with_time(built, &copy)?;
        self.folder("kernel")?;
        fs::rename(&copy, self.kernel()).on("create", &self.kernel())
    }

    fn install_default_image(&self, built: &Path) -> Result<()> {
        let installed = image::find(self, image::DEFAULT);
        if installed.is_ok_and(|folder| is_copy(built, &folder.join(IMAGE_FILE)) && image::info(&folder).is_ok()) {
            return Ok(());
        }
        let staging = Staging::new(self)?;
        copy_with_time(built, &staging.path().join(IMAGE_FILE))?;
        let (env, command) = (vec!["LANG=C.UTF-8".into()], vec!["bash".into()]);
        image::install(self, &staging, Image { name: image::DEFAULT.into(), env, command, ..Image::default() })
    }
}

fn copy_with_time(from: &Path, to: &Path) -> Result<()> {
    let modified = fs::metadata(from).and_then(|metadata| metadata.modified()).on("read", from)?;
    fs::copy(from, to).on("write", to)?;
    File::open(to).and_then(|copy| copy.set_modified(modified).and_then(|()| copy.sync_all())).on("write", to)
}

/// Whole seconds, because not every file system keeps more.
fn is_copy(original: &Path, copy: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let stamp = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.len(), metadata.mtime()));
    stamp(original).is_some() && stamp(original) == stamp(copy)
}
