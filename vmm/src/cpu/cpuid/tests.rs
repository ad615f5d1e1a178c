use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn leaf(function: u32, index: Option<u32>, registers: [u32; 4]) -> CpuidLeaf {
    CpuidLeaf { function, index, registers }
}

fn vendor(name: &[u8; 12]) -> CpuidLeaf {
    let [ebx, edx, ecx]: [u32; 3] = zerocopy::transmute!(*name);
    leaf(0, None, [0x24, ebx, ecx, edx])
}

/// What KVM would list on a host that had every feature.
fn everything() -> Vec<CpuidLeaf> {
    let plain = [1, 2, 6, 0xa, 0x4000_0000, 0x4000_0001].into_iter().chain(0x8000_0000..=0x8000_0022);
    let indexed = [(7, 3), (0xb, 1), (0xd, 19), (0x12, 2), (0x14, 2), (0x1d, 2), (0x1f, 1)];
    let indexed =
        indexed.into_iter().flat_map(|(function, count)| (0..count).map(move |index| (function, Some(index))));
    let caches =
        (0..).zip([0xfc00_4121, 0xfc00_4143, 0xfc1f_c163, 0]).map(|(at, eax)| leaf(4, Some(at), [eax, 0, 0, 0]));
    let full = plain.map(|function| (function, None)).chain(indexed).map(|(at, index)| leaf(at, index, [u32::MAX; 4]));
    [vendor(b"GenuineIntel")].into_iter().chain(caches).chain(full).collect()
}

/// What a host offers after `change` to one of its leaves.
fn offer_with(function: u32, subleaf: u32, change: impl Fn(&mut [u32; 4])) -> Vec<CpuidLeaf> {
    let mut leaves = everything();
    let found = leaves.iter_mut().find(|leaf| (leaf.function, leaf.index.unwrap_or(0)) == (function, subleaf));
    change(&mut found.unwrap().registers);
    offer(&leaves, 1)
}

#[test]
fn features_whose_state_is_not_saved_are_never_offered() {
    let offered = offer(&everything(), 1);
    for (name, function, subleaf, register, bit) in [
        ("monitor", 1, 0, ECX, 3),
        ("vmx", 1, 0, ECX, 5),
        ("pdcm", 1, 0, ECX, 15),
        ("mce", 1, 0, EDX, 7),
        ("mtrr", 1, 0, EDX, 12),
        ("tsc_adjust", 7, 0, EBX, 1),
        ("sgx", 7, 0, EBX, 2),
        ("rtm", 7, 0, EBX, 11),
        ("pku", 7, 0, ECX, 3),
        ("waitpkg", 7, 0, ECX, 5),
        ("shstk", 7, 0, ECX, 7),
        ("ibt", 7, 0, EDX, 20),
        ("amx_tile", 7, 0, EDX, 24),
        ("fred", 7, 1, EAX, 17),
        ("apx", 7, 1, EDX, 21),
        ("xfd", 0xd, 1, EAX, 4),
        ("cet_u state", 0xd, 1, ECX, 11),
        ("kvm_async_pf", 0x4000_0001, 0, EAX, 4),
        ("svm", 0x8000_0001, 0, ECX, 2),
        ("perfctr_core", 0x8000_0001, 0, ECX, 23),
        ("virt_ssbd", 0x8000_0008, 0, EBX, 25),
    ] {
        assert_eq!(registers(&offered, function, subleaf)[register] >> bit & 1, 0, "{name}");
    }
}

#[test]
fn unknown_leaves_are_dropped_and_not_counted() {
    let offered = offer(&everything(), 1);
    let unknown = [0xa, 0x12, 0x14, 0x1d, 0x1f, 0x8000_000a, 0x8000_001f];
    assert_eq!(offered.iter().find(|leaf| unknown.contains(&leaf.function)), None);
    assert_eq!([0, 7, 0x8000_0000].map(|function| registers(&offered, function, 0)[EAX]), [0xd, 1, 0x8000_0008]);
}

#[test]
fn vector_state_ends_at_avx512() {
    assert_eq!(xsave_components(&offer(&everything(), 1)), 0b1110_0111);
}

#[test]
fn a_feature_is_offered_only_if_the_host_has_it() {
    assert!(has(&offer(&everything(), 1), "avx2"));
    assert!(!has(&offer_with(7, 0, |registers| registers[EBX] = !(1 << 5)), "avx2"));
}

#[test]
fn the_deadline_timer_is_offered_even_if_kvm_does_not_list_it() {
    assert!(has(&offer_with(1, 0, |registers| registers[ECX] = 0), "tsc_deadline_timer"));
}

