//! What CPUID tells the guest. Features are an allow-list: each has no state, or state that a snapshot holds.
//!
//! That leaves out nested virtualization, performance counters, machine checks, MTRRs, TSX, protection keys,
//! shadow stacks, AMX and whatever comes next, and it keeps the XSAVE area within the 4 KiB of `KVM_GET_XSAVE`.

mod baseline;

pub use baseline::restrict;
use cinderbox_snapshot::machine::CpuidLeaf;

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;
const XSAVE_LEAF: u32 = 0xd;
const TOPOLOGY_LEAF: u32 = 0xb;
const ADDRESS_LEAF: u32 = 0x8000_0008;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;

/// A register of feature bits: its leaf, its subleaf, and the bits that a guest may have, by Linux's names.
struct Features(u32, u32, usize, &'static [(u32, &'static str)]);

#[rustfmt::skip]
const FEATURES: &[Features] = &[
    Features(1, 0, ECX, &[
        (0, "sse3"), (1, "pclmulqdq"), (9, "ssse3"), (12, "fma"), (13, "cx16"), (17, "pcid"), (19, "sse4_1"),
        (20, "sse4_2"), (21, "x2apic"), (22, "movbe"), (23, "popcnt"), (24, "tsc_deadline_timer"), (25, "aes"),
        (26, "xsave"), (28, "avx"), (29, "f16c"), (30, "rdrand"), (31, "hypervisor"),
    ]),
    Features(1, 0, EDX, &[
        (0, "fpu"), (1, "vme"), (2, "de"), (3, "pse"), (4, "tsc"), (5, "msr"), (6, "pae"), (8, "cx8"), (9, "apic"),
        (11, "sep"), (13, "pge"), (15, "cmov"), (16, "pat"), (17, "pse36"), (19, "clflush"), (23, "mmx"),
        (24, "fxsr"), (25, "sse"), (26, "sse2"), (27, "ss"), (28, "ht"),
    ]),
    Features(6, 0, EAX, &[(2, "arat")]),
    Features(7, 0, EBX, &[
        (0, "fsgsbase"), (3, "bmi1"), (5, "avx2"), (7, "smep"), (8, "bmi2"), (9, "erms"), (10, "invpcid"),
        (16, "avx512f"), (17, "avx512dq"), (18, "rdseed"), (19, "adx"), (20, "smap"), (21, "avx512ifma"),
        (23, "clflushopt"), (24, "clwb"), (28, "avx512cd"), (29, "sha_ni"), (30, "avx512bw"), (31, "avx512vl"),
    ]),
    Features(7, 0, ECX, &[
        (1, "avx512vbmi"), (2, "umip"), (6, "avx512_vbmi2"), (8, "gfni"), (9, "vaes"), (10, "vpclmulqdq"),
        (11, "avx512_vnni"), (12, "avx512_bitalg"), (14, "avx512_vpopcntdq"), (22, "rdpid"), (25, "cldemote"),
        (27, "movdiri"), (28, "movdir64b"),
    ]),
    Features(7, 0, EDX, &[
        (4, "fsrm"), (8, "avx512_vp2intersect"), (10, "md_clear"), (14, "serialize"), (23, "avx512_fp16"),
        (26, "spec_ctrl"), (27, "intel_stibp"), (29, "arch_capabilities"), (31, "spec_ctrl_ssbd"),
    ]),
    Features(7, 1, EAX, &[
        (4, "avx_vnni"), (5, "avx512_bf16"), (10, "fzrm"), (11, "fsrs"), (12, "fsrc"), (23, "avx_ifma"),
    ]),
    Features(XSAVE_LEAF, 0, EAX, &[
        (0, "x87 state"), (1, "sse state"), (2, "avx state"), (5, "opmask state"), (6, "zmm_hi256 state"),
        (7, "hi16_zmm state"),
    ]),
    Features(XSAVE_LEAF, 1, EAX, &[(0, "xsaveopt"), (1, "xsavec"), (2, "xgetbv1"), (3, "xsaves")]),
    Features(0x4000_0001, 0, EAX, &[
        (1, "kvm_nop_io_delay"), (3, "kvmclock"), (5, "kvm_steal_time"), (6, "kvm_pv_eoi"), (7, "kvm_pv_unhalt"),
        (11, "kvm_pv_send_ipi"), (24, "kvmclock_stable"),
    ]),
    Features(0x8000_0001, 0, ECX, &[
        (0, "lahf_lm"), (4, "cr8_legacy"), (5, "abm"), (6, "sse4a"), (7, "misalignsse"), (8, "3dnowprefetch"),
    ]),
    Features(0x8000_0001, 0, EDX, &[
        (11, "syscall"), (20, "nx"), (22, "mmxext"), (26, "pdpe1gb"), (27, "rdtscp"), (29, "lm"),
    ]),
    Features(0x8000_0007, 0, EDX, &[(8, "nonstop_tsc")]),
    Features(ADDRESS_LEAF, 0, EBX, &[
        (0, "clzero"), (2, "xsaveerptr"), (12, "amd_ibpb"), (14, "amd_ibrs"), (15, "amd_stibp"), (24, "amd_ssbd"),
    ]),
];

/// These only say that an instruction is fast, and an older KVM hides them on the same CPU.
const SPEED_HINTS: [&str; 3] = ["fzrm", "fsrs", "fsrc"];

