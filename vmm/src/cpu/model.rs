//! The CPU that a guest sees: chosen at boot, and replayed or refused at every restore.

use cinderbox_snapshot::CpuBaseline;
use cinderbox_snapshot::machine::{CpuModel, CpuidLeaf, Machine, Msr};
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2, kvm_xcrs};
use kvm_ioctls::{Cap, Kvm, VcpuFd};

use super::{cpuid, state};
use crate::error::{Cause, Context, Result};
use crate::layout;

/// Says which of the CPU's flaws the guest need not work around.
const ARCH_CAPABILITIES: u32 = 0x10a;
/// Those of its bits that every supported KVM reports alike for one CPU: RDCL_NO, IBRS_ALL, RSBA, SSB_NO and MDS_NO.
/// KVM makes others up as it learns of flaws, so an older one would lack them. TSX_CTRL would let the guest change
/// an MSR that no snapshot holds, and without it KVM keeps TSX off.
const STABLE_CAPABILITIES: u64 = 0b11_0111;
/// KVM runs a guest unscaled on a host whose rate is this close.
const TSC_TOLERANCE_PPM: u64 = 250;
/// An emulated host measures the same rate anew at each boot, within 1% either way, and cannot scale it.
const EMULATED_TSC_TOLERANCE_PPM: u64 = 25_000;

/// The best model that this host offers.
pub fn of_host(kvm: &Kvm, vcpu: &VcpuFd, cpus: u8) -> Result<CpuModel> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).host("ask KVM for its CPU features")?;
    let leaf = |entry: &kvm_cpuid_entry2| CpuidLeaf {
        function: entry.function,
        index: (entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0).then_some(entry.index),
        registers: [entry.eax, entry.ebx, entry.ecx, entry.edx],
    };
    let cpuid = cpuid::offer(&supported.as_slice().iter().map(leaf).collect::<Vec<_>>(), cpus);

    let mut feature_msrs = Vec::new();
    if cpuid::has(&cpuid, "arch_capabilities") {
        let mut msrs = state::msr_list(&[Msr { index: ARCH_CAPABILITIES, value: 0 }])?;
        let count = kvm.get_msrs(&mut msrs).host("ask KVM for its feature MSRs")?;
        feature_msrs.extend(msrs.as_slice()[..count].iter().map(|msr| stable(msr.index, msr.data)));
    }
    Ok(CpuModel { cpuid, feature_msrs, tsc_khz: vcpu.get_tsc_khz().host("ask KVM for the TSC's rate")? })
}

fn stable(index: u32, value: u64) -> Msr {
    Msr { index, value: if index == ARCH_CAPABILITIES { value & STABLE_CAPABILITIES } else { value } }
}

/// For a guest that boots on a host whose own Linux has found the TSC unsteady. It then keeps time by kvm-clock.
pub fn without_invariant_tsc(host: &CpuModel) -> CpuModel {
    let mut model = host.clone();
    model.cpuid.iter_mut().filter(|leaf| leaf.function == 0x8000_0007).for_each(|leaf| leaf.registers = [0; 4]);
    model
}

/// The model that every host at `level` gives a guest with `memory` bytes.
pub fn at_baseline(host: &CpuModel, level: CpuBaseline, memory: u64) -> Result<CpuModel> {
    let end = layout::physical(0..memory).last().map_or(0, |range| range.end);
    let cpuid = cpuid::restrict(&host.cpuid, level, end).map_err(|missing| {
        Cause::Baseline.error(format!("this host's CPU is below {level}: it lacks {}", missing.join(", ")))
    })?;
    Ok(CpuModel { cpuid, feature_msrs: Vec::new(), tsc_khz: host.tsc_khz })
}

/// Refuses a saved model that `host` cannot replay. The result holds nothing that a boot would not offer, so a
/// forged snapshot cannot switch on more of KVM.
pub fn admit(kvm: &Kvm, machine: &Machine, host: &CpuModel, cpus: u8, has_baseline: bool) -> Result<CpuModel> {
    let saved = &machine.cpu;
    let mut missing = cpuid::missing(&saved.cpuid, &host.cpuid);
    // Snapshots of the first release have more bits, which its guest kernel ignores.
    let feature_msrs: Vec<_> = saved.feature_msrs.iter().map(|msr| stable(msr.index, msr.value)).collect();
    for msr in &feature_msrs {
        if !host.feature_msrs.iter().any(|here| here.index == msr.index && msr.value & !here.value == 0) {
            missing.push(format!("the value {:#x} in MSR {:#x}", msr.value, msr.index));
        }
    }
    // Without the invariant TSC, Linux prefers kvm-clock if it has that at all.
    let is_enabled = |msr: &Msr| msr.index == state::KVM_CLOCK && msr.value & 1 == 1;
    let on_kvm_clock = has_baseline && machine.vcpus.first().is_some_and(|vcpu| vcpu.msrs.iter().any(is_enabled));
    missing.extend(unscaled_fault(saved, host, on_kvm_clock).filter(|_| !kvm.check_extension(Cap::TscControl)));
    if !missing.is_empty() {
        return Err(Cause::Cpu.error(format!("it needs what this host's CPU lacks: {}", missing.join(", "))));
    }
    Ok(CpuModel { cpuid: cpuid::offer(&saved.cpuid, cpus), feature_msrs, tsc_khz: saved.tsc_khz })
}

