//! A driver that keeps no rule of the rings, for either device.

use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use crate::driver::{Descriptor, Device, Driver, INDIRECT, MEMORY_END, MEMORY_START, NEXT, Part, WRITE};
use crate::heap;
use crate::input::Input;

/// The most chains that a device may take in one turn.
const TURN: u16 = 512;

/// An address that is mostly in the first queue's rings or at an edge of memory.
pub fn address(input: &mut Input<'_>) -> u64 {
    let ring = |index: u64| MEMORY_START + index * 0x1000;
    let near = input.pick(&[ring(3), ring(0), ring(1), ring(2), MEMORY_END - 4096, MEMORY_END, 0]);
    let step = input.pick(&[0, 0, 16, 2, 1]) * (i64::from(input.byte()) - 16);
    input.mostly(near.wrapping_add_signed(step))
}

/// Gives the device a turn, whose work and memory must be bounded. False if the driver has broken the device.
pub fn bounded_turn<D: Device>(driver: &mut Driver<D>) -> bool {
    let before = driver.transport.save().queues;
    driver.device.wake();
    let served = heap::within(4 << 20, || driver.turn());
    for (before, after) in before.iter().zip(driver.transport.save().queues) {
        assert!(after.next_used.wrapping_sub(before.next_used) <= TURN, "a turn went on too long");
    }
    served.is_ok()
}

/// Ends a scenario with chaos in the rings. `offer` adds something that the device understands.
pub fn abuse<D: Device>(
    driver: &mut Driver<D>,
    input: &mut Input<'_>,
    mut offer: impl FnMut(&mut Driver<D>, &mut Input<'_>),
) {
    let (queues, mut steps) = (driver.transport.save().queues, 48);
    while input.goes_on(&mut steps) {
        let index = input.below(queues.len().min(2));
        match input.below(8) {
            0 | 1 => offer(driver, input),
            2 => driver.add_descriptors(index, &input.list(6, descriptor)),
            3 => {
                let table = input.list(6, descriptor);
                let table = driver.describe(index, &[Part::Readable(table.as_bytes())])[0];
                driver.add_descriptors(index, &[Descriptor { flags: INDIRECT, len: input.mostly(table.len), ..table }]);
            }
            4 => {
                let queue = &queues[index];
                let ring = input.pick(&[queue.descriptors, queue.available, queue.used, queue.used + 0x1000]);
                let at = GuestAddress(ring + input.below(256) as u64);
                driver.memory.write_slice(input.bytes(16), at).unwrap();
            }
            5 => driver.publish(index, input.number()),
            _ if bounded_turn(driver) => {}
            _ => return,
        }
    }
    bounded_turn(driver);
}

fn descriptor(input: &mut Input<'_>) -> Descriptor {
    let len = input.pick(&[16, 1, 44, 512, 513, 4096, 0]);
    let flags = input.pick(&[NEXT, WRITE, NEXT | WRITE, 0, INDIRECT]);
    let next = input.pick(&[1, 2, 3, 4, 5, 0]);
    Descriptor { address: address(input), len: input.mostly(len), flags: input.mostly(flags), next: input.mostly(next) }
}

/// `bytes` as the readable part of a chain, cut anywhere.
pub fn split<'a>(mut bytes: &'a [u8], input: &mut Input<'_>) -> Vec<Part<'a>> {
    let mut parts = input.list(3, |input| Part::Readable(bytes.split_off(..input.below(bytes.len() + 1)).unwrap()));
    parts.push(Part::Readable(bytes));
    parts
}

/// The writable part of a chain, cut anywhere.
pub fn room(mut len: usize, input: &mut Input<'_>) -> Vec<Part<'static>> {
    let mut parts = input.list(3, |input| {
        let part = input.below(len + 1);
        len -= part;
        Part::Writable(part)
    });
    parts.push(Part::Writable(len));
    parts
}

/// Bytes of an endless stream, in which a shifted part or one from another `stream` shows.
pub fn pattern(stream: usize, start: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    let period: Vec<u8> = (start..start + PERIOD).map(|at| ((at % PERIOD) ^ stream).to_le_bytes()[0]).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}