/// The table that a new guest with `cpus` vCPUs gets, from the one that KVM supports.
pub fn offer(supported: &[CpuidLeaf], cpus: u8) -> Vec<CpuidLeaf> {
    let cpus = u32::from(cpus);
    let id_bits = cpus.next_power_of_two().ilog2();
    let highest_id = (1 << id_bits) - 1;
    let mut leaves = Vec::new();
    // A forged leaf with a subleaf too many or too few would miss its mask, and KVM would still use it.
    let well_formed = |leaf: &&CpuidLeaf| leaf.index.is_some() == matches!(leaf.function, 4 | 7 | XSAVE_LEAF);
    for leaf in supported.iter().filter(well_formed) {
        let [eax, ebx, ecx, edx] = leaf.registers;
        let subleaf = leaf.index.unwrap_or(0);
        let mut registers = match (leaf.function, subleaf) {
            (0, _) => [eax.min(XSAVE_LEAF), ebx, ecx, edx],
            // KVM emulates the deadline timer, but older versions do not list it. "ht" makes the count in EBX valid.
            (1, _) => [eax, ebx & 0xffff | (highest_id + 1) << 16, ecx | TSC_DEADLINE | HYPERVISOR, edx | 1 << 28],
            // Intel's caches: each vCPU is a core, and only the third level is shared.
            (4, _) if eax != 0 => {
                let sharers = if eax >> 5 & 7 >= 3 { highest_id } else { 0 };
                [eax & 0x3fff | sharers << 14 | highest_id << 26, ebx, ecx, edx]
            }
            (7, 0) => [eax.min(1), ebx, ecx, edx],
            (6 | 0x4000_0001, _) | (7 | XSAVE_LEAF, 1) => [eax, 0, 0, 0],
            (XSAVE_LEAF, 0) => [eax, ebx, ecx, 0],
            (0x8000_0000, _) => [eax.min(ADDRESS_LEAF), ebx, ecx, edx],
            (0x8000_0007, _) => [0, 0, 0, edx],
            (ADDRESS_LEAF, _) => [eax, ebx, id_bits << 12 | (cpus - 1), 0],
            (2 | 4 | 0x4000_0000 | 0x8000_0001..=0x8000_0006, _) | (XSAVE_LEAF, 2 | 5..=7) => leaf.registers,
            _ => continue,
        };
        for Features(.., register, bits) in FEATURES.iter().filter(|set| (set.0, set.1) == (leaf.function, subleaf)) {
            registers[*register] &= bits.iter().fold(0, |mask, (bit, _)| mask | 1 << bit);
        }
        leaves.push(CpuidLeaf { registers, ..*leaf });
    }
    // One thread to a core, and all cores in one package.
    for (level, registers) in (0..).zip([[0, 1, 0x100, 0], [id_bits, cpus, 0x201, 0], [0, 0, 2, 0]]) {
        leaves.push(CpuidLeaf { function: TOPOLOGY_LEAF, index: Some(level), registers });
    }
    leaves
}

/// `leaf` as the vCPU with APIC `id` sees it.
pub fn for_vcpu(mut leaf: CpuidLeaf, id: u8) -> CpuidLeaf {
    match leaf.function {
        1 => leaf.registers[EBX] = leaf.registers[EBX] & 0xff_ffff | u32::from(id) << 24,
        TOPOLOGY_LEAF => leaf.registers[EDX] = id.into(),
        _ => {}
    }
    leaf
}

pub fn has(leaves: &[CpuidLeaf], feature: &str) -> bool {
    FEATURES.iter().any(|&Features(function, subleaf, register, bits)| {
        let named = bits.iter().find(|(_, name)| *name == feature);
        named.is_some_and(|(bit, _)| registers(leaves, function, subleaf)[register] >> bit & 1 == 1)
    })
}

/// The state components that XCR0 may enable.
pub fn xsave_components(leaves: &[CpuidLeaf]) -> u64 {
    registers(leaves, XSAVE_LEAF, 0)[EAX].into()
}

/// What a guest that saw `saved` would miss on a host that can offer `offered`.
pub fn missing(saved: &[CpuidLeaf], offered: &[CpuidLeaf]) -> Vec<String> {
    let both = |function: u32, subleaf: u32| [saved, offered].map(|leaves| registers(leaves, function, subleaf));
    let [saved_vendor, vendor] = both(0, 0).map(|[_, ebx, ecx, edx]| [ebx, edx, ecx].map(u32::to_le_bytes));
    if saved_vendor != vendor {
        return vec![format!("a CPU by {}", saved_vendor.as_flattened().escape_ascii())];
    }
    let mut missing = Vec::new();
    for &Features(function, subleaf, register, bits) in FEATURES {
        let [needed, present] = both(function, subleaf).map(|registers| registers[register]);
        for bit in (0..32).filter(|bit| (needed & !present) >> bit & 1 == 1) {
            missing.push(match bits.iter().find(|(known, _)| *known == bit) {
                Some((_, name)) if SPEED_HINTS.contains(name) => continue,
                Some((_, name)) => (*name).to_owned(),
                None => format!("bit {bit} of CPUID leaf {function:#x}"),
            });
        }
    }
    if missing.is_empty() {
        let components = (2..8).filter(|component| xsave_components(saved) >> component & 1 == 1);
        if components.map(|component| both(XSAVE_LEAF, component)).any(|[saved, here]| saved[..2] != here[..2]) {
            missing.push("the same XSAVE layout".into());
        }
    }
    let [saved_width, width] = both(ADDRESS_LEAF, 0).map(|registers| registers[EAX] & 0xff);
    if saved_width > width {
        missing.push(format!("physical addresses of {saved_width} bits"));
    }
    missing
}

fn registers(leaves: &[CpuidLeaf], function: u32, subleaf: u32) -> [u32; 4] {
    let leaf = leaves.iter().find(|leaf| leaf.function == function && leaf.index.is_none_or(|index| index == subleaf));
    leaf.map_or([0; 4], |leaf| leaf.registers)
}

#[cfg(test)]
mod tests;
