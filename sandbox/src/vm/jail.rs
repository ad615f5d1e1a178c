//! Which layers of the monitor's jail a host allows.

use cinderbox_vmm::control::Command;
use cinderbox_vmm::jail::Layers;

use super::host;
use super::monitor::Monitor;
use crate::base::{Error, ErrorKind, Result};
use crate::store::Store;
use crate::types::{Check, Options, Verdict};

const APPARMOR_PROFILE: &str = include_str!("../../../deploy/apparmor/cinderbox");

/// Jails a monitor that runs no guest, and describes the result.
pub fn check(store: &Store) -> Check {
    let spawn = |store| Monitor::spawn(store, &Command::Probe, &[], Options::default().limits(), false);
    // A start takes whichever copy of the monitor works. The one in memory leaves the store as it is.
    match spawn(None).or_else(|_| spawn(Some(store))).and_then(|monitor| monitor.wait(|state| state.jail)) {
        Ok(layers) => Check::new("jail", Verdict::Warning, describe(layers)),
        Err(error) => {
            let remedy = "let cinderbox start programs from memory and use seccomp: see the sysctl vm.memfd_noexec, \
                          or the container's seccomp profile";
            Check::new("jail", Verdict::Failure, Err(error.prefixed("no monitor can start").with_remedy(remedy)))
        }
    }
}

/// A missing layer is an error.
fn describe(layers: Layers) -> Result<String> {
    let all = [
        (layers.not_root, "not root", "start cinderbox as an ordinary user, or map the user 65534 into its namespace"),
        (layers.namespaces, "namespaces", &namespaces_remedy()),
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

fn namespaces_remedy() -> String {
    if host::setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") != "1" {
        return "allow user namespaces: see the sysctls user.max_user_namespaces and kernel.unprivileged_userns_clone, \
                or the container's seccomp profile"
            .into();
    }
    let program = std::env::current_exe().unwrap_or_default();
    let profile = APPARMOR_PROFILE.replace("/usr/bin/cinderbox", &format!("\"{}\"", program.display()));
    format!(
        "AppArmor denies them; save this as /etc/apparmor.d/cinderbox, and load it with `apparmor_parser -r`:\n{profile}"
    )
}
