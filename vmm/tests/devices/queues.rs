//! Rings and descriptor chains, good and bad. The block device stands for both devices, which share this code.

use cinderbox_vmm::virtio::{Block, Scratch, Violation};
use proptest::prelude::*;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN};
use virtio_bindings::virtio_mmio::*;
use zerocopy::IntoBytes;

use crate::block::{blank, header};
use crate::driver::Part::{Readable, Writable};
use crate::driver::*;
use crate::seeded;

pub fn add_flush(driver: &mut Driver<Block<Scratch>>) {
    driver.add(0, &[Readable(&header(VIRTIO_BLK_T_FLUSH, 0)), Writable(1)]);
}

/// Serves a read of one sector, after `spoil` has changed its header, data and status descriptors.
fn serve_spoiled(spoil: impl FnOnce(&mut [Descriptor])) -> Result<(), Violation> {
    let mut driver = Driver::new(blank());
    let mut chain = driver.describe(0, &[Readable(&header(VIRTIO_BLK_T_IN, 0)), Writable(512), Writable(1)]);
    spoil(&mut chain);
    driver.add_descriptors(0, &chain);
    driver.run()
}

#[test]
fn a_buffer_may_end_where_memory_ends() {
    assert_eq!(serve_spoiled(|chain| chain[1].address = MEMORY_END - 512), Ok(()));
}

#[test]
fn a_descriptor_that_reaches_outside_memory_is_a_violation() {
    for address in [0, MEMORY_START - 1, MEMORY_END - 511, MEMORY_END, u64::MAX - 100] {
        assert_eq!(serve_spoiled(|chain| chain[1].address = address), Err(Violation::OutsideMemory), "{address:#x}");
    }
    assert_eq!(serve_spoiled(|chain| chain[0].len = u32::MAX), Err(Violation::OutsideMemory));
}

#[test]
fn a_chain_that_loops_is_a_violation() {
    for next in 0..3 {
        let result = serve_spoiled(|chain| (chain[2].flags, chain[2].next) = (WRITE | NEXT, next));
        assert_eq!(result, Err(Violation::BrokenChain), "back to {next}");
    }
}

#[test]
fn a_readable_buffer_after_a_writable_one_is_a_violation() {
    assert_eq!(serve_spoiled(|chain| chain[2].flags = 0), Err(Violation::BrokenChain));
}

#[test]
fn an_indirect_table_outside_memory_or_of_a_wrong_length_is_a_violation() {
    for (address, len) in [(MEMORY_END, 16), (MEMORY_START, 0), (MEMORY_START, 17)] {
        let result = serve_spoiled(|chain| chain[0] = Descriptor { address, len, flags: INDIRECT, next: 0 });
        assert_eq!(result, Err(Violation::BrokenChain), "{len} bytes at {address:#x}");
    }
}

#[test]
fn an_indirect_table_that_loops_nests_or_leads_out_of_itself_is_a_violation() {
    for (flags, next) in [(NEXT, 0), (INDIRECT, 0), (NEXT, 1)] {
        let mut driver = Driver::new(blank());
        let entry = Descriptor { address: MEMORY_START, len: 16, flags, next };
        let table = driver.describe(0, &[Readable(entry.as_bytes())])[0];
        driver.add_descriptors(0, &[Descriptor { flags: INDIRECT, ..table }]);
        assert_eq!(driver.run(), Err(Violation::BrokenChain), "{entry:?}");
    }
}

#[test]
fn a_chain_longer_than_the_queue_is_a_violation() {
    let mut driver = Driver::new(blank());
    driver.add_indirect(0, &[&[Readable(&[0; 16])][..], &[Writable(1); 256]].concat());
    assert_eq!(driver.run(), Err(Violation::BrokenChain));
}

#[test]
fn an_index_that_jumps_past_the_ring_is_a_violation() {
    let mut driver = Driver::new(blank());
    driver.publish(0, QUEUE_SIZE + 1);
    assert_eq!(driver.run(), Err(Violation::Ring));
}

#[test]
fn a_ring_outside_memory_is_a_violation() {
    for (register, violation) in [
        (VIRTIO_MMIO_QUEUE_DESC_HIGH, Violation::BrokenChain),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, Violation::Ring),
        (VIRTIO_MMIO_QUEUE_USED_HIGH, Violation::Ring),
    ] {
        let mut driver = Driver::new(blank());
        driver.set(VIRTIO_MMIO_QUEUE_READY, 0);
        driver.set(register, u32::MAX);
        driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        add_flush(&mut driver);
        assert_eq!(driver.run(), Err(violation));
    }
}

#[test]
fn doorbells_and_interrupts_go_on_after_the_indices_wrap() {
    for features in [VERSION_1, VERSION_1 | EVENT_IDX] {
        let mut driver = Driver::untouched(blank());
        driver.configure(features);
        driver.start();
        for _ in 0..660 {
            (0..100).for_each(|_| add_flush(&mut driver));
            driver.run().unwrap();
            assert!(driver.interrupted());
            assert_eq!(std::iter::from_fn(|| driver.take(0)).count(), 100);
        }
    }
}

#[test]
fn a_driver_that_has_not_caught_up_gets_no_second_interrupt() {
    let mut driver = Driver::new(blank());
    let interrupts = [(); 2].map(|()| {
        add_flush(&mut driver);
        driver.run().unwrap();
        driver.interrupted()
    });
    assert_eq!(interrupts, [true, false]);
}

#[test]
fn large_requests_are_spread_over_several_turns() {
    let mut driver = Driver::new(blank());
    let chain = driver.describe(0, &[Readable(&header(VIRTIO_BLK_T_IN, 0)), Writable((4 << 20) + 1)]);
    (0..40).for_each(|_| driver.add_descriptors(0, &chain));
    driver.transport.doorbell().read().unwrap();
    driver.turn().unwrap();
    let first_turn = std::iter::from_fn(|| driver.take(0)).count();
    assert!((1..=16).contains(&first_turn), "one turn served {first_turn} requests of 4 MiB");
    driver.run().unwrap();
    assert_eq!(first_turn + std::iter::from_fn(|| driver.take(0)).count(), 40);
}

fn any_descriptor() -> impl Strategy<Value = Descriptor> {
    let inside = MEMORY_START + (1 << 20)..MEMORY_START + (2 << 20);
    let address = prop_oneof![8 => inside, 1 => MEMORY_END - 600..MEMORY_END + 8, 1 => any::<u64>()];
    let len = prop_oneof![8 => prop::sample::select(vec![0, 1, 16, 512, 513]), 1 => any::<u32>()];
    let flags = prop_oneof![8 => 0..INDIRECT, 1 => any::<u16>().prop_map(|flags| flags & !WRITE)];
    (address, len, flags, 0..6u16).prop_map(|(address, len, flags, next)| Descriptor { address, len, flags, next })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_chain_is_either_served_or_a_violation(chain in prop::collection::vec(any_descriptor(), 1..6)) {
        let mut driver = Driver::new(blank());
        driver.add_descriptors(0, &chain);
        let served = driver.run().is_ok();
        prop_assert_eq!(driver.interrupted(), served);
    }
}
