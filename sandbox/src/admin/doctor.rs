//! The checks of `cinderbox doctor`.

use crate::store::Store;
use crate::types::{Check, Verdict};
use crate::vm::{host, jail};

impl Store {
    /// Checks whether this host and this store can run sandboxes. It starts no guest.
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
            Check::new("jail", Verdict::Warning, jail::check()),
        ];
        checks.extend(self.check_store());
        checks
    }
}
