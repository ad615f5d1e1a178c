//! Builds the guest kernel and the default image, from recipes that travel inside the library.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cinderbox_rootfs::Builder;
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
/// Beside the default image: what it was made from, and its stamp.
const ORIGIN_FILE: &str = "origin";

impl Store {
    /// Puts the guest kernel and the default image into the store, and builds them first unless they are in the
    /// user's cache. The builds take minutes, and write their progress to standard error.
    pub fn setup(&self) -> Result<()> {
        staging::sweep(self)?;
        self.install_kernel(&self.build("the guest kernel", KERNEL)?)?;
        self.convert_default_image(&self.build("the default image", IMAGE)?)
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
        if stamp(built).is_some() && stamp(built) == stamp(&self.kernel()) {
            return Ok(());
        }
        let staging = Staging::new(self)?;
        let copy = staging.path().join("vmlinux");
        copy_with_time(built, &copy)?;
        self.folder("kernel")?;
        fs::rename(&copy, self.kernel()).on("create", &self.kernel())
    }

    fn convert_default_image(&self, tarball: &Path) -> Result<()> {
        let origin = format!("{} {:?} {}", tarball.display(), stamp(tarball), env!("CARGO_PKG_VERSION"));
        self.install_default_image(&origin, |builder, _| {
            builder.add_layer(&mut File::open(tarball).on("open", tarball)?).map_err(|error| {
                let remedy = format!("remove {}, and run `cinderbox setup` again", tarball.display());
                match error.kind {
                    cinderbox_rootfs::ErrorKind::Invalid => Error::new(ErrorKind::Host, error.message, remedy),
                    _ => Error::new(ErrorKind::Host, error.message, error.remedy),
                }
            })?;
            Ok(Image::default())
        })
    }

    /// Does nothing if the default image came from `origin` and is untouched. `fill` gets a folder for its own use.
    fn install_default_image(
        &self,
        origin: &str,
        fill: impl FnOnce(&mut Builder, &Path) -> Result<Image>,
    ) -> Result<()> {
        let record = |folder: &Path| format!("{origin}\n{:?}\n", stamp(&folder.join(IMAGE_FILE)));
        let is_current = |folder: PathBuf| {
            fs::read_to_string(folder.join(ORIGIN_FILE)).is_ok_and(|found| found == record(&folder))
                && image::info(&folder).is_ok()
        };
        if image::find(self, image::DEFAULT).is_ok_and(is_current) {
            return Ok(());
        }
        let staging = Staging::new(self)?;
        let (folder, path) = (staging.path(), staging.path().join(IMAGE_FILE));
        let mut builder = Builder::new(File::create_new(&path).on("create", &path)?);
        let mut info = fill(&mut builder, &folder)?;
        builder.finish().map_err(|error| Error::new(ErrorKind::Host, error.message, error.remedy))?;
        fs::write(folder.join(ORIGIN_FILE), record(&folder)).on("write to", &folder)?;
        if !info.env.iter().any(|variable| variable.starts_with("LANG=")) {
            info.env.push("LANG=C.UTF-8".into());
        }
        image::install(self, &staging, Image { name: image::DEFAULT.into(), command: vec!["bash".into()], ..info })
    }
}

fn copy_with_time(from: &Path, to: &Path) -> Result<()> {
    let modified = fs::metadata(from).and_then(|metadata| metadata.modified()).on("read", from)?;
    fs::copy(from, to).on("write", to)?;
    File::open(to).and_then(|copy| copy.set_modified(modified).and_then(|()| copy.sync_all())).on("write", to)
}

/// A file's length and time. Whole seconds, because not every file system keeps more.
fn stamp(path: &Path) -> Option<(u64, i64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.len(), metadata.mtime()))
}
