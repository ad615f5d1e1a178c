//! Ways in which a guest could read what is not its own through the CPU, as the host's Linux reports them.

use crate::base::{Error, ErrorKind};
use crate::store::entries;
use crate::types::{Check, Verdict};
use crate::vm::host::setting;

const CPU: &str = "/sys/devices/system/cpu";

pub fn check_smt() -> Check {
    let found = match &*setting(&format!("{CPU}/smt/active")) {
        "1" if cinderbox_vmm::core_scheduling::is_offered() => Err(Error::new(
            ErrorKind::Host,
            "core scheduling keeps other processes off a guest's core, but not the host's kernel",
            "if tenants do not trust each other, boot with nosmt",
        )),
        "1" => Err(Error::new(
            ErrorKind::Host,
            "a guest can share a core with other work, and may learn its secrets",
            "if tenants do not trust each other, boot with nosmt",
        )),
        "0" => Ok("off".into()),
        _ => Ok("Linux does not say".into()),
    };
    Check::new("smt", Verdict::Warning, found)
}

pub fn check_flaws() -> Check {
    let folder = format!("{CPU}/vulnerabilities");
    let files = entries(folder.as_ref()).unwrap_or_default();
    // The word is also in "Mitigation: Clear CPU buffers; SMT vulnerable".
    let is_open = |state: String| state.contains("vulnerable") || state.starts_with("unknown");
    let open = files.iter().filter(|file| is_open(setting(&file.to_string_lossy()).to_lowercase()));
    let mut names: Vec<_> = open.filter_map(|file| file.file_name()?.to_str()).collect();
    names.sort_unstable();
    let found = match names[..] {
        [] if files.is_empty() => Ok("Linux does not say".into()),
        [] => Ok("Linux knows of none that is not mitigated".into()),
        _ => Err(Error::new(
            ErrorKind::Host,
            format!("not mitigated, or only in part: {}", names.join(", ")),
            format!("update the microcode and Linux, and boot without mitigations=off; see {folder}"),
        )),
    };
    Check::new("flaws", Verdict::Warning, found)
}
