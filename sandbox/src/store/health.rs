//! Checks whether a store has what a sandbox needs.

use std::fs;

use cinderbox_snapshot::IMAGE_FILE;

use super::{Store, image, installed};
use crate::base::{Context, Error, ErrorKind, Result, format_size};
use crate::types::{Check, DEFAULT_IMAGE, Options, Verdict};

impl Store {
    pub(crate) fn check_store(&self) -> [Check; 3] {
        let adopted = installed::adopt(self, &Options::default());
        [
            Check::new("kernel", Verdict::Failure, adopted.and_then(|_| self.check_kernel())),
            Check::new("image", Verdict::Failure, self.check_image()),
            Check::new("space", Verdict::Warning, self.check_space()),
        ]
    }

    fn check_kernel(&self) -> Result<String> {
        self.open_kernel(None).map(|_| self.kernel().display().to_string())
    }

    fn check_image(&self) -> Result<String> {
        let folder = image::find(self, DEFAULT_IMAGE)?;
        let (expected, path) = (image::info(&folder)?.len, folder.join(IMAGE_FILE));
        match fs::metadata(&path).on("inspect", &path)?.len() == expected {
            true => Ok(format!("default, {}", format_size(expected))),
            false => Err(Error::new(ErrorKind::Host, "the default image is damaged", "run `cinderbox setup` again")),
        }
    }

    fn check_space(&self) -> Result<String> {
        const COMFORTABLE: u64 = 1 << 30;
        let folder = self.root().ancestors().find(|path| path.exists()).unwrap_or(self.root());
        let space = rustix::fs::statvfs(folder).on("inspect", folder)?;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        let found = format!("{} free for {}", format_size(free), self.root().display());
        match free >= COMFORTABLE {
            true => Ok(found),
            false => Err(Error::new(ErrorKind::Host, format!("only {found}"), "free some, or move CINDERBOX_HOME")),
        }
    }
}
