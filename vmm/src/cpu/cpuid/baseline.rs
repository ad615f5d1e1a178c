//! CPU baselines: a level's guest gets the same features on every host, or does not boot.
//!
//! No level has the invariant TSC, or the speculation controls and `arch_capabilities`, which vary with microcode.

use cinderbox_snapshot::CpuBaseline;
use cinderbox_snapshot::machine::CpuidLeaf;

use super::{ADDRESS_LEAF, EAX, EBX, ECX, FEATURES, Features, XSAVE_LEAF, has, registers, xsave_components};

#[rustfmt::skip]
const V2: &[&str] = &[
    // The psABI's first level and its second.
    "cmov", "cx8", "fpu", "fxsr", "mmx", "syscall", "sse", "sse2",
    "cx16", "lahf_lm", "popcnt", "sse3", "sse4_1", "sse4_2", "ssse3",
    // What a kernel uses, and every such CPU has.
    "de", "pse", "tsc", "msr", "pae", "apic", "sep", "pge", "pat", "pse36", "clflush", "ht", "nx", "rdtscp", "lm",
    // What KVM provides on any CPU.
    "x2apic", "tsc_deadline_timer", "hypervisor", "arat",
    "kvm_nop_io_delay", "kvmclock", "kvm_steal_time", "kvm_pv_eoi", "kvm_pv_unhalt", "kvm_pv_send_ipi", "kvmclock_stable",
];

#[rustfmt::skip]
const ADDED_BY_V3: &[&str] = &[
    // The psABI's third level. Linux calls LZCNT "abm".
    "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave", "x87 state", "sse state", "avx state",
    // Both vendors had these before AVX2.
    "fsgsbase", "xsaveopt",
];

/// The narrowest physical addresses of any CPU at these levels.
const LEAST_WIDTH: u32 = 36;
const LINEAR_WIDTH: u32 = 48;
/// The legacy area, the header, and AVX's registers.
const XSAVE_SIZE_WITH_AVX: u32 = 512 + 64 + 256;

/// What `offered` leaves of `level` for a guest whose memory ends at the address `end`, or else what it lacks.
pub fn restrict(offered: &[CpuidLeaf], level: CpuBaseline, end: u64) -> Result<Vec<CpuidLeaf>, Vec<String>> {
    let allowed = [V2, if level == CpuBaseline::V2 { &[] } else { ADDED_BY_V3 }].concat();
    let mut missing: Vec<String> = allowed.iter().filter(|name| !has(offered, name)).map(|&name| name.into()).collect();
    // No wider than the memory needs, because a restore refuses a narrower host.
    let width = end.next_power_of_two().ilog2().max(LEAST_WIDTH);
    if registers(offered, ADDRESS_LEAF, 0)[EAX] & 0xff < width {
        missing.push(format!("physical addresses of {width} bits"));
    }
    if !missing.is_empty() {
        return Err(missing);
    }

    let mut leaves = offered.to_vec();
    for leaf in &mut leaves {
        let place = (leaf.function, leaf.index.unwrap_or(0));
        for Features(.., register, bits) in FEATURES.iter().filter(|set| (set.0, set.1) == place) {
            let kept = bits.iter().filter(|(_, name)| allowed.contains(name));
            leaf.registers[*register] &= kept.fold(0, |mask, (bit, _)| mask | 1 << bit);
        }
        match place {
            (ADDRESS_LEAF, _) => leaf.registers[EAX] = LINEAR_WIDTH << 8 | width,
            (XSAVE_LEAF, 0) => leaf.registers[EBX..=ECX].fill(XSAVE_SIZE_WITH_AVX),
            _ => {}
        }
    }
    // The first two subleaves describe XSAVE itself, which comes with the first two components.
    let components = xsave_components(&leaves);
    leaves.retain(|leaf| leaf.function != XSAVE_LEAF || components >> leaf.index.unwrap_or(0) & 1 == 1);
    Ok(leaves)
}

#[cfg(test)]
mod tests {
    use CpuBaseline::{V2, V3};

    use super::super::{missing, offer};
    use super::*;

    const GIB: u64 = 1 << 30;

