//! Saves and restores one vCPU. The order of the calls matters, and each step says why.

use cinderbox_snapshot::machine::{CpuModel, Msr, Vcpu};
use kvm_bindings::{Msrs, kvm_mp_state, kvm_msr_entry, kvm_xcrs};
use kvm_ioctls::VcpuFd;
use minicbor::bytes::ByteVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cpuid;
use crate::error::{Cause, Context, Result};

pub const MISC_ENABLE: u32 = 0x1a0;
pub const TSC: u32 = 0x10;
pub const KVM_CLOCK: u32 = 0x4b56_4d01;
const TSC_DEADLINE: u32 = 0x6e0;

/// The MSRs that a guest can change, each with the features of which it needs one. EFER, the APIC's base and the
/// bases of FS and GS travel with the special registers.
const MSRS: &[(u32, &[&str])] = &[
    (0x48, &["spec_ctrl", "intel_stibp", "spec_ctrl_ssbd", "amd_ibrs", "amd_stibp", "amd_ssbd"]), // SPEC_CTRL
    (0x140, &[]),                                                                                 // CPUID faulting
    (0x174, &[]),                                                                                 // SYSENTER_CS
    (0x175, &[]),                                                                                 // SYSENTER_ESP
    (0x176, &[]),                                                                                 // SYSENTER_EIP
    (MISC_ENABLE, &[]),
    (0x277, &[]),                        // PAT
    (KVM_CLOCK, &["kvmclock"]),          // where KVM publishes the time
    (0x4b56_4d03, &["kvm_steal_time"]),  // where KVM counts the time that the host gave to others
    (0x4b56_4d04, &["kvm_pv_eoi"]),      // where the guest ends interrupts
    (0xc000_0081, &[]),                  // STAR
    (0xc000_0082, &[]),                  // LSTAR
    (0xc000_0083, &[]),                  // CSTAR
    (0xc000_0084, &[]),                  // SFMASK
    (0xc000_0102, &[]),                  // KERNEL_GS_BASE
    (0xc000_0103, &["rdtscp", "rdpid"]), // TSC_AUX
    (0xc001_0015, &[]),                  // HWCR
];

/// The vCPU must have left `KVM_RUN` with `EINTR`: only then is its last port or memory access complete.
pub fn save(vcpu: &VcpuFd, model: &CpuModel) -> Result<Vcpu> {
    const ACTION: &str = "save a vCPU";
    // First, because it takes a pending INIT or SIPI, which changes the registers.
    let mp_state = vcpu.get_mp_state().host(ACTION)?.mp_state;

    let offered = |features: &[&str]| features.is_empty() || features.iter().any(|name| cpuid::has(&model.cpuid, name));
    let indices = MSRS.iter().filter(|(_, features)| offered(features)).map(|(index, _)| *index);
    let wanted: Vec<Msr> =
        [TSC, TSC_DEADLINE].into_iter().chain(indices).map(|index| Msr { index, value: 0 }).collect();
    let mut list = msr_list(&wanted)?;
    if let Some(refused) = wanted.get(vcpu.get_msrs(&mut list).host(ACTION)?) {
        return Err(Cause::Host.error(format!("cannot save MSR {:#x}", refused.index)));
    }
    let values = list.as_slice();

    Ok(Vcpu {
        regs: bytes(vcpu.get_regs().host(ACTION)?),
        sregs: bytes(vcpu.get_sregs().host(ACTION)?),
        xcrs: bytes(vcpu.get_xcrs().host(ACTION)?),
        xsave: bytes(vcpu.get_xsave().host(ACTION)?),
        debug_regs: bytes(vcpu.get_debug_regs().host(ACTION)?),
        lapic: bytes(vcpu.get_lapic().host(ACTION)?),
        // Last, because the other calls can change what is pending.
        events: bytes(vcpu.get_vcpu_events().host(ACTION)?),
        mp_state,
        msrs: values[2..].iter().map(|msr| Msr { index: msr.index, value: msr.data }).collect(),
        tsc: values[0].data,
        tsc_deadline: values[1].data,
    })
}

/// Every vCPU gets the same `tsc`, from which KVM sees that they are to run in step.
pub fn restore(vcpu: &VcpuFd, saved: &Vcpu, tsc: u64) -> Result<()> {
    fn accepted(result: std::result::Result<(), kvm_ioctls::Error>, part: &str) -> Result<()> {
        result.map_err(|error| Cause::State.error(format!("KVM refuses a vCPU's {part}: {error}")))
    }
    if let Some(msr) = saved.msrs.iter().find(|msr| !MSRS.iter().any(|(index, _)| *index == msr.index)) {
        return Err(Cause::State.error(format!("it holds the unknown MSR {:#x}", msr.index)));
    }
    // These hold the APIC's mode, which decides how its registers are read.
    accepted(vcpu.set_sregs(&parse(&saved.sregs)?), "special registers")?;
    accepted(vcpu.set_regs(&parse(&saved.regs)?), "registers")?;
    // A guest without XSAVE has XCR0 as it is at reset, and a host without XSAVE refuses even that.
    let xcrs: kvm_xcrs = parse(&saved.xcrs)?;
    if !matches!((xcrs.nr_xcrs, xcrs.xcrs[0].value), (0, _) | (1, 1)) {
        accepted(vcpu.set_xcrs(&xcrs), "XCR0")?;
    }
    // SAFETY: KVM reads past the structure only for features that a process enables with `arch_prctl`. This has none.
    accepted(unsafe { vcpu.set_xsave(&parse(&saved.xsave)?) }, "vector registers")?;
    accepted(vcpu.set_debug_regs(&parse(&saved.debug_regs)?), "debug registers")?;
    accepted(vcpu.set_mp_state(kvm_mp_state { mp_state: saved.mp_state }), "run state")?;
    accepted(vcpu.set_lapic(&parse(&saved.lapic)?), "APIC")?;

    // KVM ignores a deadline until the APIC's timer is in that mode, and measures it against the TSC as it is then.
    // A timer that had just fired reads as zero while its interrupt is in no register yet, so it fires again.
    let deadline = if saved.tsc_deadline == 0 { tsc } else { saved.tsc_deadline };
    let timer = [Msr { index: TSC, value: tsc }, Msr { index: TSC_DEADLINE, value: deadline }];
    set_msrs(vcpu, &[&timer[..], &saved.msrs].concat(), Cause::State)?;

    // After the registers, because setting those drops a pending exception.
    accepted(vcpu.set_vcpu_events(&parse(&saved.events)?), "pending events")
}

/// KVM stops at the first MSR that it refuses, and reports success.
pub fn set_msrs(vcpu: &VcpuFd, msrs: &[Msr], cause: Cause) -> Result<()> {
    match msrs.get(vcpu.set_msrs(&msr_list(msrs)?).blame(cause, "set MSRs")?) {
        Some(Msr { index, value }) => Err(cause.error(format!("KVM refuses the value {value:#x} in MSR {index:#x}"))),
        None => Ok(()),
    }
}

pub fn msr_list(msrs: &[Msr]) -> Result<Msrs> {
    let entry = |msr: &Msr| kvm_msr_entry { index: msr.index, data: msr.value, ..Default::default() };
    Msrs::from_entries(&msrs.iter().map(entry).collect::<Vec<_>>()).blame(Cause::State, "list MSRs")
}

pub fn bytes(value: impl IntoBytes + Immutable) -> ByteVec {
    value.as_bytes().to_vec().into()
}

pub fn parse<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    T::read_from_bytes(bytes).map_err(|_| Cause::State.error("a part of KVM's state has the wrong length"))
}
