//! What this host offers: KVM, and a CPU of a certain kind.

use std::arch::x86_64::__cpuid_count;
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io;
use std::path::Path;

use crate::base::{Error, ErrorKind, Result, describe};

const KVM: &str = "/dev/kvm";

/// Opens KVM. With PVM behind it, only a kernel that was built for PVM may start.
pub fn open_kvm(own_kernel: bool) -> Result<File> {
    let kvm = File::options().read(true).write(true).open(KVM).map_err(|error| kvm_error(&error))?;
    if !own_kernel && is_pvm() {
        return Err(pvm_error());
    }
    Ok(kvm)
}

/// PVM runs guests without hardware support, and an ordinary kernel crawls there and then dies. Its module may
/// be present and yet not be the one that serves `/dev/kvm`.
pub fn is_pvm() -> bool {
    let loaded = |module: &str| Path::new("/sys/module").join(module).join("initstate").exists();
    Path::new("/sys/module/kvm_pvm").exists() && (loaded("kvm_pvm") || !has_virtualization())
}

pub fn pvm_error() -> Error {
    let remedy = "use a host with VT-x or AMD-V, or give --kernel a guest kernel that was built for PVM";
    no_kvm("this host's KVM is backed by PVM, on which the default kernel cannot run", remedy)
}

/// Whether the CPU has Intel's VT-x or AMD-V.
pub fn has_virtualization() -> bool {
    __cpuid_count(1, 0).ecx >> 5 & 1 == 1 || __cpuid_count(0x8000_0001, 0).ecx >> 2 & 1 == 1
}

/// What lies beneath this host's Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// There is no sign of anything else.
    Hardware,
    /// A hypervisor, so that guests are nested.
    VirtualMachine,
    /// QEMU's emulator or Bochs.
    Emulator,
}

impl Platform {
    /// Asks the CPU and the firmware.
    pub fn detect() -> Self {
        let leaf = __cpuid_count(0x4000_0000, 0);
        let name = [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes).concat();
        let firmware = ["bios_vendor", "sys_vendor"].map(|name| setting(&format!("/sys/class/dmi/id/{name}"))).concat();
        Self::from_signs((__cpuid_count(1, 0).ecx >> 31 == 1).then_some(&name), &firmware)
    }

    /// Bochs names no `hypervisor`, and QEMU can be told not to.
    fn from_signs(hypervisor: Option<&[u8]>, firmware: &str) -> Self {
        match hypervisor {
            Some(b"TCGTCGTCGTCG") => Self::Emulator,
            Some(_) => Self::VirtualMachine,
            None if firmware.contains("Bochs") || firmware.contains("QEMU") => Self::Emulator,
            None => Self::Hardware,
        }
    }
}

/// Linux takes the TSC off this list once it has found it unsteady.
pub fn trusts_tsc() -> bool {
    let sources = setting("/sys/devices/system/clocksource/clocksource0/available_clocksource");
    sources.is_empty() || sources.split_whitespace().any(|source| source == "tsc")
}

/// The text of a file under `/proc` or `/sys`, or nothing if it cannot be read.
pub fn setting(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

pub const NO_VIRTUALIZATION: &str =
    "turn on VT-x or AMD-V in the firmware, or nested virtualization if this host is itself a virtual machine";

fn kvm_error(error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied if error.raw_os_error() == Some(libc::EACCES) => {
            "add yourself to its group and log in again: sudo usermod -aG kvm $USER"
        }
        _ if !has_virtualization() => NO_VIRTUALIZATION,
        _ => "load it with `sudo modprobe kvm_intel` or `kvm_amd`; in a container, pass it in with --device /dev/kvm",
    };
    no_kvm(&format!("cannot open {KVM}: {}", describe(error)), remedy)
}

pub fn no_kvm(problem: &str, remedy: &str) -> Error {
    let emulate = "or do without KVM, slowly and with no security boundary: cinderbox run --emulate";
    Error::new(ErrorKind::Host, problem, format!("{remedy}\n{emulate}"))
}

/// Hashes what decides a guest's CPUID and TSC rate: the CPU's model and features, the host's kernel, and its trust
/// in the TSC. Asking KVM would take a virtual machine.
/// The monitor compares the exact values at each restore.
pub fn hash_cpu(hasher: &mut impl Hasher) {
    for leaf in [0, 1, 7, 0x8000_0001, 0x8000_0002, 0x8000_0003, 0x8000_0004] {
        let registers = __cpuid_count(leaf, 0);
        // EBX of leaf 1 names the core that runs this.
        (registers.eax, if leaf == 1 { 0 } else { registers.ebx }, registers.ecx, registers.edx).hash(hasher);
    }
    rustix::system::uname().release().hash(hasher);
    trusts_tsc().hash(hasher);
}