    /// What a host offers, from the feature registers of leaves 1 (ECX), 7 (EBX, ECX, EDX), 0xd (EAX of subleaves 0
    /// and 1) and 0x8000_0001 (ECX, EDX), and from its address widths.
    fn host(
        vendor: &[u8; 12],
        basic: u32,
        seven: [u32; 3],
        xsave: [u32; 2],
        more: [u32; 2],
        widths: u32,
    ) -> Vec<CpuidLeaf> {
        let [ebx, edx, ecx]: [u32; 3] = zerocopy::transmute!(*vendor);
        let size = if xsave[0] > 7 { 2696 } else { 832 };
        let leaves = [
            (0, None, [0xd, ebx, ecx, edx]),
            (1, None, [0, 0, basic | 1 << 21, 0x078b_fbff]),
            (6, None, [4, 0, 0, 0]),
            (7, Some(0), [0, seven[0], seven[1], seven[2]]),
            (0xd, Some(0), [xsave[0], size, size, 0]),
            (0xd, Some(1), [xsave[1], 0, 0, 0]),
            (0xd, Some(2), [256, 576, 0, 0]),
            (0xd, Some(5), [64, 1088, 0, 0]),
            (0x4000_0001, None, [0x0100_7efb, 0, 0, 0]),
            (0x8000_0001, None, [0, 0, more[0], more[1]]),
            (0x8000_0007, None, [0, 0, 0, 1 << 8]),
            (0x8000_0008, None, [widths, 0, 0, 0]),
        ];
        let present = leaves.into_iter().filter(|(function, ..)| *function != 0xd || xsave[0] != 0);
        offer(
            &present.map(|(function, index, registers)| CpuidLeaf { function, index, registers }).collect::<Vec<_>>(),
            1,
        )
    }

    /// Like Nehalem, Haswell and Ice Lake.
    fn intel() -> [Vec<CpuidLeaf>; 3] {
        let name = b"GenuineIntel";
        [
            host(name, 0x0098_2201, [0; 3], [0; 2], [1, 0x2810_0800], 0x3024),
            host(name, 0x76da_3203, [0x7a9, 0, 0x8c00_0400], [7, 1], [0x21, 0x2c10_0800], 0x3027),
            host(
                name,
                0x76da_3203,
                [0xf1bf_07a9, 0x0040_5f4e, 0xac00_0410],
                [0x2e7, 0xf],
                [0x121, 0x2c10_0800],
                0x392e,
            ),
        ]
    }

    /// Like Piledriver, Zen 1 and Zen 4.
    fn amd() -> [Vec<CpuidLeaf>; 3] {
        let name = b"AuthenticAMD";
        [
            host(name, 0x3698_3203, [8, 0, 0], [7, 0], [0x1e1, 0x2c50_0800], 0x3030),
            host(name, 0x76d8_3203, [0x209c_01a9, 0, 0], [7, 0xf], [0x1f1, 0x2c50_0800], 0x3030),
            host(name, 0x76da_3203, [0xf1bf_07a9, 0x0040_5f4e, 0x10], [0x2e7, 0xf], [0x1f1, 0x2c50_0800], 0x3934),
        ]
    }

    #[test]
    fn a_guest_moves_between_all_hosts_of_its_level_and_vendor() {
        for hosts in [intel(), amd()] {
            assert!(missing(&hosts[2], &hosts[1]).contains(&"avx512f".into()));
            for (level, hosts) in [(V2, &hosts[..]), (V3, &hosts[1..])] {
                let guests: Vec<_> = hosts.iter().map(|host| restrict(host, level, GIB).unwrap()).collect();
                for (guest, host) in guests.iter().flat_map(|guest| hosts.iter().map(move |host| (guest, host))) {
                    assert_eq!(missing(guest, host), [""; 0], "{level}");
                    assert_eq!(guest, &guests[0], "{level}");
                    assert_eq!(&offer(guest, 1), guest, "a restore changes nothing");
                }
            }
        }
    }

    #[test]
    fn a_host_below_the_level_neither_boots_nor_restores_it() {
        let [old, _, new] = amd();
        let lacking = ["avx2", "bmi2", "movbe", "fsgsbase", "xsaveopt"];
        assert_eq!(restrict(&old, V3, GIB).unwrap_err(), lacking);
        let guest = restrict(&new, V3, GIB).unwrap();
        assert_eq!(missing(&guest, &old), ["movbe", "fsgsbase", "avx2", "bmi2", "xsaveopt"]);
        assert_eq!(missing(&guest, &intel()[2]), ["a CPU by AuthenticAMD"]);
    }

    #[test]
    fn what_varies_between_hosts_is_hidden() {
        let [.., host] = intel();
        let [second, third] = [V2, V3].map(|level| restrict(&host, level, GIB).unwrap());
        for name in ["nonstop_tsc", "arch_capabilities", "spec_ctrl", "smep", "smap", "pcid", "pdpe1gb", "aes"] {
            assert!(has(&host, name) && !has(&third, name), "{name}");
        }
        assert_eq!([registers(&second, 0xd, 0), registers(&third, 0xd, 0)], [[0; 4], [7, 832, 832, 0]]);
        assert_eq!(registers(&third, 0xd, 5), [0; 4]);
    }

    #[test]
    fn addresses_are_as_narrow_as_the_memory_allows() {
        let [old, _, new] = intel();
        let widths = |end: u64| registers(&restrict(&new, V2, end * GIB).unwrap(), ADDRESS_LEAF, 0)[EAX];
        assert_eq!([1, 64, 65, 513].map(widths), [0x3024, 0x3024, 0x3025, 0x3028]);
        assert_eq!(restrict(&old, V2, 65 * GIB).unwrap_err(), ["physical addresses of 37 bits"]);
    }
}
