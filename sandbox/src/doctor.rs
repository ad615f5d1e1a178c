//! Checks whether this host and store can run sandboxes. It starts no guest.

use std::fs;

use cinderbox_snapshot::IMAGE_FILE;
use serde::Serialize;

use crate::error::Context;
use crate::{Error, ErrorKind, Result, Store, format_size, host, image, start};

/// One finding of [`Store::doctor`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    /// What was found, and for a problem its remedy. It is safe to print.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    Ok,
    /// Sandboxes run, but less well than they could.
    Warning,
    /// No sandbox runs until it is mended.
    Failure,
}

impl Check {
    fn new(name: &'static str, if_not: Verdict, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self { name, verdict: Verdict::Ok, detail: crate::printable(detail.as_bytes()) },
            Err(error) => Self { name, verdict: if_not, detail: error.to_string() },
        }
    }
}

impl Store {
    pub fn doctor(&self) -> Vec<Check> {
        let virtualization = match host::has_virtualization() {
            true => Ok("the CPU has hardware virtualization".into()),
            false => Err(host::no_kvm("the CPU offers neither VT-x nor AMD-V", host::NO_VIRTUALIZATION)),
        };
        let backend = if host::is_pvm() { Err(host::pvm_error()) } else { Ok("not PVM".into()) };
        let mut checks = vec![
            Check::new("virtualization", Verdict::Failure, virtualization),
            Check::new("kvm", Verdict::Failure, host::open_kvm(true).map(|_| "/dev/kvm can be opened".into())),
            Check::new("backend", Verdict::Failure, backend),
            Check::new("jail", Verdict::Warning, crate::jail::check()),
        ];
        checks.extend(self.check_store());
        checks
    }

    /// Like [`doctor`](Self::doctor), for emulated runs.
    #[doc(hidden)]
    pub fn doctor_emulated(&self) -> Vec<Check> {
        let emulator = crate::emulated::prepare(self).map(|()| "QEMU and the emulated host's kernel are there".into());
        [Check::new("emulator", Verdict::Failure, emulator)].into_iter().chain(self.check_store()).collect()
    }

    fn check_store(&self) -> [Check; 3] {
        let adopted = crate::installed::adopt(self, &crate::Options::default());
        [
            Check::new("kernel", Verdict::Failure, adopted.and_then(|_| self.check_kernel())),
            Check::new("image", Verdict::Failure, self.check_image()),
            Check::new("space", Verdict::Warning, self.check_space()),
        ]
    }

    fn check_kernel(&self) -> Result<String> {
        start::open_kernel(self, None).map(|_| self.kernel().display().to_string())
    }

    fn check_image(&self) -> Result<String> {
        let folder = image::find(self, image::DEFAULT)?;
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
