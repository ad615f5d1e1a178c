//! The checks of `cinderbox doctor`.

mod guests;
mod isolation;
mod stalls;

use crate::base::{Error, ErrorKind, Result};
use crate::store::Store;
use crate::types::{Check, Verdict};
use crate::vm::host::{self, Platform};
use crate::vm::jail;

impl Store {
    /// Checks whether this host and this store can run sandboxes, and how well. It starts no guest.
    pub fn doctor(&self) -> Vec<Check> {
        let backend = if host::is_pvm() { Err(host::pvm_error()) } else { Ok("not PVM".into()) };
        let if_not = if host::has_virtualization() { Verdict::Warning } else { Verdict::Failure };
        let mut checks = vec![
            Check::new("virtualization", if_not, check_virtualization()),
            Check::new("kvm", Verdict::Failure, host::open_kvm(true).map(|_| "/dev/kvm can be opened".into())),
            Check::new("backend", Verdict::Failure, backend),
        ];
        checks.extend(host::open_kvm(false).map(stalls::check).unwrap_or_default());
        checks.extend([jail::check(self), isolation::check_smt(), isolation::check_flaws()]);
        checks.extend(self.check_store());
        checks
    }

    /// Describes the host, and does the same. If nothing fails, it then tries the default image in real guests.
    pub fn doctor_with_guests(&self) -> Vec<Check> {
        let mut checks = vec![Check::new("host", Verdict::Warning, Ok(describe_host()))];
        checks.extend(self.doctor());
        if checks.iter().all(|check| check.verdict != Verdict::Failure) {
            checks.extend(guests::check(self));
        }
        checks
    }
}

fn check_virtualization() -> Result<String> {
    match Platform::detect() {
        _ if !host::has_virtualization() => {
            Err(host::no_kvm("the CPU offers neither VT-x nor AMD-V", host::NO_VIRTUALIZATION))
        }
        Platform::Hardware => Ok("the CPU has hardware virtualization".into()),
        Platform::VirtualMachine => Ok("nested: this host is a virtual machine, so guests are slower".into()),
        Platform::Emulator => Err(Error::new(
            ErrorKind::Host,
            "this host's CPU is emulated: it is no security boundary, and no time here holds for a real one",
            "use a real host for code that may be hostile",
        )),
    }
}

fn describe_host() -> String {
    let cpuinfo = host::setting("/proc/cpuinfo");
    let models: Vec<_> = cpuinfo.lines().filter_map(|line| line.strip_prefix("model name")?.split_once(": ")).collect();
    let (version, model) = (env!("CARGO_PKG_VERSION"), models.first().map_or("unknown", |(_, name)| name));
    format!("cinderbox {version}, Linux {}, {} x {model}", host::setting("/proc/sys/kernel/osrelease"), models.len())
}
