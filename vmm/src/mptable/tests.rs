use super::*;

fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte))
}

fn sum(bytes: &[u8]) -> usize {
    bytes.iter().map(|byte| usize::from(*byte)).sum::<usize>() % 256
}

/// Follows the pointer and walks the table with the checks that Linux makes, and returns the entries of `kind`.
fn entries(cpus: u8, kind: u8) -> Vec<Vec<u8>> {
    let bytes = build(cpus, 8);
    assert_eq!((&bytes[..4], bytes[8], bytes[9], bytes[11], sum(&bytes[..16])), (&b"_MP_"[..], 1, 4, 0, 0));
    let table = &bytes[number(&bytes[4..8]) - crate::to_usize(layout::MP_TABLE)..];
    assert_eq!((&table[..4], number(&table[4..6]), table[6], sum(table)), (&b"PCMP"[..], table.len(), 4, 0));
    assert_eq!(number(&table[36..40]), 0xfee0_0000);
    let (mut rest, mut entries) = (&table[44..], Vec::new());
    while let Some(&kind) = rest.first() {
        entries.push(rest.split_off(..if kind == 0 { 20 } else { 8 }).unwrap().to_vec());
    }
    assert_eq!(number(&table[34..36]), entries.len());
    entries.into_iter().filter(|entry| entry[0] == kind).collect()
}

#[test]
fn every_vcpu_is_enabled_and_only_the_first_boots() {
    for cpus in 1..=32 {
        let found: Vec<_> = entries(cpus, 0).iter().map(|cpu| (cpu[1], cpu[3])).collect();
        assert_eq!(found, (0..cpus).map(|id| (id, if id == 0 { 3 } else { 1 })).collect::<Vec<_>>());
    }
}

#[test]
fn the_io_apic_has_an_id_that_no_vcpu_has() {
    assert_eq!(entries(4, 2), [[2, 4, 0x14, 1, 0, 0, 0xc0, 0xfe]]);
}

#[test]
fn every_device_line_goes_to_the_pin_of_its_number() {
    let mut routes: Vec<_> = entries(4, 3).iter().map(|route| (route[5], route[6], route[7])).collect();
    routes.sort_unstable();
    assert_eq!(routes, (4..16).map(|line| (line, 4, line)).collect::<Vec<_>>());
}

#[test]
fn the_largest_table_fits_the_last_kib_of_base_memory() {
    assert!(layout::MP_TABLE + build(32, 8).len() as u64 <= 640 << 10);
}