/// KVM finds such a leaf under other subleaves than the one whose mask it had.
#[test]
fn a_forged_subleaf_does_not_get_past_the_allow_list() {
    for (function, index) in [(1, Some(5)), (0x8000_0001, Some(1)), (0x4000_0001, Some(1)), (7, None), (0xd, None)] {
        assert_eq!(offer(&[leaf(function, index, [u32::MAX; 4])], 1), offer(&[], 1), "{function:#x} {index:?}");
    }
}

#[test]
fn all_vcpus_are_cores_of_one_package() {
    for (cpus, id_bits) in [(1, 0), (2, 1), (3, 2), (8, 3), (17, 5), (32, 5)] {
        let offered = offer(&everything(), cpus);
        let (cpus, ids) = (u32::from(cpus), 1 << id_bits);
        assert_eq!(registers(&offered, 1, 0)[EBX] >> 16, ids);
        assert_eq!(registers(&offered, 0xb, 0), [0, 1, 0x100, 0]);
        assert_eq!(registers(&offered, 0xb, 1), [id_bits, cpus, 0x201, 0]);
        assert_eq!(registers(&offered, 0x8000_0008, 0)[ECX], id_bits << 12 | (cpus - 1));
        let sharers = [0, 1, 2].map(|cache| (registers(&offered, 4, cache)[EAX] >> 14 & 0xfff) + 1);
        assert_eq!(sharers, [1, 1, ids]);
    }
}

#[test]
fn each_vcpu_sees_its_own_apic_id() {
    let seen: Vec<_> = offer(&everything(), 32).into_iter().map(|leaf| for_vcpu(leaf, 31)).collect();
    assert_eq!(registers(&seen, 1, 0)[EBX] >> 16, 31 << 8 | 32);
    assert_eq!([0, 1, 2].map(|level| registers(&seen, 0xb, level)[EDX]), [31; 3]);
}

#[test]
fn a_host_with_more_features_lacks_nothing() {
    let modest = offer_with(7, 0, |registers| registers[EBX] = 0);
    assert_eq!(missing(&modest, &offer(&everything(), 1)), [""; 0]);
}

#[test]
fn a_host_that_hides_hints_of_speed_lacks_nothing() {
    let host = offer_with(7, 1, |registers| registers[EAX] = !(0b111 << 10));
    assert_eq!(missing(&offer(&everything(), 1), &host), [""; 0]);
}

#[test]
fn missing_features_are_named() {
    let host = offer_with(7, 0, |registers| registers[EBX] = !(1 << 5 | 1 << 16));
    assert_eq!(missing(&offer(&everything(), 1), &host), ["avx2", "avx512f"]);
}

#[test]
fn a_feature_outside_the_allow_list_is_named_by_its_bit() {
    let host = offer(&everything(), 1);
    let mut saved = host.clone();
    saved.iter_mut().find(|leaf| leaf.function == 1).unwrap().registers[ECX] |= 1 << 5;
    assert_eq!(missing(&saved, &host), ["bit 5 of CPUID leaf 0x1"]);
}

#[test]
fn another_vendor_is_the_only_reason_given() {
    assert_eq!(missing(&offer(&everything(), 1), &[vendor(b"AuthenticAMD")]), ["a CPU by GenuineIntel"]);
}

#[test]
fn another_xsave_layout_is_refused() {
    let [saved, host] = [1088, 832].map(|offset| offer_with(0xd, 5, |registers| registers[EBX] = offset));
    assert_eq!(missing(&saved, &host), ["the same XSAVE layout"]);
}

#[test]
fn addresses_may_widen_but_not_narrow() {
    let [narrow, wide] = [39, 46].map(|bits| offer_with(0x8000_0008, 0, |registers| registers[EAX] = 0x3000 | bits));
    assert_eq!(missing(&narrow, &wide), [""; 0]);
    assert_eq!(missing(&wide, &narrow), ["physical addresses of 46 bits"]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// A restore offers the saved table again, and the guest must see no change.
    #[test]
    fn offering_twice_changes_nothing(
        values in prop::collection::vec(any::<[u32; 4]>(), everything().len()),
        cpus in 1..=32u8,
    ) {
        let host = everything().into_iter().zip(values).map(|(leaf, registers)| CpuidLeaf { registers, ..leaf });
        let once = offer(&host.collect::<Vec<_>>(), cpus);
        prop_assert_eq!(offer(&once, cpus), once);
    }
}
