//! Large real programs, in the image that the script `build` makes. `scripts/soak` imports it.

mod clients;
mod containers;
mod cpython;

use std::process::Command;
use std::time::Duration;

use crate::harness::Guest;

const IMAGE: [&str; 4] = ["--image", "workloads", "--memory", "1G"];
const DEADLINE: Duration = Duration::from_secs(2 * 3600);

/// Runs `script` in the guest, asserts success, and returns its output.
#[track_caller]
fn sh(guest: &Guest<'_>, script: &str) -> String {
    guest.exec(&[], &["bash", "-ec", script]).deadline(DEADLINE).finish().exited(0).text()
}

/// Runs the arguments that follow on the host, among the image's files and with `folder` as their `/tmp`.
fn on_host(folder: &str) -> Command {
    const ENTER: &str = r#"root=$CINDERBOX_WORKLOADS/root
        for shared in dev proc sys; do mount --rbind /$shared "$root/$shared"; done
        mount --bind "$0" "$root/tmp"
        exec env -i PATH=/usr/sbin:/usr/bin HOME=/tmp chroot "$root" "$@""#;
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare", "--mount"]);
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["sh", "-ec", ENTER, folder]);
    command
}
