//! Checks whether a store has what a sandbox needs.

use super::{Store, embedded, image, installed};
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
        self.open_kernel(None)?;
        embedded::remove_damaged(self);
        self.verify_kernel().map(|()| self.kernel().display().to_string())
    }

    fn check_image(&self) -> Result<String> {
        let removed = match self.verify_image(DEFAULT_IMAGE)? {
            0 => String::new(),
            count => format!("; damaged templates removed: {count}"),
        };
        Ok(format!("default, {}{removed}", format_size(image::info(&image::find(self, DEFAULT_IMAGE)?)?.len)))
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
