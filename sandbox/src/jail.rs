//! Which layers of the monitor's jail a host allows.

use cinderbox_vmm::control::Command;
use cinderbox_vmm::jail::Layers;
use serde::Serialize;

use crate::monitor::Monitor;
use crate::{Error, ErrorKind, Options, Result};

/// The layers that are in force around a monitor. `docs/security.md` says what each prevents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Jail {
    /// An allow-list of system calls, no capabilities and `no_new_privs`. No monitor starts without them.
    pub seccomp: bool,
    pub not_root: bool,
    /// User and mount namespaces of its own, with an empty root folder.
    pub namespaces: bool,
    pub landlock: bool,
}

impl From<Layers> for Jail {
    fn from(Layers { not_root, namespaces, landlock }: Layers) -> Self {
        Self { seccomp: true, not_root, namespaces, landlock }
    }
}

/// Jails a monitor that runs no guest, and describes the result. A missing layer is an error.
pub fn check() -> Result<String> {
    let layers =
        Monitor::spawn(None, &Command::Probe, &[], Options::default().limits(), false)?.wait(|state| state.jail)?;
    let all = [
        (layers.not_root, "not root", "start cinderbox as an ordinary user, or map the user 65534 into its namespace"),
        (
            layers.namespaces,
            "namespaces",
            "allow user namespaces: see the sysctls user.max_user_namespaces and \
             kernel.apparmor_restrict_unprivileged_userns, or the container's seccomp profile",
        ),
        (layers.landlock, "Landlock", "use Linux 5.13 or later, with landlock in the lsm= boot option"),
    ];
    let (present, missing): (Vec<_>, Vec<_>) = all.into_iter().partition(|layer| layer.0);
    let in_force = present.iter().fold("in force: seccomp".to_owned(), |text, layer| text + ", " + layer.1);
    if missing.is_empty() {
        return Ok(in_force);
    }
    let remedies: Vec<&str> = missing.iter().map(|layer| layer.2).collect();
    Err(Error::new(
        ErrorKind::Host,
        format!("{in_force}; missing: {}", layers.missing().join(", ")),
        remedies.join("\n"),
    ))
}
