//! Which layers of the monitor's jail a host allows.

use cinderbox_vmm::control::Command;

use super::monitor::Monitor;
use crate::base::{Error, ErrorKind, Result};
use crate::types::Options;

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