/// Makes the vCPU with APIC `id` one of `model`.
pub fn apply(kvm: &Kvm, vcpu: &VcpuFd, id: u8, model: &CpuModel, host: &CpuModel) -> Result<()> {
    let entry = |leaf: &CpuidLeaf| {
        let CpuidLeaf { function, index, registers: [eax, ebx, ecx, edx] } = cpuid::for_vcpu(*leaf, id);
        let flags = if index.is_some() { KVM_CPUID_FLAG_SIGNIFCANT_INDEX } else { 0 };
        kvm_cpuid_entry2 { function, index: index.unwrap_or(0), flags, eax, ebx, ecx, edx, ..Default::default() }
    };
    let entries: Vec<_> = model.cpuid.iter().map(entry).collect();
    let table = CpuId::from_entries(&entries).blame(Cause::State, "set the vCPU's features")?;
    vcpu.set_cpuid2(&table).blame(Cause::Cpu, "set the vCPU's features")?;
    if needs_scaling(model, host) && kvm.check_extension(Cap::TscControl) {
        vcpu.set_tsc_khz(model.tsc_khz).blame(Cause::Cpu, "scale the TSC")?;
    }
    state::set_msrs(vcpu, &model.feature_msrs, Cause::Cpu)
}

/// Does for a new vCPU what a PC's firmware would.
pub fn power_on(vcpu: &VcpuFd, model: &CpuModel) -> Result<()> {
    // Without this bit Linux on Intel ignores ERMS, and copies memory slowly.
    const FAST_STRINGS: Msr = Msr { index: state::MISC_ENABLE, value: 1 };
    // Before Linux 6.7, KVM takes a TSC within a second of a new vCPU's for "keep in step", and drops the value.
    // A template is saved that early, so its clock would go back at every restore. This is minutes ahead.
    const HEAD_START: Msr = Msr { index: state::TSC, value: 1 << 40 };
    state::set_msrs(vcpu, &[HEAD_START, FAST_STRINGS], Cause::Host)?;
    if cpuid::has(&model.cpuid, "xsave") {
        // Hardware would not need this. QEMU's emulator hides the guest's own XSETBV from KVM, and AVX is lost.
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value = cpuid::xsave_components(&model.cpuid);
        vcpu.set_xcrs(&xcrs).host("enable the vector registers")?;
    }
    Ok(())
}

/// Why `saved` cannot run at the rate of the host's own TSC.
///
/// kvm-clock stays right at any rate, because KVM publishes the rate with the time. But Linux sets its deadline timer
/// by the rate that it saw at boot. On a faster TSC a timer fires early and is set again. On a slower one it is late.
fn unscaled_fault(saved: &CpuModel, host: &CpuModel, on_kvm_clock: bool) -> Option<String> {
    let is_harmless = !needs_scaling(saved, host) || on_kvm_clock && host.tsc_khz > saved.tsc_khz;
    let (needed, least) = (saved.tsc_khz, if on_kvm_clock { "at least " } else { "" });
    (!is_harmless).then(|| format!("a TSC of {least}{needed} kHz (it has {} kHz, and cannot scale it)", host.tsc_khz))
}

fn needs_scaling(model: &CpuModel, host: &CpuModel) -> bool {
    let exceeds = |ppm| u64::from(model.tsc_khz.abs_diff(host.tsc_khz)) * 1_000_000 > u64::from(host.tsc_khz) * ppm;
    exceeds(TSC_TOLERANCE_PPM) && (exceeds(EMULATED_TSC_TOLERANCE_PPM) || !is_emulated())
}

/// Whether this host's own CPU is QEMU's emulator.
fn is_emulated() -> bool {
    let name = std::arch::x86_64::__cpuid_count(0x4000_0000, 0);
    [name.ebx, name.ecx, name.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unscaled_tsc_may_be_faster_only_under_kvm_clock_and_never_slower() {
        let at = |tsc_khz| CpuModel { cpuid: Vec::new(), feature_msrs: Vec::new(), tsc_khz };
        let runs = |host, on_kvm_clock| unscaled_fault(&at(2_000_000), &at(host), on_kvm_clock).is_none();
        let rates = [1_900_000, 1_999_900, 2_000_100, 3_000_000];
        assert_eq!(rates.map(|host| runs(host, false)), [false, true, true, false]);
        assert_eq!(rates.map(|host| runs(host, true)), [false, true, true, true]);
    }
}
