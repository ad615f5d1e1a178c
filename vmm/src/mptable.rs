//! The table of Intel's MultiProcessor Specification 1.4, from which Linux learns of vCPUs and interrupt lines.
//! It takes a fraction of the boot time that ACPI does.

use crate::layout::{self, Slot};

const POINTER_LEN: usize = 16;
const SPECIFICATION: u8 = 4;
const APIC_VERSION: u8 = 0x14;

/// The bytes to put at [`layout::MP_TABLE`].
pub fn build(cpus: u8, mount_slots: u8) -> Vec<u8> {
    const ENABLED: u8 = 1;
    const BOOTS: u8 = 2;
    let io_apic_id = cpus;
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..cpus {
        let flags = if id == 0 { ENABLED | BOOTS } else { ENABLED };
        // Linux takes the signature and the features from CPUID.
        entries.push([&[0, id, APIC_VERSION, flags][..], &[0; 16]].concat());
    }
    entries.push([&[1, 0][..], b"ISA   "].concat());
    entries.push([[2, io_apic_id, APIC_VERSION, ENABLED], layout::IO_APIC.to_le_bytes()].concat());
    for irq in Slot::all(mount_slots).map(Slot::irq).chain([layout::SERIAL_IRQ]) {
        // An ordinary interrupt, edge-triggered as on ISA, from line `irq` to the pin of that number.
        entries.push(vec![3, 0, 0, 0, 0, irq, io_apic_id, irq]);
    }

    let short = |value: usize| u16::try_from(value).expect("32 vCPUs fit").to_le_bytes();
    let body = entries.concat();
    let mut table = [
        &b"PCMP"[..],
        &short(44 + body.len()),
        &[SPECIFICATION, 0],
        b"CINDER  BOX         ",
        &[0; 6],
        &short(entries.len()),
        &layout::LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);

    let table_address = (layout::MP_TABLE + POINTER_LEN as u64).to_le_bytes();
    let mut pointer = [&b"_MP_"[..], &table_address[..4], &[1, SPECIFICATION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

/// The byte that makes the sum of `bytes` zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}

#[cfg(test)]
mod tests;
